// batch_invariant in attention.
#include <algorithm>

#include "core/integers.h"
#include "selftest/invariance.h"
#include "treadle/experimental.h"

namespace treadle::selftest::invariance {
namespace {

struct Problem {
  DType dtype = DType::bf16;
  std::optional<DType> pool{};
  std::int64_t heads = 8;
  std::int64_t kv_heads = 2;
  std::int64_t head_dim = 128;
  std::int64_t value_dim = 0;  ///< If not 0, values are the start of the keys.
  std::int64_t page_size = 16;
  Window window{};
  float softcap = 0;
  float query_deviation = 2;
  bool has_biases = false;
};

/// A call has `sequences` views of one sequence, each up to a random position.
struct Batch {
  std::int64_t sequences = 1;
  std::int64_t q_len = 1;
  /// Whether all sequences but the last decode, with up to three tokens.
  bool is_mixed = false;
  std::string force{};
};

/// One sequence in a pool, and any chunks of its queries.
class PagedSequence {
 public:
  PagedSequence(Context& context, const Problem& problem, bool batch_invariant)
      : context_(context),
        problem_(problem),
        batch_invariant_(batch_invariant),
        // CUDA folds 32 blocks of 64 keys at a time.
        length_(context.device.info().kind == DeviceKind::cpu ? 420 : 2300),
        pages_(context.random.permutation(ceil_div(length_, problem.page_size))),
        queries_(context.random.values(length_ * query_width(), problem.query_deviation)) {
    const Dims shape{std::ssize(pages_), problem.page_size, problem.kv_heads, problem.head_dim};
    const DType pool = problem.pool.value_or(problem.dtype);
    keys_ = Array::random(context, pool, shape).tensor();
    values_ = problem.value_dim > 0 ? keys_.slice(3, 0, problem.value_dim)
                                    : Array::random(context, pool, shape).tensor();
    if (problem.has_biases) {
      sinks_ = Array::random(context, DType::f32, {problem.heads}).tensor();
      slopes_ = Array::random(context, DType::f32, {problem.heads}, {}, 0.01F).tensor();
      relative_bias_ = Array::random(context, DType::f32, {problem.heads, 41}).tensor();
    }
  }

  void compare(std::span<const Batch> batches) {
    const Results whole = attend({{0, length_}});
    for (const Batch& batch : batches) {
      const experimental::ForceConfig forced(choices(context_, batch.force));
      for (const bool is_at_end : {true, false, false}) {
        const std::vector<Piece> chunks = draw(batch, is_at_end);
        const Results found = attend(chunks);
        const std::string what =
            fmt::format("{} sequences, the last with {} queries from {} {}", batch.sequences,
                        batch.q_len, chunks.back().first, batch.force);
        expect_same_bits("lse of " + what, found.lse, rows_of(whole.lse, chunks));
        expect_same_bits("out of " + what, found.out, rows_of(whole.out, chunks));
      }
    }
  }

 private:
  struct Results {
    std::vector<float> out;
    std::vector<float> lse;
  };

  std::int64_t query_width() const { return problem_.heads * problem_.head_dim; }

  std::vector<Piece> draw(const Batch& batch, bool is_at_end) {
    std::vector<Piece> chunks;
    for (std::int64_t left = batch.sequences - 1; left >= 0; --left) {
      const std::int64_t count = batch.is_mixed && left > 0 ? 1 + left % 3 : batch.q_len;
      const std::int64_t latest = left % 4 == 1 ? 100 : length_ - count;
      chunks.push_back(
          {left == 0 && is_at_end ? latest : context_.random.between(0, latest), count});
    }
    return chunks;
  }

  std::vector<float> rows_of(std::span<const float> all, const std::vector<Piece>& chunks) const {
    std::vector<float> rows;
    for (const Piece& chunk : chunks) {
      std::ranges::copy(chunk.of(all, std::ssize(all) / length_), std::back_inserter(rows));
    }
    return rows;
  }

  Results attend(const std::vector<Piece>& chunks) const {
    std::vector<std::int64_t> starts{0};
    std::vector<std::int64_t> lengths;
    std::vector<std::int64_t> table;
    std::int64_t longest = 0;
    for (const Piece& chunk : chunks) {
      starts.push_back(starts.back() + chunk.count);
      lengths.push_back(chunk.first + chunk.count);
      table.insert(table.end(), pages_.begin(), pages_.end());
      longest = std::max(longest, chunk.count);
    }
    const std::int64_t tokens = starts.back();
    const Array q =
        Array::input(context_, problem_.dtype, {tokens, problem_.heads, problem_.head_dim},
                     rows_of(queries_, chunks));
    const Array out =
        Array::output(context_, problem_.dtype, {tokens, problem_.heads, values_.size(3)});
    const Array lse = Array::output(context_, DType::f32, {tokens, problem_.heads});
    const float pool_scale = keys_.dtype() == DType::e4m3 ? 0.7F : 1.0F;
    paged_attention(
        q.tensor(),
        {keys_, values_, Array::indices(context_, table).tensor().reshape({std::ssize(chunks), -1}),
         Array::indices(context_, lengths).tensor()},
        context_.stream,
        {.out = out.tensor(),
         .lse = lse.tensor(),
         .window = problem_.window,
         .softcap = problem_.softcap,
         .q_starts = Array::indices(context_, starts).tensor(),
         .max_q_len = longest,
         .sinks = sinks_,
         .alibi_slopes = slopes_,
         .relative_bias = relative_bias_,
         .k_scale = pool_scale,
         .v_scale = pool_scale,
         .shared_prefixes = true,
         .batch_invariant = batch_invariant_});
    return {out.fetch(), lse.fetch()};
  }

  Context& context_;
  Problem problem_;
  bool batch_invariant_;
  std::int64_t length_;
  std::vector<std::int64_t> pages_;
  std::vector<float> queries_;
  Tensor keys_;
  Tensor values_;
  Tensor sinks_;
  Tensor slopes_;
  Tensor relative_bias_;
};

Body paged_case(const Problem& problem, const std::vector<Batch>& batches) {
  return [=](Context& context, bool batch_invariant) {
    PagedSequence(context, problem, batch_invariant).compare(batches);
  };
}

/// Whole sequences, alone and together.
Body packed_case(bool rotates) {
  return [=](Context& context, bool batch_invariant) {
    constexpr std::int64_t kHeads = 4;
    constexpr std::int64_t kDim = 64;
    const std::vector<std::int64_t> starts{0, 3, 60, 61, 700, 830, 1100};
    const Array qkv =
        Array::random(context, DType::f16, {starts.back(), 3, kHeads, kDim}, {}, 1.5F);
    const auto attend = [&](std::int64_t first, std::int64_t count) {
      const Piece tokens{starts[first], starts[first + count] - starts[first]};
      std::vector<std::int64_t> own;
      for (std::int64_t index = first; index <= first + count; ++index) {
        own.push_back(starts[index] - tokens.first);
      }
      const Tensor bounds = Array::indices(context, own).tensor();
      const Tensor x = tokens.of(qkv);
      const Array out = Array::output(context, DType::f16, {tokens.count, kHeads, kDim});
      if (rotates) {
        encoder_attention(
            x, context.stream,
            {.out = out.tensor(), .starts = bounds, .batch_invariant = batch_invariant});
      } else {
        attention(x.select(1, 0), x.select(1, 1), x.select(1, 2), context.stream,
                  {.out = out.tensor(),
                   .window = {100, 100},
                   .q_starts = bounds,
                   .kv_starts = bounds,
                   .batch_invariant = batch_invariant});
      }
      return std::pair(tokens, out.fetch());
    };
    const std::vector<float> whole = attend(0, std::ssize(starts) - 1).second;
    for (const auto& [first, count] : {std::pair(0, 1), {1, 2}, {3, 1}, {4, 1}, {4, 2}}) {
      const auto [tokens, found] = attend(first, count);
      expect_same_bits(fmt::format("{} sequences from {}", count, first), found,
                       tokens.of(whole, kHeads * kDim));
    }
  };
}

/// A piece is some of the queries, with their rows of the mask.
Body masked_case(DType mask_type) {
  return [=](Context& context, bool batch_invariant) {
    constexpr std::int64_t kQueries = 150;
    constexpr std::int64_t kKeys = 400;
    const Array q = Array::random(context, DType::bf16, {kQueries, 4, 64});
    const Array k = Array::random(context, DType::bf16, {1, kKeys, 2, 64});
    const Array v = Array::random(context, DType::bf16, {1, kKeys, 2, 64});
    std::vector<float> entries = context.random.values(kQueries * kKeys);
    for (float& entry : entries) {
      entry = mask_type == DType::boolean ? static_cast<float>(entry > 0) : entry;
    }
    const Array mask = Array::input(context, mask_type, {kQueries, kKeys}, entries);
    const Piece pieces[] = {{0, 1}, {140, 5}, {30, 70}};
    compare_pieces(context, kQueries, pieces, [&](const Piece& piece) {
      const Array out = Array::output(context, DType::bf16, {1, piece.count, 4, 64});
      attention(piece.of(q).expand_dims(0), k.tensor(), v.tensor(), context.stream,
                {.out = out.tensor(), .mask = piece.of(mask), .batch_invariant = batch_invariant});
      return out.fetch();
    });
  };
}

}  // namespace

void add_attention_cases(Suite& suite) {
  using enum DType;
  const std::vector<Batch> batches{{1, 1}, {70, 1}, {2, 5}, {1, 90}, {9, 130, true}};
  add_with_control(suite, "paged_attention/bf16", paged_case({}, batches));
  const std::pair<const char*, Problem> problems[] = {
      {"f16", {.dtype = f16, .heads = 9, .kv_heads = 3, .head_dim = 64, .query_deviation = 8}},
      {"f32", {.dtype = f32, .pool = f16, .head_dim = 64}},
      {"fp8", {.pool = e4m3, .page_size = 64}},
      {"window", {.head_dim = 256, .window = {200, 0}, .softcap = 30}},
      {"biases", {.head_dim = 80, .page_size = 5, .window = {333, 0}, .has_biases = true}},
      {"huge_scores", {.head_dim = 64, .query_deviation = 1200}},
      {"latent", {.heads = 4, .kv_heads = 1, .head_dim = 576, .value_dim = 512}}};
  for (const auto& [name, problem] : problems) {
    add(suite, fmt::format("paged_attention/{}", name), paged_case(problem, batches));
  }
  const std::vector<Batch> on_cuda{{2, 300, false, "family=portable,row_tiles=2"},
                                   {2, 300, false, "math_warpgroups=2,gather=1"},
                                   {3, 1, false, "route=prefill"},
                                   {1, 40, false, "route=decode"},
                                   {3, 1, false, "slots=0"},
                                   {3, 1, false, "partitions=1,warps=3"}};
  const std::vector<Batch> on_cpu{{2, 300, false, "tile_rows=16"},
                                  {2, 300, false, "tile_rows=512"}};
  add(suite, "paged_attention/routes",
      paged_case({}, suite.device_kind == DeviceKind::cuda ? on_cuda : on_cpu));
  add(suite, "attention/packed", packed_case(false));
  add(suite, "attention/boolean_mask", masked_case(boolean));
  add(suite, "attention/additive_mask", masked_case(bf16));
  add(suite, "encoder_attention", packed_case(true));
}

}  // namespace treadle::selftest::invariance
