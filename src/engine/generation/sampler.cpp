#include "engine/generation/sampler.h"

#include <algorithm>
#include <bit>
#include <span>

namespace treadle::engine {
namespace {

/// The tokens that a row's penalties count, apart from the last, which the host may not know.
struct History {
  History(const Step::Entry& entry, std::int64_t row) {
    const Sequence& sequence = *entry.sequence;
    if (!sequence.sampling.has_penalty()) {
      return;
    }
    const std::int64_t end = entry.length_at(row) - 1;
    const std::int64_t known = std::min<std::int64_t>(end, std::ssize(sequence.tokens));
    const std::int64_t prompt_end = std::min(sequence.prompt_length, end);
    const std::int64_t first = sequence.sampling.repetition_penalty == 1 ? prompt_end : 0;
    tokens = std::span(sequence.tokens).subspan(first, known - first);
    drafts = std::span(sequence.drafts).first(end - known);
    prompt_length = prompt_end - first;
  }

  std::size_t size() const { return tokens.size() + drafts.size(); }

  std::span<const std::int32_t> tokens;
  std::span<const std::int32_t> drafts;
  std::int64_t prompt_length = 0;
};

std::span<const TokenBias> bias_of(const Step::Entry& entry, std::int64_t row) {
  return entry.sequence->sampling.bias_after(entry.length_at(row));
}

/// A list's length is part of a plan's key, so lists come in few lengths.
std::int64_t padded_length(std::size_t length) {
  return static_cast<std::int64_t>(std::bit_ceil(std::max<std::size_t>(length, 256)));
}

}  // namespace

SamplingNeeds SamplingNeeds::of(const Step& step) {
  SamplingNeeds needs;
  for (const Step::Entry& entry : step.entries) {
    if (entry.rows > 0) {
      const Sampling& sampling = entry.sequence->sampling;
      needs.draws = needs.draws || sampling.temperature > 0 || sampling.logprobs;
      needs.penalizes = needs.penalizes || sampling.has_penalty() || !bias_of(entry, 0).empty();
      needs.masks = needs.masks || entry.sequence->matcher.has_value();
      needs.top = std::max(needs.top, sampling.top_logprobs);
    }
  }
  return needs;
}

/// Offsets in words.
struct Sampler::Layout {
  Layout(const Step& step, std::int64_t rows) {
    std::size_t tokens = 0;
    std::size_t entries = 0;
    for (const Step::Entry& entry : step.entries) {
      for (std::int64_t row = 0; row < entry.rows; ++row) {
        tokens += History(entry, row).size();
        entries += bias_of(entry, row).size();
      }
    }
    history_length = padded_length(tokens);
    bias_length = padded_length(entries);

    WordCursor cursor;
    for (std::int64_t* field : {&repetition, &presence, &frequency, &prompt_lengths, &latest}) {
      *field = cursor.take(rows);
    }
    history_starts = cursor.take(rows + 1);
    bias_starts = cursor.take(rows + 1);
    history = cursor.take(history_length);
    bias_tokens = cursor.take(bias_length);
    bias_values = cursor.take(bias_length);
    end = cursor.end();
  }

  std::int64_t history_length, bias_length;
  std::int64_t repetition, presence, frequency, prompt_lengths, latest;
  std::int64_t history_starts, bias_starts, history, bias_tokens, bias_values;
  std::int64_t end;
};

Sampler::Sampler(const Batch& batch, std::int64_t max_rows, Device device, bool batch_invariant)
    : batch_(batch),
      batch_invariant_(batch_invariant),
      top_logprobs_(max_rows * kMaxTopLogprobs),
      top_(2 * top_logprobs_, device) {}

void Sampler::choose(const Tensor& logits, const BatchShape& shape, bool draws,
                     Stream& stream) const {
  choose_and_list(logits, shape, 0, batch_.sample_options(shape, draws), stream);
}

void Sampler::choose_with_lists(const Tensor& logits, const Step& step, const BatchShape& shape,
                                const SamplingNeeds& needs, Stream& stream) {
  SampleOptions options = batch_.sample_options(shape, needs.draws);
  if (needs.penalizes) {
    const Layout at(step, shape.rows);
    if (at.end > lists_.size()) {
      // The stream keeps the old words for as long as the step before needs them.
      lists_ = StepWords(2 * at.end, stream.device());
    }
    write_lists(step, shape, at);
    add_penalties(lists_, at, shape, options, stream);
  }
  choose_and_list(needs.masks ? masks_.apply(logits, step, shape.turn, stream) : logits, shape,
                  needs.top, std::move(options), stream);
}

void Sampler::rehearse_lists(const Tensor& logits, Stream& stream) const {
  const BatchShape shape{.rows = logits.size(0)};
  const Layout at({}, shape.rows);
  const StepWords lists(at.end, stream.device());
  SampleOptions options = batch_.sample_options(shape, true);
  add_penalties(lists, at, shape, options, stream);
  Masks::rehearse(logits, stream);
  choose_and_list(logits, shape, 1, std::move(options), stream);
}

void Sampler::write_lists(const Step& step, const BatchShape& shape, const Layout& at) const {
  const StepWords::Image image = lists_.image(shape.turn);
  std::int64_t row = 0;
  std::int64_t tokens = 0;
  std::int64_t entries = 0;
  // The row's last token goes in as output, which it is not if it ends the prompt.
  const auto start_row = [&](const Sampling& sampling, bool has_output) {
    image.set(at.history_starts + row, tokens);
    image.set(at.bias_starts + row, entries);
    image.set_real(at.repetition + row, sampling.repetition_penalty);
    image.set_real(at.presence + row, has_output ? sampling.presence_penalty : 0);
    image.set_real(at.frequency + row, has_output ? sampling.frequency_penalty : 0);
  };
  for (const Step::Entry& entry : step.entries) {
    const Sequence& sequence = *entry.sequence;
    for (std::int64_t own_row = 0; own_row < entry.rows; ++own_row, ++row) {
      start_row(sequence.sampling, entry.length_at(own_row) > sequence.prompt_length);
      const History history(entry, own_row);
      image.set(at.prompt_lengths + row, history.prompt_length);
      std::ranges::copy(history.drafts,
                        std::ranges::copy(history.tokens, image.at(at.history + tokens)).out);
      tokens += std::ssize(history);
      for (const TokenBias& bias : bias_of(entry, own_row)) {
        image.set(at.bias_tokens + entries, bias.token);
        image.set_real(at.bias_values + entries, bias.value);
        ++entries;
      }
    }
  }
  for (; row < shape.rows; ++row) {
    start_row(Sampling(), false);
  }
  image.set(at.history_starts + row, tokens);
  image.set(at.bias_starts + row, entries);
}

void Sampler::add_penalties(const StepWords& lists, const Layout& at, const BatchShape& shape,
                            SampleOptions& options, Stream& stream) const {
  const std::int64_t rows = shape.rows;
  lists.send(shape.turn, 0, at.end, stream);
  options.latest = lists.view(at.latest, rows);
  gather(batch_.ids(), batch_.row_tokens(shape), stream, {.out = options.latest.expand_dims(1)});
  options.history = lists.view(at.history, at.history_length);
  options.history_starts = lists.view(at.history_starts, rows + 1);
  options.prompt_lengths = lists.view(at.prompt_lengths, rows);
  options.repetition_penalty = lists.view(at.repetition, rows, DType::f32);
  options.presence_penalty = lists.view(at.presence, rows, DType::f32);
  options.frequency_penalty = lists.view(at.frequency, rows, DType::f32);
  options.bias_tokens = lists.view(at.bias_tokens, at.bias_length);
  options.bias_values = lists.view(at.bias_values, at.bias_length, DType::f32);
  options.bias_starts = lists.view(at.bias_starts, rows + 1);
}

void Sampler::choose_and_list(const Tensor& logits, const BatchShape& shape, std::int64_t top,
                              SampleOptions options, Stream& stream) const {
  const std::int64_t listed = shape.rows * top;
  if (top > 0) {
    options.top_tokens = top_.view(0, listed).reshape({shape.rows, top});
    options.top_logprobs = top_.view(top_logprobs_, listed, DType::f32).reshape({shape.rows, top});
  }
  options.batch_invariant = batch_invariant_;
  sample(logits, stream, options);
  batch_.fetch(shape, stream);
  if (top > 0) {
    top_.fetch(shape.turn, 0, top_logprobs_ + listed, stream);
  }
}

std::vector<TokenLogprob> Sampler::likeliest(int turn, const SamplingNeeds& needs, std::int64_t row,
                                             std::int64_t count) const {
  std::vector<TokenLogprob> list;
  list.reserve(count);
  for (std::int64_t place = row * needs.top; std::ssize(list) < count; ++place) {
    const StepWords::Image image = top_.image(turn);
    list.push_back({*image.at(place), image.real(top_logprobs_ + place)});
  }
  return list;
}

}  // namespace treadle::engine
