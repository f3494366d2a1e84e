// A layer of experts is a chain of kernels: sort the tokens' choices by expert, gather their rows
// of x, multiply by gate and up, multiply by down, and combine. For a few tokens, which rarely
// share an expert, each choice is a tile of its own, and the first two are left out.
#include <algorithm>

#include "backends/chain.h"
#include "backends/cuda/experts/experts.h"
#include "backends/cuda/experts/grouped_product.h"
#include "backends/cuda/experts/steps.h"
#include "backends/cuda/layers/layers.h"
#include "backends/cuda/matmul/matmul.h"
#include "backends/cuda/quantized/quantized.h"

namespace treadle::backend::cuda {
namespace {

using Source = Chain::Source;

/// Rows, and where a chain finds them.
struct ChainRows {
  Source source;
  RowsLayout layout;
};

Source bias_of(const ExpertMatrices& matrices) {
  return matrices.bias ? Source{matrices.bias_slot} : Source{};
}

void add_product(Chain& chain, CudaDevice& device, const GroupedProduct& product, Source x,
                 Source out, Source tiles) {
  const ExpertMatrices* const up = product.up;
  chain.add_kernel(
      prepare_grouped_product(device, product),
      {x, out, tiles, Source{product.weight.slot}, bias_of(product.weight),
       up != nullptr ? Source{up->slot} : Source{}, up != nullptr ? bias_of(*up) : Source{}});
}

Source add_tile_list(Chain& chain, const Grouping& grouping) {
  return chain.add_temporary(grouping.row_tiles * std::int64_t{sizeof(RowTile)});
}

class Layer {
 public:
  Layer(CudaDevice& device, const ExpertsSpec& spec)
      : device_(device), spec_(spec), choices_(spec.tokens * spec.top_k) {
    const ChainRows x{{ExpertsSpec::kX}, spec.x};
    const bool is_sorted =
        must_sort() || spec.forced().integer_or("sorted", has_few_choices() ? 0 : 1) != 0;
    const Source results = add_networks(spec.routed, true, is_sorted ? sort(x) : by_ids(x));
    const Source shared = spec.shared ? add_networks(*spec.shared, false, x) : Source{};
    chain_->add_kernel(
        prepare_combine(device, spec, is_sorted),
        {Source{}, Source{ExpertsSpec::kIds}, Source{ExpertsSpec::kWeights},
         Source{ExpertsSpec::kOut}, Source{ExpertsSpec::kSharedLogits}, results, places_, shared});
  }

  KernelPtr kernel() const { return chain_; }

 private:
  /// Without a sort, quantised weights go to a kernel whose warps divide k, and dense ones read x
  /// as it lies, which may not suit the tensor cores.
  bool must_sort() const {
    const ExpertNetworks& routed = spec_.routed;
    const bool is_aligned =
        spec_.x.alignment == 16 && spec_.x.row_stride % 8 == 0 && spec_.hidden % 8 == 0;
    return spec_.batch_invariant() &&
           (routed.gate.quantized || routed.up.quantized || routed.down.quantized || !is_aligned);
  }

  bool has_few_choices() const {
    return choices_ <= 64 && (spec_.tokens == 1 || choices_ <= spec_.experts / 8);
  }

  ChainRows add_rows(std::int64_t rows, std::int64_t width, DType dtype) const {
    return {chain_->add_temporary(rows * width * size_of(dtype)), {dtype, width, 16}};
  }

  ChainRows by_ids(ChainRows x) {
    grouping_ = Grouping::by_ids(choices_, spec_.experts);
    tiles_ = {ExpertsSpec::kIds};
    if (spec_.tokens == 1) {
      x.layout.row_stride = round_up(spec_.hidden, 8);  // The products count a row for each choice.
    }
    return x;
  }

  ChainRows sort(const ChainRows& x) {
    const auto most = [&](const ExpertMatrices& matrices) {
      return most_tile_rows(device_, spec_.forced(), spec_.x.dtype, matrices);
    };
    const ExpertNetworks& routed = spec_.routed;
    grouping_ = Grouping::listed(choices_, spec_.experts,
                                 std::min({most(routed.gate), most(routed.up), most(routed.down)}));
    tiles_ = add_tile_list(*chain_, grouping_);
    places_ = add_rows(choices_, 1, DType::i32).source;
    const Source sources = add_rows(choices_, 1, DType::i32).source;
    chain_->add_kernel(prepare_sort(device_, spec_, grouping_),
                       {Source{ExpertsSpec::kIds}, tiles_, places_, sources, Source{}});

    const ChainRows sorted = add_rows(choices_, spec_.hidden, spec_.x.dtype);
    GatherSpec gather{static_cast<const Spec&>(spec_)};
    gather.table_rows = spec_.tokens;
    gather.ids = choices_;
    gather.width = spec_.hidden;
    gather.table = x.layout;
    gather.out = sorted.layout;
    chain_->add_kernel(prepare_gather(device_, gather), {x.source, sources, sorted.source});
    return sorted;
  }

  /// Gives the f32 results, a row for each choice if `routed`, and else for each token.
  Source add_networks(const ExpertNetworks& networks, bool routed, const ChainRows& x) const {
    const std::int64_t rows = routed ? choices_ : spec_.tokens;
    const auto multiply = [&](const ChainRows& input, const ExpertMatrices& weight,
                              const ExpertMatrices* up) {
      const ChainRows out = add_rows(rows, weight.n, up != nullptr ? spec_.x.dtype : DType::f32);
      if (routed) {
        add_routed_product(input, out, weight, up);
      } else {
        add_shared_product(input, out, weight, up);
      }
      return out;
    };
    ChainRows expanded;
    if (can_be_gated(networks.gate, networks.up) && (routed || !shapes_gate(spec_))) {
      expanded = multiply(x, networks.gate, &networks.up);
    } else {
      const Source gates = multiply(x, networks.gate, nullptr).source;
      const Source ups = multiply(x, networks.up, nullptr).source;
      expanded = add_rows(rows, networks.gate.n, spec_.x.dtype);
      chain_->add_kernel(prepare_activate(device_, spec_, rows * networks.gate.n),
                         {gates, ups, expanded.source});
    }
    return multiply(expanded, networks.down, nullptr).source;
  }

  void add_routed_product(const ChainRows& x, const ChainRows& out, const ExpertMatrices& weight,
                          const ExpertMatrices* up) const {
    const auto top_k = static_cast<int>(spec_.top_k);
    GroupedProduct product{
        .forced = spec_.forced(),
        .grouping = grouping_,
        .groups = {.ids_stride = spec_.ids.row_stride,
                   .top_k = top_k,
                   .experts = static_cast<int>(spec_.experts),
                   .choices_per_x_row = x.source.slot == ExpertsSpec::kX ? top_k : 1,
                   .gate = gate_shape(spec_)},
        .rows = choices_,
        .x = x.layout,
        .out = out.layout,
        .weight = weight,
        .up = up,
        .activation = up != nullptr ? spec_.activation : Activation::none,
        .batch_invariant = spec_.batch_invariant()};
    product.grouping.shapes_gate = up != nullptr && shapes_gate(spec_);
    add_product(*chain_, device_, product, x.source, out.source, tiles_);
  }

  void add_shared_product(const ChainRows& x, const ChainRows& out, const ExpertMatrices& weight,
                          const ExpertMatrices* up) const {
    const auto of_rows = [&](const RowsLayout& rows) {
      return MatrixLayout{
          rows.dtype, {}, spec_.tokens > 1 ? rows.row_stride : 0, 1, rows.alignment};
    };
    const auto transposed = [&](const ExpertMatrices& matrices) {
      const MatrixLayout& dense = matrices.dense;
      return matrices.quantized
                 ? MatrixLayout{spec_.x.dtype}
                 : MatrixLayout{
                       dense.dtype, {}, dense.column_stride, dense.row_stride, dense.alignment};
    };
    MatmulSpec product{static_cast<const Spec&>(spec_)};
    product.m = spec_.tokens;
    product.n = weight.n;
    product.k = weight.k;
    product.a = of_rows(x.layout);
    product.b = transposed(weight);
    product.out = of_rows(out.layout);
    product.constant_weights = spec_.constant_weights;
    if (up != nullptr) {
      product.up = transposed(*up);
      product.activation = spec_.activation;
    }
    chain_->add_kernel(
        weight.quantized
            ? prepare_quantized_matmul(device_, {product, *weight.quantized,
                                                 up != nullptr ? up->quantized : std::nullopt})
            : prepare_matmul(device_, product),
        {x.source, Source{weight.slot}, out.source, Source{},
         up != nullptr ? Source{up->slot} : Source{}, Source{}});
  }

  CudaDevice& device_;
  const ExpertsSpec& spec_;
  const std::int64_t choices_;
  const std::shared_ptr<Chain> chain_ = std::make_shared<Chain>();
  Grouping grouping_;
  Source tiles_;
  Source places_;
};

}  // namespace

KernelPtr prepare_experts(CudaDevice& device, const ExpertsSpec& spec) {
  return Layer(device, spec).kernel();
}

KernelPtr prepare_grouped_linear(CudaDevice& device, const GroupedLinearSpec& spec) {
  const Grouping grouping = Grouping::listed(
      spec.rows, spec.groups, most_tile_rows(device, spec.forced(), spec.x.dtype, spec.weight));
  auto chain = std::make_shared<Chain>();
  const Source tiles = add_tile_list(*chain, grouping);
  const Source out{GroupedLinearSpec::kOut};
  chain->add_kernel(prepare_sort(device, spec, grouping),
                    {Source{GroupedLinearSpec::kStarts}, tiles, Source{}, Source{}, out});
  add_product(*chain, device,
              {.forced = spec.forced(),
               .grouping = grouping,
               .rows = spec.rows,
               .x = spec.x,
               .out = spec.out,
               .weight = spec.weight,
               .batch_invariant = spec.batch_invariant()},
              {GroupedLinearSpec::kX}, out, tiles);
  return chain;
}

}  // namespace treadle::backend::cuda
