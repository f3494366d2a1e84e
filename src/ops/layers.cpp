#include "treadle/layers.h"

#include "backends/quantized_specs.h"
#include "ops/checks.h"
#include "ops/packed_weight.h"

namespace treadle {
namespace {

using backend::KernelPtr;
using ops::Call;
using ops::Checked;
using ops::kOptional;
using ops::SpecFactory;

Tensor normalize(const char* operation, bool subtract_mean, const Tensor& x, const Tensor& weight,
                 Stream& stream, const NormOptions& options) {
  using backend::NormSpec;
  Checked(operation, "x", x).floating();
  Tensor out = options.out ? options.out : Tensor::empty(x.shape(), x.dtype(), stream);
  Call call(operation);
  call.input("x", x);
  call.input("weight", weight);
  call.output("out", out, ops::kRequired, {NormSpec::kX, NormSpec::kResidual});
  call.input("bias", options.bias, kOptional);
  call.input("residual", options.residual, kOptional);
  call.output("sum", options.sum, kOptional, {NormSpec::kX, NormSpec::kResidual});
  call.real_option(options.epsilon);
  call.batch_invariant(options.batch_invariant);
  call.run(stream, [&](backend::Device& device) -> KernelPtr {
    const auto rows_like_x = [&](const char* name, const Tensor& tensor) {
      return Checked(operation, name, tensor).floating().shape(x.shape()).rows();
    };
    auto spec = SpecFactory::make<NormSpec>(options.batch_invariant);
    spec.subtract_mean = subtract_mean;
    spec.x = rows_like_x("x", x);
    spec.out = rows_like_x("out", out);
    spec.width = x.size(-1);
    spec.weight = Checked(operation, "weight", weight).floating().vector(spec.width);
    if (options.bias) {
      spec.bias = Checked(operation, "bias", options.bias).floating().vector(spec.width);
    }
    if (options.residual || options.sum) {
      spec.residual = rows_like_x("residual", options.residual);
    }
    if (options.sum) {
      spec.sum = rows_like_x("sum", options.sum);
    }
    ops::check_not_negative(operation, "epsilon", options.epsilon);
    spec.epsilon = options.epsilon;
    if (x.element_count() == 0) {
      return nullptr;
    }
    spec.rows = x.element_count() / spec.width;
    return device.prepare(spec);
  });
  return out;
}

/// If `packed` is given, `table` is its stand-in.
Tensor gather_rows(const Tensor& table, const ops::PackedWeight* packed, const Tensor& ids,
                   Stream& stream, const GatherOptions& options) {
  constexpr const char* kOperation = "gather";
  Checked(kOperation, "table", table).rank(2, "[rows, width]");
  Checked(kOperation, "ids", ids).dtype(DType::i32).rank(1, "a vector").contiguous_last_axis();
  if (options.accumulate) {
    Checked(kOperation, "out", options.out).floating();
  }
  const Dims shape{ids.size(0), table.size(1)};
  Tensor out = options.out ? options.out : Tensor::empty(shape, table.dtype(), stream);
  Call call(kOperation);
  call.input("table", table);
  call.input("ids", ids);
  call.output("out", out);
  call.option(options.accumulate);
  if (packed != nullptr) {
    packed->describe(call);
  }
  call.run(stream, [&](backend::Device& device) -> KernelPtr {
    const Checked checked_out(kOperation, "out", out);
    if (!is_floating(table.dtype()) || !is_floating(out.dtype())) {
      checked_out.dtype(table.dtype());
    }
    auto spec = SpecFactory::make<backend::GatherSpec>();
    spec.table_rows = table.size(0);
    spec.ids = shape[0];
    spec.width = shape[1];
    if (packed == nullptr) {
      spec.table = Checked(kOperation, "table", table).rows();
    }
    spec.out = checked_out.shape(shape).rows();
    spec.accumulate = options.accumulate;
    if (out.element_count() == 0) {
      return nullptr;
    }
    return packed == nullptr ? device.prepare(spec)
                             : device.prepare(backend::QuantizedGatherSpec{spec, packed->layout});
  });
  return out;
}

}  // namespace

Tensor rms_norm(const Tensor& x, const Tensor& weight, Stream& stream, const NormOptions& options) {
  return normalize("rms_norm", false, x, weight, stream, options);
}

Tensor layer_norm(const Tensor& x, const Tensor& weight, Stream& stream,
                  const NormOptions& options) {
  return normalize("layer_norm", true, x, weight, stream, options);
}

Tensor gather(const Tensor& table, const Tensor& ids, Stream& stream,
              const GatherOptions& options) {
  return gather_rows(table, nullptr, ids, stream, options);
}

Tensor gather(const QuantizedWeight& table, const Tensor& ids, Stream& stream,
              const GatherOptions& options) {
  const ops::PackedWeight& packed = ops::PackedWeight::of(table, "gather", "table");
  if (options.out) {
    Checked("gather", "out", options.out).floating();
  }
  return gather_rows(packed.stand_in(DType::f32), &packed, ids, stream, options);
}

Tensor pool(const Tensor& x, const Tensor& starts, Stream& stream, const PoolOptions& options) {
  constexpr const char* kOperation = "pool";
  Checked(kOperation, "x", x).floating().rank(2, "[tokens, width]");
  const Dims shape{Checked(kOperation, "starts", starts).starts(), x.size(1)};
  Tensor out = options.out ? options.out : Tensor::empty(shape, DType::f32, stream);
  Call call(kOperation);
  call.input("x", x);
  call.input("starts", starts);
  call.output("out", out);
  call.option(static_cast<int>(options.pooling));
  call.option(options.normalize);
  call.batch_invariant(options.batch_invariant);
  call.run(stream, [&](backend::Device& device) -> KernelPtr {
    if (options.pooling < Pooling::mean || options.pooling > Pooling::max) {
      fail_invalid("pool: there is no pooling number {}", static_cast<int>(options.pooling));
    }
    auto spec = SpecFactory::make<backend::PoolSpec>(options.batch_invariant);
    spec.tokens = x.size(0);
    spec.batch = shape[0];
    spec.width = shape[1];
    spec.x = Checked(kOperation, "x", x).rows();
    spec.out = Checked(kOperation, "out", out).floating().shape(shape).rows();
    spec.pooling = options.pooling;
    spec.normalize = options.normalize;
    return out.element_count() == 0 ? nullptr : device.prepare(spec);
  });
  return out;
}

}  // namespace treadle
