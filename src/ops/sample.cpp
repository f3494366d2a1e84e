// sample() is one kernel, with a stage before it for a bias or penalties, and one after it for
// log-probabilities that it cannot give itself. A call that needs neither pays for neither.
#include "backends/chain.h"
#include "ops/checks.h"
#include "treadle/layers.h"

namespace treadle {
namespace {

using backend::Chain;
using backend::KernelPtr;
using ops::Checked;
using ops::kOptional;
using ops::SpecFactory;

constexpr const char* kOperation = "sample";

/// The call's tensors. The first are SampleSpec's slots, so that its kernel can serve alone.
enum Slot {
  kLogits,
  kOut,
  kLogprobs,
  kTemperature,
  kTopK,
  kTopP,
  kMinP,
  kSeeds,
  kSteps,
  kHistory,
  kHistoryStarts,
  kPromptLengths,
  kLatest,
  kRepetition,
  kPresence,
  kFrequency,
  kBiasTokens,
  kBiasValues,
  kBiasStarts,
  kTopTokens,
  kTopLogprobs
};
static_assert(int{kSteps} == backend::SampleSpec::kSteps);

/// Checks a call's tensors, and describes each stage.
class Stages {
 public:
  Stages(const Tensor& logits, const SampleOptions& options)
      : logits_(logits), options_(options), rows_(logits.size(0)) {}

  backend::SampleSpec draw(const Tensor& out) const {
    auto spec = start<backend::SampleSpec>();
    given("out", out, DType::i32);
    given("seeds", options_.seeds, DType::i64);
    given("steps", options_.steps, DType::i32);
    spec.has_logprobs = given("logprobs", options_.logprobs, DType::f32);
    spec.has_temperature = given("temperature", options_.temperature, DType::f32);
    spec.has_top_k = given("top_k", options_.top_k, DType::i32);
    spec.has_top_p = given("top_p", options_.top_p, DType::f32);
    spec.has_min_p = given("min_p", options_.min_p, DType::f32);
    return spec;
  }

  backend::PenaltySpec penalties() const {
    auto spec = start<backend::PenaltySpec>();
    spec.has_prompt_lengths = given("prompt_lengths", options_.prompt_lengths, DType::i32);
    spec.has_latest = given("latest", options_.latest, DType::i32);
    spec.has_repetition = given("repetition_penalty", options_.repetition_penalty, DType::f32);
    spec.has_presence = given("presence_penalty", options_.presence_penalty, DType::f32);
    spec.has_frequency = given("frequency_penalty", options_.frequency_penalty, DType::f32);
    if (options_.history || options_.history_starts || spec.has_prompt_lengths || spec.has_latest ||
        spec.has_repetition || spec.has_presence || spec.has_frequency) {
      spec.history_tokens =
          list_length("history", options_.history, "history_starts", options_.history_starts);
    }
    if (options_.bias_tokens || options_.bias_values || options_.bias_starts) {
      spec.bias_entries =
          list_length("bias_tokens", options_.bias_tokens, "bias_starts", options_.bias_starts);
      Checked(kOperation, "bias_values", options_.bias_values)
          .dtype(DType::f32)
          .vector(*spec.bias_entries);
    }
    return spec;
  }

  backend::LogprobSpec logprobs() const {
    auto spec = start<backend::LogprobSpec>();
    spec.has_logprobs = static_cast<bool>(options_.logprobs);
    if (options_.top_tokens || options_.top_logprobs) {
      const Checked tokens(kOperation, "top_tokens", options_.top_tokens);
      tokens.rank(2, "[rows, k]");
      spec.top = options_.top_tokens.size(1);
      if (spec.top > spec.vocabulary) {
        tokens.refuse(fmt::format("list no more than the {} tokens of a row", spec.vocabulary));
      }
      check_top("top_tokens", options_.top_tokens, DType::i32, spec.top);
      check_top("top_logprobs", options_.top_logprobs, DType::f32, spec.top);
    }
    return spec;
  }

 private:
  template <typename Spec>
  Spec start() const {
    const Checked logits(kOperation, "logits", logits_);
    if (logits_.size(1) == 0) {
      logits.refuse("have at least one token");
    }
    ops::check_fits_int32(kOperation, "tokens", logits_.size(1));
    auto spec = SpecFactory::make<Spec>(options_.batch_invariant);
    spec.rows = rows_;
    spec.vocabulary = logits_.size(1);
    spec.logits = logits.rows();
    return spec;
  }

  /// For a tensor with an entry for each row.
  bool given(const char* name, const Tensor& tensor, DType dtype) const {
    if (tensor) {
      Checked(kOperation, name, tensor).dtype(dtype).vector(rows_);
    }
    return static_cast<bool>(tensor);
  }

  std::int64_t list_length(const char* name, const Tensor& list, const char* starts_name,
                           const Tensor& starts) const {
    Checked(kOperation, name, list).dtype(DType::i32).rank(1, "a vector").contiguous_last_axis();
    Checked(kOperation, starts_name, starts).dtype(DType::i32).vector(rows_ + 1);
    return list.size(0);
  }

  void check_top(const char* name, const Tensor& tensor, DType dtype, std::int64_t top) const {
    const Checked checked(kOperation, name, tensor);
    checked.dtype(dtype).shape({rows_, top});
    if (!tensor.is_contiguous()) {
      checked.refuse("be contiguous");
    }
  }

  const Tensor& logits_;
  const SampleOptions& options_;
  std::int64_t rows_;
};

KernelPtr prepare(backend::Device& device, const Stages& stages, const Tensor& out) {
  backend::SampleSpec draw = stages.draw(out);
  const backend::PenaltySpec penalties = stages.penalties();
  const backend::LogprobSpec logprobs = stages.logprobs();
  const bool penalizes = penalties.history_tokens || penalties.bias_entries;
  if (draw.rows == 0) {
    return nullptr;
  }
  // The two stages that give log-probabilities sum in different orders.
  if (!penalizes && logprobs.top == 0 && !(draw.batch_invariant() && draw.has_logprobs)) {
    return device.prepare(draw);
  }

  auto chain = std::make_shared<Chain>();
  Chain::Source drawn_from{kLogits};
  if (penalizes) {
    drawn_from = chain->add_temporary(draw.rows * draw.vocabulary * size_of(DType::f32));
    draw.logits = {DType::f32, draw.rows == 1 ? 0 : draw.vocabulary, 16};
    std::vector<Chain::Source> sources{{kLogits}, drawn_from};
    for (int slot = kHistory; slot <= kBiasStarts; ++slot) {
      sources.push_back({slot});
    }
    chain->add_kernel(device.prepare(penalties), std::move(sources));
  }
  draw.has_logprobs = false;
  chain->add_kernel(
      device.prepare(draw),
      {drawn_from, {kOut}, {}, {kTemperature}, {kTopK}, {kTopP}, {kMinP}, {kSeeds}, {kSteps}});
  if (logprobs.has_logprobs || logprobs.top > 0) {
    chain->add_kernel(device.prepare(logprobs),
                      {{kLogits}, {kOut}, {kLogprobs}, {kTopTokens}, {kTopLogprobs}});
  }
  return chain;
}

}  // namespace

Tensor sample(const Tensor& logits, Stream& stream, const SampleOptions& options) {
  Checked(kOperation, "logits", logits).floating().rank(2, "[rows, vocabulary]");
  Tensor out = options.out ? options.out : Tensor::empty({logits.size(0)}, DType::i32, stream);
  ops::Call call(kOperation);
  call.input("logits", logits);
  call.output("out", out, ops::kRequired, {kLatest});
  call.output("logprobs", options.logprobs, kOptional);
  call.input("temperature", options.temperature, kOptional);
  call.input("top_k", options.top_k, kOptional);
  call.input("top_p", options.top_p, kOptional);
  call.input("min_p", options.min_p, kOptional);
  call.input("seeds", options.seeds, options.temperature ? ops::kRequired : kOptional);
  call.input("steps", options.steps, options.temperature ? ops::kRequired : kOptional);
  call.input("history", options.history, kOptional);
  call.input("history_starts", options.history_starts, kOptional);
  call.input("prompt_lengths", options.prompt_lengths, kOptional);
  call.input("latest", options.latest, kOptional);
  call.input("repetition_penalty", options.repetition_penalty, kOptional);
  call.input("presence_penalty", options.presence_penalty, kOptional);
  call.input("frequency_penalty", options.frequency_penalty, kOptional);
  call.input("bias_tokens", options.bias_tokens, kOptional);
  call.input("bias_values", options.bias_values, kOptional);
  call.input("bias_starts", options.bias_starts, kOptional);
  call.output("top_tokens", options.top_tokens, kOptional);
  call.output("top_logprobs", options.top_logprobs, kOptional);
  call.batch_invariant(options.batch_invariant);
  call.run(stream,
           [&](backend::Device& device) { return prepare(device, Stages(logits, options), out); });
  return out;
}

}  // namespace treadle
