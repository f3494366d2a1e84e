#include "engine/generation/batch.h"

#include <algorithm>
#include <cstring>

namespace treadle::engine {

/// Offsets in words. The page table is last, so that a step copies only the rows that it has.
struct Batch::Layout {
  Layout(std::int64_t max_rows, std::int64_t tokens, std::int64_t sequences) {
    WordCursor cursor;
    chosen = cursor.take(max_rows);
    logprobs = cursor.take(max_rows);
    inputs = cursor.end();
    // `sequences` bounds the rows too.
    seeds = cursor.take(2 * sequences);
    for (std::int64_t* field : {&temperature, &top_k, &top_p, &min_p, &steps, &row_tokens}) {
      *field = cursor.take(sequences);
    }
    for (std::int64_t* field :
         {&known_ids, &sources, &positions, &long_positions, &slots, &window_slots}) {
      *field = cursor.take(tokens);
    }
    q_starts = cursor.take(sequences + 1);
    kv_lens = cursor.take(sequences);
    state_slots = cursor.take(sequences);
    page_table = cursor.end();
  }

  std::int64_t chosen, logprobs;
  std::int64_t inputs;
  std::int64_t seeds, temperature, top_k, top_p, min_p, steps, row_tokens;
  /// A token's source is the word that holds its id: one of `known_ids`, or of `chosen`.
  std::int64_t known_ids, sources, positions, long_positions, slots, window_slots;
  std::int64_t q_starts, kv_lens, state_slots, page_table;
};

Batch::Batch(const Cache& cache, const SchedulerLimits& limits, std::int64_t max_context,
             Stream& stream)
    : cache_(cache),
      max_rows_(limits.max_rows),
      max_tokens_(limits.max_step_tokens),
      table_width_(ceil_div(max_context, cache.page_size())),
      table_stride_(cache.has_window() ? 2 * table_width_ : table_width_),
      words_(layout_of({}).page_table + limits.max_rows * table_stride_, stream.device()),
      ids_(Tensor::empty({limits.max_step_tokens, 1}, DType::i32, stream.device())) {
  fill(words_.view(0, words_.size()), 0, stream);
}

Batch::Layout Batch::layout_of(const BatchShape& shape) const {
  return shape.decodes ? Layout(max_rows_, shape.rows, shape.rows)
                       : Layout(max_rows_, max_tokens_, max_rows_);
}

void Batch::write(const Step& step, const BatchShape& shape) const {
  const Layout at = layout_of(shape);
  const StepWords::Image image = words_.image(shape.turn);

  std::int64_t token = 0;
  std::int64_t index = 0;
  image.set(at.q_starts, 0);
  for (const Step::Entry& entry : step.entries) {
    const Sequence& sequence = *entry.sequence;
    for (std::int64_t position = entry.start; position < entry.end(); ++position, ++token) {
      if (entry.source_row < 0) {
        image.set(at.known_ids + token, sequence.token_at(position));
        image.set(at.sources + token, at.known_ids + token);
      } else {
        image.set(at.sources + token, at.chosen + entry.source_row);
      }
      image.set(at.positions + token, sequence.is_long ? 0 : position);
      image.set(at.long_positions + token, sequence.is_long ? position : 0);
      image.set(at.slots + token, cache_.slot(sequence.cache.pages, position));
      if (cache_.has_window()) {
        image.set(at.window_slots + token, cache_.slot(sequence.cache.window.pages, position));
      }
    }
    for (std::int64_t row = 0; row < entry.rows; ++row) {
      image.set(at.row_tokens + entry.first_row + row, token - entry.rows + row);
    }
    const bool splits = shape.decodes && shape.span == 1;
    for (std::int64_t later = splits ? entry.count - 1 : 0; later >= 0; --later, ++index) {
      image.set(at.q_starts + index + 1, token - later);
      image.set(at.kv_lens + index, entry.end() - later);
      image.set(at.state_slots + index, sequence.cache.state.slot);
      const std::int64_t pages = ceil_div(entry.end() - later, cache_.page_size());
      std::int32_t* const row = image.at(at.page_table + index * table_stride_);
      std::copy_n(sequence.cache.pages.begin(), pages, row);
      if (cache_.has_window()) {
        std::copy_n(sequence.cache.window.pages.begin(), pages, row + table_width_);
      }
    }
  }

  // Padding: empty sequences, tokens that are stored nowhere, and rows of zeros.
  for (; index < shape.sequences; ++index) {
    image.set(at.q_starts + index + 1, step.tokens);
    image.set(at.kv_lens + index, 0);
    image.set(at.state_slots + index, -1);
  }
  for (; token < shape.tokens; ++token) {
    image.set(at.sources + token, -1);
    image.set(at.positions + token, 0);
    image.set(at.long_positions + token, 0);
    image.set(at.slots + token, -1);
    image.set(at.window_slots + token, -1);
  }
  for (std::int64_t row = step.rows; row < shape.rows; ++row) {
    image.set(at.row_tokens + row, -1);
  }
}

void Batch::write_draws(const Step& step, const BatchShape& shape) const {
  const Layout at = layout_of(shape);
  const StepWords::Image image = words_.image(shape.turn);
  const auto write_row = [&](std::int64_t row, const Sampling& sampling, std::int64_t draw) {
    std::memcpy(image.at(at.seeds + 2 * row), &sampling.seed, sizeof sampling.seed);
    image.set_real(at.temperature + row, sampling.temperature);
    image.set(at.top_k + row, sampling.top_k);
    image.set_real(at.top_p + row, sampling.top_p);
    image.set_real(at.min_p + row, sampling.min_p);
    image.set(at.steps + row, draw);
  };
  for (const Step::Entry& entry : step.entries) {
    const Sequence& sequence = *entry.sequence;
    for (std::int64_t row = 0; row < entry.rows; ++row) {
      write_row(entry.first_row + row, sequence.sampling,
                entry.length_at(row) - sequence.prompt_length);
    }
  }
  for (std::int64_t row = step.rows; row < shape.rows; ++row) {
    write_row(row, Sampling(), 0);
  }
}

void Batch::send(const BatchShape& shape, Stream& stream) const {
  const Layout at = layout_of(shape);
  words_.send(shape.turn, at.inputs, at.page_table + shape.sequences * table_stride_, stream);
}

BackboneInputs Batch::inputs(const BatchShape& shape, Stream& stream) const {
  const Layout at = layout_of(shape);
  const Tensor ids =
      gather(words_.view(0, words_.size()).expand_dims(1), words_.view(at.sources, shape.tokens),
             stream, {.out = ids_.slice(0, 0, shape.tokens)});
  const Tensor tables = words_.view(at.page_table, shape.sequences * table_stride_)
                            .reshape({shape.sequences, table_stride_});
  const Tensor starts = words_.view(at.q_starts, shape.sequences + 1);
  return {.ids = ids.squeeze(1),
          .positions = words_.view(at.positions, shape.tokens),
          .long_positions = words_.view(at.long_positions, shape.tokens),
          .starts = shape.decodes && shape.span == 1 ? Tensor() : starts,
          .cache = CacheInputs{.layers = cache_.layers(),
                               .whole = {words_.view(at.slots, shape.tokens),
                                         tables.slice(1, 0, table_width_)},
                               .sliding = {words_.view(at.window_slots, shape.tokens),
                                           tables.slice(1, table_width_, table_stride_)},
                               .kv_lens = words_.view(at.kv_lens, shape.sequences),
                               .state_slots = words_.view(at.state_slots, shape.sequences),
                               .starts = starts,
                               .shared_prefixes = shape.shares_prefixes},
          .max_length = shape.decodes ? shape.span : 0};
}

Tensor Batch::row_tokens(const BatchShape& shape) const {
  return words_.view(layout_of(shape).row_tokens, shape.rows);
}

SampleOptions Batch::sample_options(const BatchShape& shape, bool draws) const {
  const Layout at = layout_of(shape);
  const auto column = [&](std::int64_t offset, DType dtype) {
    return words_.view(offset, shape.rows, dtype);
  };
  if (!draws) {
    return {.out = column(at.chosen, DType::i32)};
  }
  return {.out = column(at.chosen, DType::i32),
          .logprobs = column(at.logprobs, DType::f32),
          .temperature = column(at.temperature, DType::f32),
          .top_k = column(at.top_k, DType::i32),
          .top_p = column(at.top_p, DType::f32),
          .min_p = column(at.min_p, DType::f32),
          .seeds = column(at.seeds, DType::i64),
          .steps = column(at.steps, DType::i32)};
}

void Batch::fetch(const BatchShape& shape, Stream& stream) const {
  words_.fetch(shape.turn, 0, layout_of(shape).inputs, stream);
}

TokenLogprob Batch::choice(int turn, std::int64_t row) const {
  const Layout at = layout_of({});
  const StepWords::Image image = words_.image(turn);
  return {*image.at(at.chosen + row), image.real(at.logprobs + row)};
}

}  // namespace treadle::engine
