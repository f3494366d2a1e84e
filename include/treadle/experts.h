// Mixtures of experts: choosing each token's experts, running them, and the grouped product.
//
// Ids and starts stay in device memory, so one plan or graph serves any routing. Activations and
// indices have a contiguous last axis; weights and biases may have any strides.
#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include "treadle/quantized.h"

namespace treadle {

namespace ops {
class ExpertOperand;
}

/// What turns a router's logits into scores.
enum class Scoring { softmax, sigmoid };

struct RouteOptions {
  /// Where the results go; allocated on the stream if not given. See Routing.
  Tensor ids{};
  Tensor weights{};
  Scoring scoring = Scoring::softmax;
  /// Divides the chosen scores by their sum. With softmax, that is a softmax of the chosen logits.
  bool renormalize = true;
  /// Multiplies the weights last.
  float scale = 1.0F;
  /// [experts]: added to the scores for choosing, but not to the weights.
  Tensor selection_bias{};
  /// The experts form `groups` runs of one size. Only the `top_groups` whose two best scores have
  /// the largest sums are chosen from. 0 keeps all.
  std::int64_t groups = 1;
  std::int64_t top_groups = 0;
};

/// Both are [tokens, top_k], best first.
struct Routing {
  Tensor ids{};      ///< i32.
  Tensor weights{};  ///< f32.
};

/// Each token's `top_k` experts, by floating `logits` [tokens, experts]. Ties go to the lower id. A
/// row whose scores are not all numbers gets ids of -1 and weights of NaN.
TREADLE_API Routing route(const Tensor& logits, std::int64_t top_k, Stream& stream,
                          const RouteOptions& options = {});

/// A matrix [n, k] for each expert. A default-constructed one stands for "not given".
class ExpertWeights {
 public:
  ExpertWeights() = default;
  /// Both are [experts, n, k], or [n, k] for a shared expert.
  ExpertWeights(Tensor stacked) : dense_(std::move(stacked)) {}
  ExpertWeights(QuantizedWeight stacked) : quantized_(std::move(stacked)) {}
  /// Matrices of one type, shape and strides that lie anywhere, as in a mapped file. CPU only.
  ExpertWeights(std::vector<Tensor> matrices) : matrices_(std::move(matrices)) {}

 private:
  friend class ops::ExpertOperand;

  Tensor dense_;
  QuantizedWeight quantized_;
  std::vector<Tensor> matrices_;
};

struct ExpertsOptions {
  /// [tokens, hidden], of x's type or f32; by default allocated in x's.
  Tensor out{};
  /// Adds the result to `out`.
  bool accumulate = false;
  Activation activation = Activation::silu;
  /// [experts, n], in any floating type.
  Tensor gate_bias{};
  Tensor up_bias{};
  Tensor down_bias{};
  /// Unless it is 0, gates are capped at this, and ups are kept within it on both sides.
  float limit = 0.0F;
  /// With silu, the activation is g * sigmoid(swish_beta * g).
  float swish_beta = 1.0F;
  /// Added to each up, after the limit. gpt-oss sets these three to 7, 1.702 and 1.
  float up_offset = 0.0F;
  /// All or none: an expert of any width that every token passes. It is added last.
  ExpertWeights shared_gate{};
  ExpertWeights shared_up{};
  ExpertWeights shared_down{};
  /// f32 [tokens] or [tokens, 1]. If given, their sigmoids multiply the shared expert's result.
  Tensor shared_logits{};
  /// As in MatmulOptions.
  bool round_activations = false;
  bool constant_weights = false;
  bool batch_invariant = false;
};

/// out[t] = sum over j, in order, of weights[t, j] * down(activation(gate(x[t])) * up(x[t])), with
/// the matrices of expert ids[t, j]. What `down` multiplies may be rounded to x's type.
///
/// x is [tokens, hidden], `gate` and `up` are [experts, width, hidden], and `down` is [experts,
/// hidden, width]. Each may have its own type or format. `ids` and `weights` are as in Routing. An
/// id of -1 is skipped. Any other outside the experts gives a row of NaN, and the stream reports
/// it.
TREADLE_API Tensor experts(const Tensor& x, const ExpertWeights& gate, const ExpertWeights& up,
                           const ExpertWeights& down, const Tensor& ids, const Tensor& weights,
                           Stream& stream, const ExpertsOptions& options = {});

struct GroupedLinearOptions {
  /// [rows, n], of x's type or f32; by default allocated in x's.
  Tensor out{};
  /// [groups, n], in any floating type.
  Tensor bias{};
  /// As in MatmulOptions.
  bool round_activations = false;
  bool constant_weights = false;
  bool batch_invariant = false;
};

/// Multiplies rows starts[g] to starts[g + 1] of x [rows, k] by the transpose of matrix g of
/// `weight` [groups, n, k]. `starts` is i32 [groups + 1]. Rows in no group are not written. If the
/// starts decrease or leave x, all of `out` is NaN, and the stream reports it.
TREADLE_API Tensor grouped_linear(const Tensor& x, const ExpertWeights& weight,
                                  const Tensor& starts, Stream& stream,
                                  const GroupedLinearOptions& options = {});

/// The planned form of route. `options.ids` and `options.weights` must be given.
class TREADLE_API RoutePlan : public Plan {
 public:
  RoutePlan(const Tensor& logits, std::int64_t top_k, const RouteOptions& options);
  void run(const Tensor& logits, std::int64_t top_k, Stream& stream, const RouteOptions& options,
           const Buffer& workspace = {}) const;
};

/// The planned form of experts. `options.out` must be given.
class TREADLE_API ExpertsPlan : public Plan {
 public:
  ExpertsPlan(const Tensor& x, const ExpertWeights& gate, const ExpertWeights& up,
              const ExpertWeights& down, const Tensor& ids, const Tensor& weights,
              const ExpertsOptions& options);
  void run(const Tensor& x, const ExpertWeights& gate, const ExpertWeights& up,
           const ExpertWeights& down, const Tensor& ids, const Tensor& weights, Stream& stream,
           const ExpertsOptions& options, const Buffer& workspace = {}) const;
};

/// The planned form of grouped_linear. `options.out` must be given.
class TREADLE_API GroupedLinearPlan : public Plan {
 public:
  GroupedLinearPlan(const Tensor& x, const ExpertWeights& weight, const Tensor& starts,
                    const GroupedLinearOptions& options);
  void run(const Tensor& x, const ExpertWeights& weight, const Tensor& starts, Stream& stream,
           const GroupedLinearOptions& options, const Buffer& workspace = {}) const;
};

}  // namespace treadle
