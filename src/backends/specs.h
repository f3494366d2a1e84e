// Each operation in its canonical form: all that a back end needs to choose and build a kernel.
// include/treadle/ says what the operations compute.
//
// A spec never describes empty work: its outputs have at least one element. Strides count elements,
// and the stride of an axis of size 1 is 0. `alignment` is the largest power of two, up to 16, that
// divides the address of a tensor's first element. An optional layout is there if its slot is.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "backends/forced_config.h"
#include "treadle/activation.h"
#include "treadle/dims.h"
#include "treadle/dtype.h"
#include "treadle/pooling.h"

namespace treadle::ops {
struct SpecFactory;
}

namespace treadle::backend {

/// The base of every spec. Only src/ops/ can make one, so holding one proves the checks were made.
class Spec {
 public:
  const ForcedConfig& forced() const { return *forced_; }
  /// Whether the order in which a row's sums are taken, and every rounding on the way, must not
  /// depend on the other rows. Only if Device::keeps_batch_invariance().
  bool batch_invariant() const { return batch_invariant_; }

 private:
  friend struct ops::SpecFactory;
  explicit Spec(bool batch_invariant)
      : forced_(&ForcedConfig::current()), batch_invariant_(batch_invariant) {}

  const ForcedConfig* forced_;
  bool batch_invariant_;
};

struct StridedLayout {
  DType dtype = DType::f32;
  Dims strides;
  int alignment = 1;
};

/// Axes are merged where both layouts allow, and ordered by the target's strides, largest first.
/// There is at least one.
struct CopySpec : Spec {
  enum Slot { kSource, kTarget };
  Dims shape;
  StridedLayout source;
  StridedLayout target;
};

/// Axes are as in CopySpec.
struct FillSpec : Spec {
  enum Slot { kTarget };
  Dims shape;
  StridedLayout target;
  std::uint64_t bits = 0;  ///< The element, in the low bytes.
};

/// Element [batch..., row, column]. Any stride may be zero or negative, and none need be 1.
struct MatrixLayout {
  DType dtype = DType::f32;
  Dims batch_strides;
  std::int64_t row_stride = 0;
  std::int64_t column_stride = 0;
  int alignment = 1;
};

/// A contiguous vector.
struct VectorLayout {
  DType dtype = DType::f32;
  int alignment = 1;
};

/// out[m, n] = activation(alpha * a[m, k] @ b[k, n] + beta * out + bias), for each batch index.
/// With `up`: activation(alpha * a @ b) * (alpha * a @ up), with no bias or beta.
///
/// a and b may be any two floating types; `up` has b's. `out` has their type if they have one, or
/// is f32. k may be 0, and then a, b and up must not be read.
struct MatmulSpec : Spec {
  enum Slot { kA, kB, kOut, kBias, kUp, kNormWeight };
  Dims batch;  ///< Merged, and folded into m, where strides allow. No axis has size 1.
  std::int64_t m = 0;
  std::int64_t n = 0;
  std::int64_t k = 0;
  MatrixLayout a;
  MatrixLayout b;
  MatrixLayout out;
  std::optional<MatrixLayout> bias;  ///< As [m, n]: its batch strides and one other stride are 0.
  std::optional<MatrixLayout> up;
  Activation activation = Activation::none;
  float alpha = 1.0F;
  float beta = 0.0F;
  bool tf32 = false;
  bool round_activations = false;  ///< A permission, as tf32 is: a back end may ignore it.
  bool constant_weights = false;   ///< Of b, up and the norm's weight.
  /// Weight [k] of an RMS norm of a's rows. Only if Device::fuses_input_norm() agreed.
  std::optional<VectorLayout> norm_weight;
  float norm_epsilon = 0.0F;
};

/// Element [outer, token, head, :], with a contiguous last axis (none for a log-sum-exp). `outer`
/// is the sequence of a dense tensor, or the page of a pool; a packed tensor has stride 0 there.
struct HeadsLayout {
  std::int64_t outer_stride = 0;
  std::int64_t token_stride = 0;
  std::int64_t head_stride = 0;
  int alignment = 1;
};

/// Parts and result are [batch, tokens, heads, head_dim]. A part whose log-sum-exp is -inf adds
/// nothing, whatever its values hold; one whose log-sum-exp is NaN makes the row NaN.
struct MergeSpec : Spec {
  /// Part i is at kFirstPart + 2 * i, and its log-sum-exp follows it.
  enum Slot { kOut, kLse, kFirstPart };
  static constexpr int kMaxParts = 8;
  struct Part {
    DType dtype = DType::f32;
    HeadsLayout values;
    std::optional<HeadsLayout> lse;  ///< Always there in `parts`.
  };

  std::int64_t batch = 0;
  std::int64_t tokens = 0;
  std::int64_t heads = 0;
  std::int64_t head_dim = 0;
  std::vector<Part> parts;
  Part out;
};

/// Element [row, :], with a contiguous last axis.
struct RowsLayout {
  DType dtype = DType::f32;
  std::int64_t row_stride = 0;
  int alignment = 1;
};

/// Every tensor has its own floating type. The f32 sum is what is normalised, not the rounded one.
/// kOut and kSum may each be the very same view as kX or kResidual.
struct NormSpec : Spec {
  enum Slot { kX, kWeight, kOut, kBias, kResidual, kSum };
  bool subtract_mean = false;  ///< Layer norm, and not RMS norm.
  std::int64_t rows = 0;
  std::int64_t width = 0;
  RowsLayout x;
  VectorLayout weight;
  RowsLayout out;
  std::optional<VectorLayout> bias;
  std::optional<RowsLayout> residual;
  std::optional<RowsLayout> sum;
  float epsilon = 0.0F;
};

struct GatherSpec : Spec {
  enum Slot { kTable, kIds, kOut };
  std::int64_t table_rows = 0;
  std::int64_t ids = 0;
  std::int64_t width = 0;
  RowsLayout table;
  RowsLayout out;
  bool accumulate = false;
};

/// A sequence whose starts decrease or leave [0, tokens] gives NaN and kBadStarts.
struct PoolSpec : Spec {
  enum Slot { kX, kStarts, kOut };
  std::int64_t tokens = 0;
  std::int64_t batch = 0;
  std::int64_t width = 0;
  RowsLayout x;
  RowsLayout out;
  Pooling pooling = Pooling::mean;
  bool normalize = false;
};

/// Every back end draws the same numbers. Among the tokens that the filters keep (the likeliest
/// always is), the choice is the first with the largest
///   (logit - largest logit) / temperature - log(-log(u)),
/// where u = ((mix(mix(seed) + (step << 32 | token)) >> 41) + 0.5) / 2^23, step is taken as
/// unsigned, and mix is the 64-bit function
///   x += 0x9e3779b97f4a7c15; x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
///   x = (x ^ x >> 27) * 0x94d049bb133111eb; x ^ x >> 31.
/// A temperature below 1e-30 counts as 0. Seeds and steps are there if a temperature is.
struct SampleSpec : Spec {
  enum Slot { kLogits, kOut, kLogprobs, kTemperature, kTopK, kTopP, kMinP, kSeeds, kSteps };
  std::int64_t rows = 0;
  std::int64_t vocabulary = 0;  ///< From 1 to 2^31 - 1.
  RowsLayout logits;
  bool has_logprobs = false;
  bool has_temperature = false;
  bool has_top_k = false;
  bool has_top_p = false;
  bool has_min_p = false;
};

/// The first stage of a sample() with a bias or penalties: kOut, contiguous f32 [rows, vocabulary],
/// receives the logits with them applied. A row is all NaN if its starts decrease or leave their
/// list (kBadStarts), or if it lists an id, other than -1, outside the vocabulary (kBadToken).
struct PenaltySpec : Spec {
  enum Slot {
    kLogits,
    kOut,
    kHistory,
    kHistoryStarts,
    kPromptLengths,
    kLatest,
    kRepetition,
    kPresence,
    kFrequency,
    kBiasTokens,
    kBiasValues,
    kBiasStarts
  };
  std::int64_t rows = 0;
  std::int64_t vocabulary = 0;  ///< As in SampleSpec.
  RowsLayout logits;
  /// The lengths of the two packed lists, for those that are there. Either may be 0. The slots from
  /// kPromptLengths to kFrequency come only with a history.
  std::optional<std::int64_t> history_tokens;
  std::optional<std::int64_t> bias_entries;
  bool has_prompt_lengths = false;
  bool has_latest = false;
  bool has_repetition = false;
  bool has_presence = false;
  bool has_frequency = false;
};

/// The last stage of a sample() that lists the likeliest tokens, or that drew from other logits
/// than it was given: log_softmax(logits) of each row's token in kChosen (NaN for -1), and of its
/// `top` likeliest. A row that SampleSpec refuses gives tokens of -1 and NaN.
struct LogprobSpec : Spec {
  enum Slot { kLogits, kChosen, kLogprobs, kTopTokens, kTopLogprobs };
  std::int64_t rows = 0;
  std::int64_t vocabulary = 0;  ///< As in SampleSpec.
  RowsLayout logits;
  bool has_logprobs = false;
  std::int64_t top = 0;  ///< From 0 to `vocabulary`. The two outputs are contiguous.
};

}  // namespace treadle::backend
