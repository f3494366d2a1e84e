// Matrix products: out = activation(alpha * a @ b + beta * out + bias).
#pragma once

#include "treadle/activation.h"
#include "treadle/plan.h"
#include "treadle/tensor.h"

namespace treadle {

struct MatmulOptions {
  /// Where the result goes; allocated on the stream if not given. Its type is the operands'
  /// promoted type (f32 if they differ), or f32. It may not overlap an input.
  Tensor out{};
  /// [N], one for each column, or [M, 1], one for each row; any floating type.
  Tensor bias{};
  Activation activation = Activation::none;
  float alpha = 1.0F;
  /// With 0, `out` is never read.
  float beta = 0.0F;
  /// Lets f32 operands be rounded to TF32 for tensor cores.
  bool tf32 = false;
  /// Promises that no unfinished work writes the weights (`b`, `up`, a fused norm's), so that the
  /// kernel may start to read them while the one before it still runs.
  bool constant_weights = false;
  /// Lets `a` be rounded where that is faster: to 8 bits with scales against quantised weights, and
  /// to bf16 against bf16 weights on a CPU.
  bool round_activations = false;
  /// Gives a row of the result the same bits whatever the other rows are, and however many, on one
  /// device and build. A device that cannot promise that refuses the call. See docs/invariance.md.
  bool batch_invariant = false;
};

/// Shapes are as in numpy.matmul. Operands may have any strides, and are read in place.
TREADLE_API Tensor matmul(const Tensor& a, const Tensor& b, Stream& stream,
                          const MatmulOptions& options = {});

/// x @ weight^T.
TREADLE_API Tensor linear(const Tensor& x, const Tensor& weight, Stream& stream,
                          const MatmulOptions& options = {});

/// activation(alpha * x @ gate^T) * (alpha * x @ up^T) in one pass. `gate` and `up` have one shape
/// and type. Takes no bias or beta.
TREADLE_API Tensor gated_linear(const Tensor& x, const Tensor& gate, const Tensor& up,
                                Stream& stream, const MatmulOptions& options = {});

/// The planned form of matmul. `options.out` must be given.
class TREADLE_API MatmulPlan : public Plan {
 public:
  MatmulPlan(const Tensor& a, const Tensor& b, const MatmulOptions& options);
  void run(const Tensor& a, const Tensor& b, Stream& stream, const MatmulOptions& options,
           const Buffer& workspace = {}) const;
};

/// The planned form of gated_linear. `options.out` must be given.
class TREADLE_API GatedLinearPlan : public Plan {
 public:
  GatedLinearPlan(const Tensor& x, const Tensor& gate, const Tensor& up,
                  const MatmulOptions& options);
  void run(const Tensor& x, const Tensor& gate, const Tensor& up, Stream& stream,
           const MatmulOptions& options, const Buffer& workspace = {}) const;
};

}  // namespace treadle
