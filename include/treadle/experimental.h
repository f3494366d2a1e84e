// Public, but outside the compatibility promise: any release may change or remove these.
#pragma once

#include <string_view>

#include "treadle/matmul.h"
#include "treadle/quantized.h"

namespace treadle::experimental {

/// An RMS norm of x's rows, in x's type or better, ahead of a product.
struct InputNorm {
  Tensor weight{};
  float epsilon = 1e-5F;
};

/// linear() and gated_linear() of rms_norm(x), for x [rows, k] with a contiguous last axis: one
/// kernel where that is faster, two otherwise. `constant_weights` covers the norm's weight too.
TREADLE_API Tensor normalized_linear(const Tensor& x, const InputNorm& norm, const Tensor& weight,
                                     Stream& stream, const MatmulOptions& options = {});
TREADLE_API Tensor normalized_gated_linear(const Tensor& x, const InputNorm& norm,
                                           const Tensor& gate, const Tensor& up, Stream& stream,
                                           const MatmulOptions& options = {});
TREADLE_API Tensor normalized_linear(const Tensor& x, const InputNorm& norm,
                                     const QuantizedWeight& weight, Stream& stream,
                                     const MatmulOptions& options = {});
TREADLE_API Tensor normalized_gated_linear(const Tensor& x, const InputNorm& norm,
                                           const QuantizedWeight& gate, const QuantizedWeight& up,
                                           Stream& stream, const MatmulOptions& options = {});

/// Activation's functions, in its order, and two more. `softplus` is log(1 + exp(x)).
enum class Function { none, relu, gelu, gelu_tanh, silu, tanh, sigmoid, softplus };

constexpr Function function_of(Activation activation) {
  return static_cast<Function>(activation);
}

struct ElementwiseOptions {
  float input_scale = 1.0F;
  Tensor shift{};
  Function function = Function::none;
  Tensor factor{};
  float scale = 1.0F;
};

/// out = function(input_scale * x + shift) * factor * scale, in f32. The tensors have any floating
/// types and strides, and the inputs broadcast to `out`, which has up to three axes. It may be the
/// very same view as any of them.
TREADLE_API void elementwise(const Tensor& x, const Tensor& out, Stream& stream,
                             const ElementwiseOptions& options);

/// Activations [rows, k] as round_activations rounds them for FP8 weights on Hopper, so that a
/// product need not do so first. They lie in the memory of `storage`, a contiguous tensor of their
/// shape and former type, whose elements then mean nothing. Elsewhere these are `unsupported`.
struct RoundedRows {
  Tensor storage{};
};

/// `storage` is allocated on the stream if not given.
TREADLE_API RoundedRows round_rows(const Tensor& x, Stream& stream, const Tensor& storage = {});
TREADLE_API Tensor linear(const RoundedRows& x, const QuantizedWeight& weight, Stream& stream,
                          const MatmulOptions& options = {});
/// gated_linear(), after the norm if that has a weight, with x and the result both rounded.
/// `options.out` is the storage.
TREADLE_API RoundedRows rounded_gated_linear(const Tensor& x, const InputNorm& norm,
                                             const QuantizedWeight& gate, const QuantizedWeight& up,
                                             Stream& stream, const MatmulOptions& options = {});
/// Whether rounded_gated_linear() into `storage`, and then linear() with `down`, are
/// supported. They are where that is the faster way.
TREADLE_API bool passes_rounded_rows(const Tensor& x, const QuantizedWeight& gate,
                                     const QuantizedWeight& up, const Tensor& storage,
                                     const QuantizedWeight& down);

/// Gives the graph that `recorder` records the workspace of `stream`, in place of one of its own.
/// It must then be replayed on that stream alone. Many graphs thus take the memory of one.
TREADLE_API void share_workspace(Stream& recorder, const Stream& stream);

/// While it lives, overrides the kernel choices of this thread's calls and new plans, for tests and
/// tuning: "family=portable,route=split_k". The keys are those of Launch::config, and "route". A
/// kernel ignores keys that it does not have; a choice that cannot serve a call is `unsupported`.
/// The environment variable TREADLE_FORCE_CONFIG does the same for the whole process.
class TREADLE_API ForceConfig {
 public:
  explicit ForceConfig(std::string_view settings);
  ~ForceConfig();
  ForceConfig(const ForceConfig&) = delete;
  ForceConfig& operator=(const ForceConfig&) = delete;

 private:
  const void* previous_;
};

}  // namespace treadle::experimental
