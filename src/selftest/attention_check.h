// Runs one attention call of any form on random data, and checks it against the reference.
#pragma once

#include <limits>
#include <optional>

#include "selftest/array.h"

namespace treadle::selftest {

struct SequenceLengths {
  std::int64_t q = 0;
  std::int64_t kv = 0;
};
using Lengths = std::vector<SequenceLengths>;

struct AttentionProblem {
  /// `paged` has the same number of queries in each sequence, and `ragged` is paged with q_starts.
  enum class Form { dense, packed, paged, ragged, encoder };
  /// Each is planted in the last sequence, which must be the longest.
  enum class Fault {
    none,
    page_beyond_pool,
    page_negative,
    pool_beyond_list,
    length_beyond_table,
    length_negative,
    kv_beyond_bound,
    q_beyond_bound,
    kv_starts_backwards,
    kv_starts_beyond_tensor,
    q_starts_backwards,
    q_starts_beyond_tensor,
  };

  enum class Sharing { none, by_all, by_each };

  int value_width() const { return value_dim > 0 ? value_dim : head_dim; }

  Form form = Form::dense;
  DType dtype = DType::bf16;
  int heads = 4;
  int kv_heads = 2;
  int head_dim = 64;
  Lengths lengths;

  bool causal = false;
  Window window;
  float softcap = 0.0F;
  std::optional<float> scale;
  bool lse = true;
  bool give_bounds = true;
  std::optional<DType> mask;
  bool mask_for_each_sequence = false;
  bool mask_for_each_head = false;
  bool mask_for_each_query = true;
  /// Each sequence keeps one range of keys, as padding leaves it, and the first keeps none.
  bool mask_is_padding = false;
  /// What an additive mask hides a key with.
  float mask_hides_with = -std::numeric_limits<float>::infinity();
  Layout mask_layout;

  int value_dim = 0;  ///< 0 for head_dim.
  /// The values are a view of the keys.
  bool latent = false;
  std::optional<DType> pool_dtype;
  Sharing scales = Sharing::none;  ///< Among K/V heads.
  bool sinks = false;
  Sharing alibi = Sharing::none;  ///< Among sequences.
  std::optional<int> relative_radius;
  /// Both ends of each head's table, which serve for all farther keys.
  std::optional<float> farthest_bias;
  int tree_size = 0;
  bool tree_for_each_sequence = false;
  /// Most sequences begin with about so many of the pages of the one before.
  std::int64_t shared_pages = 0;

  Layout q_layout;  ///< Of out and lse too.
  Layout kv_layout;
  /// Packed rows, before and after the sequences, that belong to none.
  std::int64_t spare_tokens = 0;
  std::int64_t page_size = 16;
  int pools = 0;  ///< 0 for the shared pool.
  /// Pages that the window hides from every query are -1 in the table.
  bool drop_hidden_pages = false;

  double theta = 10000.0;
  double ntk_factor = 1.0;
  bool own_frequencies = false;
  std::optional<std::int64_t> rotary_dim;
  bool interleaved = false;

  float q_deviation = 1.0F;
  std::optional<float> constant_q_and_k;
  /// The keys and values of every second sequence are NaN, and its result is not checked.
  bool nan_neighbours = false;
  Fault fault = Fault::none;
  Call call = Call::planned;
  bool batch_invariant = false;
};

std::int64_t multiply_adds(const AttentionProblem& problem);

void check_attention(Context& context, const AttentionProblem& problem);

/// The name has the form, the group, the type and heads, and the last sequence's lengths. Paged
/// attention with q_starts is under paged/ragged.
void add_attention_case(Suite& suite, const std::string& group, AttentionProblem problem,
                        Lengths lengths, const std::string& force = {});

/// Sinks, biases, values of their own size, narrow pools, trees and shared prefixes.
void add_attention_variants(Suite& suite);

}  // namespace treadle::selftest
