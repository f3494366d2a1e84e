#include "selftest/attention_data.h"

#include <algorithm>

#include "core/integers.h"

namespace treadle::selftest {
namespace {

using Form = AttentionProblem::Form;
using Fault = AttentionProblem::Fault;

bool is_paged(const AttentionProblem& problem) {
  return problem.form == Form::paged || problem.form == Form::ragged;
}

bool has_q_starts(const AttentionProblem& problem) {
  if (problem.form == Form::encoder) {
    return problem.lengths.size() != 1 || problem.spare_tokens > 0;
  }
  return problem.form == Form::packed || problem.form == Form::ragged;
}

/// Pools of a list differ in capacity, and the sequences take them in turn, backwards.
int pool_of(const AttentionProblem& problem, std::int64_t sequence) {
  return problem.pools == 0 ? 0 : problem.pools - 1 - static_cast<int>(sequence % problem.pools);
}

void change(Array& array, std::int64_t index, std::int64_t value) {
  std::vector<float> values = array.values();
  values[index] = static_cast<float>(value);
  array.assign(values);
}

}  // namespace

AttentionData::AttentionData(Context& context, const AttentionProblem& problem)
    : context(context), problem(problem), q_tokens(2 * problem.spare_tokens) {
  for (const SequenceLengths& length : problem.lengths) {
    longest = {std::max(longest.q, length.q), std::max(longest.kv, length.kv)};
    q_tokens += length.q;
  }
  allocate_queries();
  if (is_paged(problem)) {
    allocate_pages();
  } else if (problem.form != Form::encoder) {
    allocate_keys();
  }
  if (problem.mask) {
    make_mask();
  }
  if (problem.latent) {
    v.clear();
  }
  make_modifiers();
  if (problem.tree_size > 0) {
    make_trees();
  }
}

void AttentionData::allocate_queries() {
  const std::int64_t batch = std::ssize(problem.lengths);
  const bool has_token_axis =
      problem.form == Form::dense || (problem.form == Form::paged && longest.q != 1);
  Dims shape = has_token_axis ? Dims{batch, longest.q} : Dims{q_tokens};
  shape.push_back(problem.heads);
  if (problem.lse) {
    lse = Array::output(context, DType::f32, shape,
                        problem.q_layout.swap_first == 0 ? Layout{} : kTransposed);
  }
  shape.push_back(problem.value_width());
  out = Array::output(context, problem.dtype, shape, problem.q_layout);
  shape[shape.size() - 1] = problem.head_dim;
  if (problem.form == Form::encoder) {
    shape = {q_tokens, 3, problem.heads, problem.head_dim};
  }
  q = Array::input(context, problem.dtype, shape, {}, problem.q_layout);
  if (has_q_starts(problem)) {
    q_starts = Array::input(context, DType::i32, {batch + 1}, {});
  }
}

void AttentionData::allocate_keys() {
  const std::int64_t batch = std::ssize(problem.lengths);
  Dims shape = {batch, longest.kv, problem.kv_heads, problem.head_dim};
  if (problem.form == Form::packed) {
    shape = {2 * problem.spare_tokens, problem.kv_heads, problem.head_dim};
    for (const SequenceLengths& length : problem.lengths) {
      shape[0] += length.kv;
    }
    kv_starts = Array::input(context, DType::i32, {batch + 1}, {});
  }
  k.push_back(Array::input(context, problem.dtype, shape, {}, problem.kv_layout));
  shape[shape.size() - 1] = problem.value_width();
  v.push_back(Array::input(context, problem.dtype, shape, {}, problem.kv_layout));
}

void AttentionData::allocate_pages() {
  const std::int64_t batch = std::ssize(problem.lengths);
  const auto allocate_pool = [&](int pool, int width) {
    std::int64_t pages = problem.kv_layout.leading > 0 ? 0 : 1 + pool % 4;
    for (std::int64_t sequence = 0; sequence < batch; ++sequence) {
      if (pool_of(problem, sequence) == pool) {
        pages += ceil_div(problem.lengths[sequence].kv, problem.page_size);
      }
    }
    const Dims shape = {pages, problem.page_size, problem.kv_heads, width};
    Layout layout = problem.kv_layout;
    layout.padding += pool % 3 == 2 ? 8 : 0;
    return Array::input(context, problem.pool_dtype.value_or(problem.dtype), shape, {}, layout);
  };
  // In opposite orders, so that addresses rise along one list and fall along the other.
  const int pools = std::max(problem.pools, 1);
  for (int pool = 0; pool < pools; ++pool) {
    k.push_back(allocate_pool(pool, problem.head_dim));
    v.insert(v.begin(), allocate_pool(pools - 1 - pool, problem.value_width()));
  }
  const std::int64_t columns = ceil_div(longest.kv, problem.page_size) + 2;
  page_table = Array::input(context, DType::i32, {batch, columns}, {}, {.padding = 1});
  kv_lens = Array::input(context, DType::i32, {batch}, {});
  if (problem.pools > 0) {
    pool_index = Array::input(context, DType::i32, {batch}, {});
  }
}

/// Unless it is padding, row 1 is hidden altogether, and row 2 but for its last key.
void AttentionData::make_mask() {
  const Dims shape = {problem.mask_for_each_sequence ? std::ssize(problem.lengths) : 1,
                      problem.mask_for_each_head ? problem.heads : 1,
                      problem.mask_for_each_query ? longest.q : 1, longest.kv};
  std::vector<float> values = context.random.values(count_of(shape));
  std::int64_t begin = 0;
  std::int64_t end = 0;
  for (std::int64_t index = 0; index < std::ssize(values); ++index) {
    const std::int64_t key = index % longest.kv;
    const std::int64_t row = index / longest.kv % shape[2];
    if (problem.mask_is_padding && index > 0 && row == 0 && key == 0) {
      begin = context.random.between(0, longest.kv / 2);
      end = context.random.between(begin, longest.kv);
    }
    const bool hidden =
        problem.mask_is_padding
            ? key < begin || key >= end
            : row == 1 || (row == 2 ? key != longest.kv - 1 : context.random.chance(0.3));
    if (problem.mask == DType::boolean) {
      values[index] = hidden ? 0.0F : 1.0F;
    } else if (hidden) {
      values[index] = problem.mask_hides_with;
    }
  }
  mask = Array::input(context, *problem.mask, shape, values, problem.mask_layout);
}

void AttentionData::make_modifiers() {
  using Sharing = AttentionProblem::Sharing;
  const auto positive = [&](const Dims& shape, float largest, bool are_equal = false) {
    std::vector<float> values(count_of(shape));
    for (float& value : values) {
      value = are_equal && values[0] > 0
                  ? values[0]
                  : largest * static_cast<float>(context.random.between(100, 1000)) / 1000;
    }
    return Array::input(context, DType::f32, shape, values);
  };
  if (problem.sinks) {
    // Besides sinks that compete with the keys, one takes all the weight and one takes none.
    std::vector<float> values = context.random.values(problem.heads, 3.0F);
    if (problem.heads > 3) {
      values[1] = 200.0F;
      values[2] = -kInfinity;
    }
    sinks = Array::input(context, DType::f32, {problem.heads}, values);
  }
  if (problem.alibi != Sharing::none) {
    const Dims each{std::ssize(problem.lengths), problem.heads};
    alibi_slopes = positive(problem.alibi == Sharing::by_each ? each : Dims{problem.heads}, 0.125F);
  }
  if (problem.relative_radius) {
    relative_bias =
        Array::random(context, *problem.relative_radius % 2 == 0 ? problem.dtype : DType::f32,
                      {problem.heads, 2 * *problem.relative_radius + 1}, {.padding = 1});
  }
  if (problem.farthest_bias) {
    std::vector<float> table = relative_bias.values();
    const std::size_t entries = relative_bias.shape()[1];
    for (std::size_t first = 0; first < table.size(); first += entries) {
      table[first] = table[first + entries - 1] = *problem.farthest_bias;
    }
    relative_bias.assign(table);
  }
  if (problem.scales != Sharing::none) {
    k_scales = positive({problem.kv_heads}, 2.0F, problem.scales == Sharing::by_all);
    v_scales = positive({problem.kv_heads}, 3.0F, problem.scales == Sharing::by_all);
  }
}

/// Each token follows one of the few before it, or none. What lies above the diagonal is noise.
void AttentionData::make_trees() {
  const std::int64_t size = problem.tree_size;
  const Dims shape = problem.tree_for_each_sequence ? Dims{std::ssize(problem.lengths), size, size}
                                                    : Dims{size, size};
  std::vector<float> values(count_of(shape));
  for (std::int64_t first = 0; first < std::ssize(values); first += size) {
    const std::int64_t row = first / size % size;
    const std::int64_t parent = row - context.random.between(1, 4);
    for (std::int64_t column = 0; column < size; ++column) {
      const bool is_kept = column <= parent
                               ? values[first + (parent - row) * size + column] != 0
                               : column == row || (column > row && context.random.chance(0.5));
      values[first + column] = is_kept ? 1.0F : 0.0F;
    }
  }
  tree_mask = Array::input(context, DType::boolean, shape, values, {.padding = 3});
}

void AttentionData::load(const Lengths& lengths) {
  sequences.clear();
  std::vector<float> starts = {static_cast<float>(problem.spare_tokens)};
  for (const SequenceLengths& length : lengths) {
    sequences.push_back({length, static_cast<std::int64_t>(starts.back())});
    starts.push_back(starts.back() + static_cast<float>(length.q));
  }
  if (q_starts) {
    q_starts.assign(starts);
  }
  if (is_paged(problem)) {
    place_in_pages();
  } else {
    place_in_rows();
  }
  load_queries();
  load_keys(k, problem.constant_q_and_k);
  load_keys(v, std::nullopt);
  out.clear();
  if (lse) {
    lse.clear();
  }
}

void AttentionData::place_in_rows() {
  std::int64_t row = problem.spare_tokens;
  std::vector<float> starts = {static_cast<float>(row)};
  for (Sequence& sequence : sequences) {
    for (std::int64_t key = 0; key < sequence.length.kv; ++key) {
      sequence.slots.push_back(row++);
    }
    starts.push_back(static_cast<float>(row));
  }
  if (kv_starts) {
    kv_starts.assign(starts);
  }
}

void AttentionData::place_in_pages() {
  std::vector<std::vector<std::int64_t>> free_pages;
  free_pages.reserve(k.size());
  for (const Array& pool : k) {
    free_pages.push_back(context.random.permutation(pool.shape()[0]));
  }
  const std::int64_t columns = page_table.shape()[1];
  std::vector<float> table;
  std::vector<float> lengths;
  std::vector<float> pools;
  for (Sequence& sequence : sequences) {
    const std::int64_t number = std::ssize(lengths);
    sequence.pool = pool_of(problem, number);
    lengths.push_back(static_cast<float>(sequence.length.kv));
    pools.push_back(static_cast<float>(sequence.pool));
    // Entries beyond the length are out of range in one way or the other.
    table.resize(table.size() + columns, number % 2 == 0 ? -1.0F : 0x1p30F);
    const std::int64_t first_seen = sequence.length.kv - problem.window.left -
                                    std::max<std::int64_t>(sequence.length.q, problem.tree_size);
    const std::int64_t shared_keys =
        number % 7 == 0 || problem.shared_pages == 0
            ? 0
            : std::min({(problem.shared_pages - number % 3 / 2) * problem.page_size,
                        sequence.length.kv, sequences[number - 1].length.kv});
    for (std::int64_t first = 0; first < sequence.length.kv; first += problem.page_size) {
      const std::int64_t page = first + problem.page_size <= shared_keys
                                    ? sequences[number - 1].slots[first] / problem.page_size
                                    : free_pages[sequence.pool].back();
      free_pages[sequence.pool].pop_back();
      const bool dropped = problem.drop_hidden_pages && first + problem.page_size <= first_seen;
      table[number * columns + first / problem.page_size] =
          dropped ? -1.0F : static_cast<float>(problem.kv_layout.leading + page);
      for (std::int64_t key = first; key < std::min(first + problem.page_size, sequence.length.kv);
           ++key) {
        sequence.slots.push_back(page * problem.page_size + key - first);
      }
    }
  }
  page_table.assign(table);
  kv_lens.assign(lengths);
  if (pool_index) {
    pool_index.assign(pools);
  }
}

void AttentionData::load_queries() {
  const bool is_encoder = problem.form == Form::encoder;
  const std::int64_t width = std::int64_t{problem.heads} * problem.head_dim * (is_encoder ? 3 : 1);
  std::vector<float> values(count_of(q.shape()), kNan);
  for (std::size_t number = 0; number < sequences.size(); ++number) {
    const Sequence& sequence = sequences[number];
    if (is_encoder && problem.nan_neighbours && number % 2 == 1) {
      continue;
    }
    const std::int64_t count = sequence.length.q * width;
    std::ranges::copy(problem.constant_q_and_k ? std::vector(count, *problem.constant_q_and_k)
                                               : context.random.values(count, problem.q_deviation),
                      values.begin() + sequence.first_token * width);
  }
  q.assign(values);
}

void AttentionData::load_keys(std::vector<Array>& arrays, std::optional<float> constant) {
  for (int pool = 0; pool < std::ssize(arrays); ++pool) {
    const std::int64_t width = problem.kv_heads * arrays[pool].tensor().size(-1);
    std::vector<float> values(count_of(arrays[pool].shape()), kNan);
    for (std::size_t number = 0; number < sequences.size(); ++number) {
      if (sequences[number].pool != pool || (problem.nan_neighbours && number % 2 == 1)) {
        continue;
      }
      for (const std::int64_t slot : sequences[number].slots) {
        std::ranges::copy(constant ? std::vector(width, *constant) : context.random.values(width),
                          values.begin() + slot * width);
      }
    }
    arrays[pool].assign(values);
  }
}

void AttentionData::plant_fault() {
  const std::int64_t last = std::ssize(sequences) - 1;
  const Sequence& victim = sequences.back();
  switch (problem.fault) {
    case Fault::page_beyond_pool:
      return change(page_table, last * page_table.shape()[1], k[victim.pool].shape()[0]);
    case Fault::page_negative:
      return change(page_table, last * page_table.shape()[1] + 1, -1);
    case Fault::pool_beyond_list:
      return change(pool_index, last, problem.pools);
    case Fault::length_beyond_table:
      return change(kv_lens, last, std::int64_t{1} << 30);
    case Fault::length_negative:
      return change(kv_lens, last, -1);
    case Fault::kv_starts_backwards:
      return change(kv_starts, last + 1, victim.slots.front() - 1);
    case Fault::kv_starts_beyond_tensor:
      return change(kv_starts, last + 1, k[0].shape()[0] + 1);
    case Fault::q_starts_backwards:
      return change(q_starts, last + 1, victim.first_token - 1);
    case Fault::q_starts_beyond_tensor:
      return change(q_starts, last + 1, q_tokens + 1);
    default:  // The call gives a bound that is too small.
      return;
  }
}

}  // namespace treadle::selftest
