// The two kinds of product with rounded activations: 8-bit ones against a quantised weight, and
// bf16 ones against a bf16 weight.

#include "backends/cpu/rounded_pipeline.h"
#include "backends/quantized_specs.h"

namespace treadle::backend::cpu {
namespace {

bool rounds_alike(const QuantizedLayout& one, const QuantizedLayout& other) {
  return one.format == other.format && one.shift == other.shift && !one.reordered &&
         !other.reordered;
}

class IntegerKernel final : public RoundedPipeline {
 public:
  IntegerKernel(const QuantizedMatmulSpec& spec, const IntegerDots& dots, bool serial)
      : RoundedPipeline(spec.product,
                        {.dots = dots,
                         .b_is_packed = true,
                         .rounds_for_each_part = spec.up && !rounds_alike(spec.weight, *spec.up),
                         .span_bytes = sizeof(RoundedSpan),
                         .panel_bytes = kPanelBlocks * sizeof(IntegerPanelBlock),
                         .serial = serial}),
        dots_(dots),
        packings_{Packing(spec.weight), Packing(spec.up.value_or(spec.weight))} {}

 private:
  PackedView view(const Place& place) const {
    return {packings_[place.part], place.weight, place.depth, place.column};
  }

  const std::int32_t* order(const Place& place) const override {
    return packings_[place.part].order(place.weight);
  }

  void round(int part, const float* values, int64_t blocks, std::byte* span) const override {
    dots_.round(packings_[part].layout, values, blocks, *reinterpret_cast<RoundedSpan*>(span));
  }

  Lookahead source_of_panel(const Place& place) const override {
    const Packing& packing = packings_[place.part];
    const int64_t start = packing.offset_of(place.depth);
    const int64_t end = std::min(packing.offset_of(place.depth + kPanelDepth), packing.band_bytes);
    return {place.weight + place.column / kBandRows * packing.band_bytes + start,
            kPanelColumns / kBandRows, packing.band_bytes, end - start};
  }

  void multiply_panel(const Place& place, std::byte* panel,
                      const PanelProduct& product) const override {
    dots_.unpack_panel(view(place), product.blocks, reinterpret_cast<IntegerPanelBlock*>(panel));
    dots_.multiply_panel(packings_[place.part].layout, product);
  }

  void multiply_bands(const Place& place, const BandProduct& product) const override {
    dots_.multiply_bands(view(place), product);
  }

  const IntegerDots& dots_;
  std::array<Packing, 2> packings_;
};

class Bf16Kernel final : public RoundedPipeline {
 public:
  Bf16Kernel(const MatmulSpec& spec, const Bf16Dots& dots, bool serial)
      : RoundedPipeline(spec, {.dots = dots,
                               .span_bytes = kPanelDepth * kElementBytes,
                               .panel_bytes = kPanelBlocks * sizeof(Bf16PanelBlock),
                               .serial = serial}),
        dots_(dots) {}

  /// Pairs of neighbours along k must be aligned words.
  static bool reads(const MatrixLayout& weight) {
    return weight.dtype == DType::bf16 && weight.row_stride == 1 && weight.column_stride % 2 == 0 &&
           weight.alignment >= 2 * kElementBytes;
  }

 private:
  static constexpr int64_t kElementBytes = 2;

  /// [pairs along k, columns], as f32, which Simd::widen moves without changing a bit.
  MatrixView pairs_from(const Place& place) const {
    const int64_t stride = (place.part == 0 ? spec().b : *spec().up).column_stride;
    return MatrixView{place.weight, DType::f32, 1, stride / 2}.from(place.depth / 2, place.column);
  }

  void round(int /*part*/, const float* values, int64_t blocks, std::byte* span) const override {
    simd().narrow(values, blocks * kBlockDepth, {span, DType::bf16});
  }

  Lookahead source_of_panel(const Place& place) const override {
    const MatrixView pairs = pairs_from(place);
    return {pairs.data, kPanelColumns, pairs.column_stride * 2 * kElementBytes,
            std::min(kPanelDepth, spec().k - place.depth) * kElementBytes};
  }

  void multiply_panel(const Place& place, std::byte* panel,
                      const PanelProduct& product) const override {
    simd().widen(pairs_from(place), product.blocks * kBlockDepth / 2,
                 std::min(kPanelColumns, spec().n - place.column), reinterpret_cast<float*>(panel),
                 kPanelColumns);
    dots_.multiply_panel(product);
  }

  const Bf16Dots& dots_;
};

bool may_round(const MatmulSpec& spec) {
  return spec.round_activations && spec.batch.empty() && spec.k > 0;
}

}  // namespace

std::unique_ptr<RoundedPipeline> make_rounded_kernel(const MatmulSpec& spec, bool serial) {
  // A few rows are never rounded, so with invariance none are.
  if (!may_round(spec) || spec.batch_invariant() || spec.k % kBlockDepth != 0 ||
      !Bf16Kernel::reads(spec.b) || !Bf16Kernel::reads(spec.up.value_or(spec.b))) {
    return nullptr;
  }
  const Bf16Dots* const dots = choose_bf16_dots(spec.forced(), spec.m);
  return dots != nullptr ? std::make_unique<Bf16Kernel>(spec, *dots, serial) : nullptr;
}

std::unique_ptr<RoundedPipeline> make_rounded_kernel(const QuantizedMatmulSpec& spec, bool serial) {
  if (!may_round(spec.product) || has_e4m3_codes(spec.weight.format) ||
      has_e4m3_codes(spec.up.value_or(spec.weight).format)) {
    return nullptr;
  }
  const IntegerDots* const dots = choose_integer_dots(spec.product.forced(), spec.product.m);
  return dots != nullptr ? std::make_unique<IntegerKernel>(spec, *dots, serial) : nullptr;
}

}  // namespace treadle::backend::cpu
