#include "treadle/matmul.h"

#include "backends/chain.h"
#include "backends/quantized_specs.h"
#include "core/strides.h"
#include "ops/checks.h"
#include "ops/packed_weight.h"
#include "runtime/access.h"
#include "treadle/experimental.h"

namespace treadle {
namespace {

using backend::MatmulSpec;
using backend::MatrixLayout;
using ops::Call;
using ops::Checked;
using ops::effective_stride;
using ops::kOptional;
using ops::no_tensor;
using ops::PackedWeight;

/// Which function was called, and what it calls its operands.
struct Form {
  const char* operation;
  const char* a_name;
  const char* b_name;
  bool weights_are_transposed;  ///< b and up are [..., n, k].
  bool gated;
};

constexpr Form kMatmul{"matmul", "a", "b", false, false};
constexpr Form kLinear{"linear", "x", "weight", true, false};
constexpr Form kGatedLinear{"gated_linear", "x", "gate", true, true};

/// Folds batch axes into m while the weights are shared along them and the rows stay evenly spaced.
void fold_batch_into_rows(MatmulSpec& spec, std::span<Dims* const> batch_strides) {
  const bool has_row_bias = spec.bias && spec.bias->row_stride != 0;
  for (int axis = spec.batch.size() - 1; axis >= 0 && !has_row_bias; --axis) {
    const auto continues_rows = [&](const MatrixLayout& layout) {
      return spec.m == 1 || layout.batch_strides[axis] == spec.m * layout.row_stride;
    };
    const bool shares_weights =
        spec.b.batch_strides[axis] == 0 && (!spec.up || spec.up->batch_strides[axis] == 0);
    if (shares_weights && continues_rows(spec.a) && continues_rows(spec.out)) {
      if (spec.m == 1) {
        spec.a.row_stride = spec.a.batch_strides[axis];
        spec.out.row_stride = spec.out.batch_strides[axis];
      }
      spec.m *= std::exchange(spec.batch[axis], 1);
    }
  }
  merge_axes(spec.batch, batch_strides);
}

/// A call to any of the product functions.
struct Product {
  const Form& form;
  const Tensor& a;
  const Tensor& b;
  const MatmulOptions& options;
  const Tensor& up = no_tensor();
  const experimental::InputNorm* norm = nullptr;
  /// If the weights are quantised, `b` and `up` are only their stand-ins.
  const PackedWeight* packed_b = nullptr;
  const PackedWeight* packed_up = nullptr;
  /// Whether a, or out, is the storage of experimental::RoundedRows.
  bool a_is_rounded = false;
  bool rounds_out = false;

  Tensor run(Stream& stream) const {
    Tensor out = options.out;
    if (!out) {
      if (options.beta != 0) {
        fail_invalid("{}: with beta = {}, out must be given", form.operation, options.beta);
      }
      const Dims shape = output_shape();
      out = Tensor::empty(shape, promoted_dtype(), stream);
    }
    Call call(form.operation);
    describe(call, out);
    call.run(stream, [&](backend::Device& device) { return prepare(device, out); });
    return out;
  }

  std::shared_ptr<const runtime::PlanState> plan() const {
    Call call(form.operation);
    describe(call, options.out);
    return call.plan([&](backend::Device& device) { return prepare(device, options.out); });
  }

  void run(const runtime::PlanState& plan, Stream& stream, const Buffer& workspace) const {
    Call call(form.operation);
    describe(call, options.out);
    call.run(plan, stream, workspace);
  }

  void describe(Call& call, const Tensor& out) const {
    call.input(form.a_name, a);
    call.input(form.b_name, b);
    call.output("out", out);
    call.input("bias", options.bias, kOptional);
    call.input("up", up, form.gated ? ops::kRequired : kOptional);
    call.input("the norm's weight", norm != nullptr ? norm->weight : no_tensor(),
               norm != nullptr ? ops::kRequired : kOptional);
    call.option(static_cast<int>(options.activation));
    call.real_option(options.alpha);
    call.real_option(options.beta);
    call.option(options.tf32);
    call.option(options.round_activations);
    call.option(options.constant_weights);
    call.batch_invariant(options.batch_invariant);
    call.option(int{a_is_rounded} + 2 * int{rounds_out});
    call.real_option(norm != nullptr ? norm->epsilon : 0);
    for (const PackedWeight* packed : {packed_b, packed_up}) {
      if (packed != nullptr) {
        packed->describe(call);
      }
    }
  }

  [[noreturn]] void refuse(std::string_view problem) const {
    fail_invalid("{}: {}; {} is {} and {} is {}", form.operation, problem, form.a_name,
                 to_string(a), form.b_name,
                 packed_b != nullptr ? to_string(*packed_b) : to_string(b));
  }

  DType promoted_dtype() const { return a.dtype() == b.dtype() ? a.dtype() : DType::f32; }
  int b_depth_axis() const { return form.weights_are_transposed || b.rank() == 1 ? -1 : -2; }
  int b_column_axis() const { return form.weights_are_transposed ? -2 : -1; }

  /// Checks the two operands against each other.
  Dims batch_shape() const {
    if (a.rank() == 0 || b.rank() == 0) {
      refuse("expected operands with at least one axis");
    }
    if (!is_floating(a.dtype()) || !is_floating(b.dtype())) {
      refuse("expected f32, f16 or bf16 operands");
    }
    if (a.size(-1) != b.size(b_depth_axis())) {
      refuse(fmt::format("expected the summed axes to have one size, got {} and {}", a.size(-1),
                         b.size(b_depth_axis())));
    }
    const std::optional<Dims> batch =
        broadcast_shapes(leading(a.shape(), a.rank() - 2), leading(b.shape(), b.rank() - 2));
    if (!batch) {
      refuse("expected batch axes that broadcast");
    }
    return *batch;
  }

  Dims output_shape() const {
    Dims shape = batch_shape();
    if (a.rank() > 1) {
      shape.push_back(a.size(-2));
    }
    if (b.rank() > 1) {
      shape.push_back(b.size(b_column_axis()));
    }
    return shape;
  }

  /// The layout of a tensor whose first `batch_rank` axes broadcast to `batch`.
  static MatrixLayout layout_of(const Tensor& tensor, int batch_rank, const Dims& batch,
                                std::int64_t row_stride, std::int64_t column_stride) {
    return {tensor.dtype(),
            *broadcast_strides(leading(tensor.shape(), batch_rank),
                               leading(tensor.strides(), batch_rank), batch),
            row_stride, column_stride, runtime::alignment_of(tensor)};
  }

  MatrixLayout weights_layout(const Tensor& weights, const Dims& batch) const {
    return layout_of(weights, weights.rank() - 2, batch, effective_stride(weights, b_depth_axis()),
                     weights.rank() > 1 ? effective_stride(weights, b_column_axis()) : 0);
  }

  MatrixLayout bias_layout(const MatmulSpec& spec) const {
    const Tensor& bias = options.bias;
    const Checked checked(form.operation, "bias", bias);
    checked.floating();
    if (bias.shape() == Dims{spec.n} || bias.shape() == Dims{1, spec.n}) {
      return layout_of(bias, 0, spec.batch, 0, effective_stride(bias, -1));
    }
    if (bias.shape() != Dims{spec.m, 1}) {
      checked.refuse(fmt::format("have shape [{}] or [{}, 1]", spec.n, spec.m));
    }
    return layout_of(bias, 0, spec.batch, effective_stride(bias, 0), 0);
  }

  void check_output_and_options(const Tensor& out) const {
    if (out.shape() != output_shape() ||
        (out.dtype() != promoted_dtype() && out.dtype() != DType::f32)) {
      refuse(fmt::format("expected out to be {}{}{}, got {}", to_string(promoted_dtype()),
                         to_string(output_shape()), promoted_dtype() == DType::f32 ? "" : " or f32",
                         to_string(out)));
    }
    if (options.activation < Activation::none || options.activation > Activation::tanh) {
      fail_invalid("{}: there is no activation number {}", form.operation,
                   static_cast<int>(options.activation));
    }
    if (form.gated) {
      Checked(form.operation, "up", up).dtype(b.dtype()).shape(b.shape());
      if (options.bias || options.beta != 0) {
        fail_invalid("{}: takes no bias or beta", form.operation);
      }
    }
  }

  MatmulSpec make_spec(const Tensor& out) const {
    check_output_and_options(out);
    auto spec = ops::SpecFactory::make<MatmulSpec>(options.batch_invariant);
    spec.batch = batch_shape();
    spec.m = a.rank() > 1 ? a.size(-2) : 1;
    spec.n = b.rank() > 1 ? b.size(b_column_axis()) : 1;
    spec.k = a.size(-1);
    spec.a = layout_of(a, a.rank() - 2, spec.batch, a.rank() > 1 ? effective_stride(a, -2) : 0,
                       effective_stride(a, -1));
    spec.b = weights_layout(b, spec.batch);
    spec.out = layout_of(out, spec.batch.size(), spec.batch,
                         a.rank() > 1 ? effective_stride(out, spec.batch.size()) : 0,
                         b.rank() > 1 ? effective_stride(out, -1) : 0);
    std::vector<Dims*> batch_strides = {&spec.a.batch_strides, &spec.b.batch_strides,
                                        &spec.out.batch_strides};
    if (options.bias) {
      batch_strides.push_back(&spec.bias.emplace(bias_layout(spec)).batch_strides);
    }
    if (form.gated) {
      batch_strides.push_back(&spec.up.emplace(weights_layout(up, spec.batch)).batch_strides);
    }
    merge_axes(spec.batch, batch_strides);
    fold_batch_into_rows(spec, batch_strides);
    spec.activation = options.activation;
    spec.alpha = options.alpha;
    spec.beta = options.beta;
    spec.tf32 = options.tf32;
    spec.round_activations = options.round_activations;
    spec.constant_weights = options.constant_weights;
    return spec;
  }

  backend::KernelPtr prepare(backend::Device& device, const Tensor& out) const {
    MatmulSpec spec = make_spec(out);
    if (norm != nullptr) {
      Checked(form.operation, "x", a).rank(2, "[rows, k]").contiguous_last_axis();
      Checked(form.operation, form.b_name, b).rank(2, "[n, k]");
      ops::check_not_negative(form.operation, "the norm's epsilon", norm->epsilon);
      spec.norm_weight =
          Checked(form.operation, "the norm's weight", norm->weight).floating().vector(spec.k);
      spec.norm_epsilon = norm->epsilon;
    }
    if (out.element_count() == 0) {
      return nullptr;
    }
    if (spec.k == 0) {
      spec.norm_weight.reset();
    }
    if (packed_b == nullptr) {
      return prepare_with_norm(device, spec, spec);
    }
    backend::QuantizedMatmulSpec quantized = with_packed_weights(spec);
    if ((a_is_rounded || rounds_out) && spec.batch_invariant()) {
      fail_unsupported("{}: batch_invariant cannot be kept with rounded rows", form.operation);
    }
    if ((a_is_rounded || rounds_out) && !device.serves_rounded_rows(quantized)) {
      fail_unsupported("{}: {} does not pass rounded rows to or from this product with {}",
                       form.operation, device.info().name, to_string(*packed_b));
    }
    return prepare_with_norm(device, quantized, quantized.product);
  }

  backend::QuantizedMatmulSpec with_packed_weights(const MatmulSpec& spec) const {
    return {spec, packed_b->layout,
            packed_up != nullptr ? std::optional(packed_up->layout) : std::nullopt, a_is_rounded,
            rounds_out};
  }

  /// For a product with rounded rows whose `out` is given.
  bool is_served(const backend::Device& device) const {
    return options.out.element_count() > 0 &&
           device.serves_rounded_rows(with_packed_weights(make_spec(options.out)));
  }

  /// Prepares `whole`, which is or contains `spec`. A norm that it cannot fuse goes ahead of it.
  /// Only some kernels fuse one, and they round in other places, so with invariance none may.
  template <typename WholeSpec>
  static backend::KernelPtr prepare_with_norm(backend::Device& device, const WholeSpec& whole,
                                              MatmulSpec& spec) {
    if (!spec.norm_weight || (!spec.batch_invariant() && device.fuses_input_norm(whole))) {
      return device.prepare(whole);
    }
    auto norm_spec = ops::SpecFactory::make<backend::NormSpec>(spec.batch_invariant());
    norm_spec.rows = spec.m;
    norm_spec.width = spec.k;
    norm_spec.x = {spec.a.dtype, spec.a.row_stride, spec.a.alignment};
    norm_spec.weight = *std::exchange(spec.norm_weight, std::nullopt);
    norm_spec.out = {spec.a.dtype, spec.m > 1 ? spec.k : 0, 16};
    norm_spec.epsilon = spec.norm_epsilon;
    spec.a.row_stride = norm_spec.out.row_stride;
    spec.a.alignment = norm_spec.out.alignment;

    auto chain = std::make_shared<backend::Chain>();
    const backend::Chain::Source normalized =
        chain->add_temporary(spec.m * spec.k * size_of(spec.a.dtype));
    chain->add_kernel(device.prepare(norm_spec),
                      {{MatmulSpec::kA}, {MatmulSpec::kNormWeight}, normalized, {}, {}, {}});
    chain->add_kernel(device.prepare(whole), {normalized,
                                              {MatmulSpec::kB},
                                              {MatmulSpec::kOut},
                                              {MatmulSpec::kBias},
                                              {MatmulSpec::kUp},
                                              {}});
    return chain;
  }
};

/// Makes the Product of a call with quantised weights, which must not outlive this.
class QuantizedOperands {
 public:
  QuantizedOperands(const Tensor& x, const QuantizedWeight& weight)
      : QuantizedOperands(kLinear, x, weight) {}

  QuantizedOperands(const Tensor& x, const QuantizedWeight& gate, const QuantizedWeight& up)
      : QuantizedOperands(kGatedLinear, x, gate) {
    packed_up_ = &PackedWeight::of(up, form_.operation, "up");
    up_ = packed_up_->stand_in(b_.dtype());
    if (up_.shape() != b_.shape()) {
      fail_invalid("{}: expected gate and up to have one shape, got {} and {}", form_.operation,
                   to_string(gate), to_string(up));
    }
  }

  Product product(const MatmulOptions& options,
                  const experimental::InputNorm* norm = nullptr) const {
    return {form_, x_, b_, options, up_, norm, &packed_b_, packed_up_};
  }

  Product product_of_rounded_rows(const MatmulOptions& options) const {
    Checked(form_.operation, "x", x_).rank(2, "[rows, k]");
    Product result = product(options);
    result.a_is_rounded = true;
    return result;
  }

  Product product_into_rounded_rows(const MatmulOptions& options,
                                    const experimental::InputNorm* norm = nullptr) const {
    Checked(form_.operation, "x", x_).rank(2, "[rows, k]");
    Product result = product(options, norm);
    result.rounds_out = true;
    return result;
  }

 private:
  QuantizedOperands(const Form& form, const Tensor& x, const QuantizedWeight& weight)
      : form_(form),
        x_(x),
        packed_b_(PackedWeight::of(weight, form.operation, form.b_name)),
        b_(packed_b_.stand_in(is_floating(x.dtype()) ? x.dtype() : DType::f32)) {}

  const Form& form_;
  const Tensor& x_;
  const PackedWeight& packed_b_;
  const PackedWeight* packed_up_ = nullptr;
  Tensor b_;
  Tensor up_;
};

}  // namespace

Tensor matmul(const Tensor& a, const Tensor& b, Stream& stream, const MatmulOptions& options) {
  return Product{kMatmul, a, b, options}.run(stream);
}

Tensor linear(const Tensor& x, const Tensor& weight, Stream& stream, const MatmulOptions& options) {
  return Product{kLinear, x, weight, options}.run(stream);
}

Tensor gated_linear(const Tensor& x, const Tensor& gate, const Tensor& up, Stream& stream,
                    const MatmulOptions& options) {
  return Product{kGatedLinear, x, gate, options, up}.run(stream);
}

MatmulPlan::MatmulPlan(const Tensor& a, const Tensor& b, const MatmulOptions& options)
    : Plan(Product{kMatmul, a, b, options}.plan()) {}

void MatmulPlan::run(const Tensor& a, const Tensor& b, Stream& stream, const MatmulOptions& options,
                     const Buffer& workspace) const {
  Product{kMatmul, a, b, options}.run(state(), stream, workspace);
}

GatedLinearPlan::GatedLinearPlan(const Tensor& x, const Tensor& gate, const Tensor& up,
                                 const MatmulOptions& options)
    : Plan(Product{kGatedLinear, x, gate, options, up}.plan()) {}

void GatedLinearPlan::run(const Tensor& x, const Tensor& gate, const Tensor& up, Stream& stream,
                          const MatmulOptions& options, const Buffer& workspace) const {
  Product{kGatedLinear, x, gate, options, up}.run(state(), stream, workspace);
}

Tensor linear(const Tensor& x, const QuantizedWeight& weight, Stream& stream,
              const MatmulOptions& options) {
  return QuantizedOperands(x, weight).product(options).run(stream);
}

Tensor gated_linear(const Tensor& x, const QuantizedWeight& gate, const QuantizedWeight& up,
                    Stream& stream, const MatmulOptions& options) {
  return QuantizedOperands(x, gate, up).product(options).run(stream);
}

QuantizedLinearPlan::QuantizedLinearPlan(const Tensor& x, const QuantizedWeight& weight,
                                         const MatmulOptions& options)
    : Plan(QuantizedOperands(x, weight).product(options).plan()) {}

void QuantizedLinearPlan::run(const Tensor& x, const QuantizedWeight& weight, Stream& stream,
                              const MatmulOptions& options, const Buffer& workspace) const {
  QuantizedOperands(x, weight).product(options).run(state(), stream, workspace);
}

QuantizedGatedLinearPlan::QuantizedGatedLinearPlan(const Tensor& x, const QuantizedWeight& gate,
                                                   const QuantizedWeight& up,
                                                   const MatmulOptions& options)
    : Plan(QuantizedOperands(x, gate, up).product(options).plan()) {}

void QuantizedGatedLinearPlan::run(const Tensor& x, const QuantizedWeight& gate,
                                   const QuantizedWeight& up, Stream& stream,
                                   const MatmulOptions& options, const Buffer& workspace) const {
  QuantizedOperands(x, gate, up).product(options).run(state(), stream, workspace);
}

namespace experimental {

Tensor normalized_linear(const Tensor& x, const InputNorm& norm, const Tensor& weight,
                         Stream& stream, const MatmulOptions& options) {
  return Product{kLinear, x, weight, options, no_tensor(), &norm}.run(stream);
}

Tensor normalized_gated_linear(const Tensor& x, const InputNorm& norm, const Tensor& gate,
                               const Tensor& up, Stream& stream, const MatmulOptions& options) {
  return Product{kGatedLinear, x, gate, options, up, &norm}.run(stream);
}

Tensor normalized_linear(const Tensor& x, const InputNorm& norm, const QuantizedWeight& weight,
                         Stream& stream, const MatmulOptions& options) {
  return QuantizedOperands(x, weight).product(options, &norm).run(stream);
}

Tensor normalized_gated_linear(const Tensor& x, const InputNorm& norm, const QuantizedWeight& gate,
                               const QuantizedWeight& up, Stream& stream,
                               const MatmulOptions& options) {
  return QuantizedOperands(x, gate, up).product(options, &norm).run(stream);
}

RoundedRows round_rows(const Tensor& x, Stream& stream, const Tensor& storage) {
  constexpr const char* kOperation = "round_rows";
  Checked(kOperation, "x", x).floating().rank(2, "[rows, k]");
  const Tensor out = storage ? storage : Tensor::empty(x.shape(), x.dtype(), stream);
  Call call(kOperation);
  call.input("x", x);
  call.output("storage", out);
  call.run(stream, [&](backend::Device& device) -> backend::KernelPtr {
    Checked(kOperation, "storage", out).dtype(x.dtype()).shape(x.shape());
    const auto layout_of = [](const Tensor& rows) {
      return Product::layout_of(rows, 0, {}, effective_stride(rows, 0), effective_stride(rows, 1));
    };
    auto spec = ops::SpecFactory::make<backend::RoundRowsSpec>();
    spec.rows = x.size(0);
    spec.k = x.size(1);
    spec.x = layout_of(x);
    spec.out = layout_of(out);
    return x.element_count() > 0 ? device.prepare(spec) : nullptr;
  });
  return {out};
}

Tensor linear(const RoundedRows& x, const QuantizedWeight& weight, Stream& stream,
              const MatmulOptions& options) {
  return QuantizedOperands(x.storage, weight).product_of_rounded_rows(options).run(stream);
}

RoundedRows rounded_gated_linear(const Tensor& x, const InputNorm& norm,
                                 const QuantizedWeight& gate, const QuantizedWeight& up,
                                 Stream& stream, const MatmulOptions& options) {
  return {QuantizedOperands(x, gate, up)
              .product_into_rounded_rows(options, norm.weight ? &norm : nullptr)
              .run(stream)};
}

bool passes_rounded_rows(const Tensor& x, const QuantizedWeight& gate, const QuantizedWeight& up,
                         const Tensor& storage, const QuantizedWeight& down) {
  Checked("passes_rounded_rows", "x", x).floating().rank(2, "[rows, k]");
  Checked("passes_rounded_rows", "storage", storage).floating().rank(2, "[rows, n]");
  const backend::Device& device = runtime::Access::backend(x.device());
  // Where the last product's result goes makes no difference.
  const std::int64_t width = PackedWeight::of(down, "passes_rounded_rows", "down").layout.n;
  const Tensor out(storage.buffer(), 0, storage.dtype(), {storage.size(0), width}, {0, 0});
  return QuantizedOperands(x, gate, up)
             .product_into_rounded_rows({.out = storage})
             .is_served(device) &&
         QuantizedOperands(storage, down).product_of_rounded_rows({.out = out}).is_served(device);
}

}  // namespace experimental
}  // namespace treadle
