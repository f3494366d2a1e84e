#include "selftest/attention_check.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "selftest/attention_data.h"
#include "selftest/attention_reference.h"
#include "selftest/comparison.h"

namespace treadle::selftest {
namespace {

using Form = AttentionProblem::Form;
using Fault = AttentionProblem::Fault;
using Sequence = AttentionData::Sequence;

/// The reference computes every row, or about as many as these allow, whichever is more.
constexpr double kReferenceMultiplyAdds = 3e6;
constexpr double kReferenceRows = 96;
/// With fewer elements, a plain implementation's largest error is a matter of luck.
constexpr std::int64_t kElementsForPlainError = 2048;

std::vector<float> frequencies_of(const AttentionProblem& problem) {
  std::vector<float> frequencies;
  const auto width = static_cast<double>(problem.rotary_dim.value_or(problem.head_dim));
  for (int index = 0; 2 * index < width; ++index) {
    const double formula = std::pow(problem.theta * problem.ntk_factor, -2 * index / width) *
                           std::pow(problem.ntk_factor, -2 / width);
    frequencies.push_back(
        static_cast<float>(problem.own_frequencies ? 1.0 / (1 + index) : formula));
  }
  return frequencies;
}

/// Lengths within those of the problem, as far as its form lets them change.
Lengths shortened(const AttentionProblem& problem, std::int64_t divisor) {
  Lengths lengths = problem.lengths;
  if (problem.form == Form::dense || (problem.form == Form::encoder && lengths.size() == 1)) {
    return lengths;
  }
  for (SequenceLengths& length : lengths) {
    length = {problem.form == Form::paged ? length.q : length.q / divisor, length.kv / divisor};
  }
  return lengths;
}

/// What the stream's report must say.
std::string wording_of_fault(const AttentionProblem& problem) {
  std::string place = fmt::format(", at sequence {},", problem.lengths.size() - 1);
  switch (problem.fault) {
    case Fault::q_starts_backwards:
    case Fault::q_starts_beyond_tensor:
      return "starts";
    case Fault::page_beyond_pool:
    case Fault::page_negative:
      return "page_table" + place;
    case Fault::pool_beyond_list:
      return "pool_index" + place;
    default:
      return place;
  }
}

class AttentionFixture {
 public:
  AttentionFixture(Context& context, const AttentionProblem& problem)
      : context_(context), problem_(problem), data_(context, problem) {
    for (std::size_t pool = 0; pool < data_.k.size(); ++pool) {
      k_.push_back(data_.k[pool].tensor());
      v_.push_back(problem.latent ? k_.back().slice(-1, 0, problem.value_dim)
                                  : data_.v[pool].tensor());
    }
    if (problem.form == Form::encoder) {
      frequencies_ = frequencies_of(problem);
    }
  }

  void run() {
    if (problem_.call == Call::graph) {
      run_graph();
      return;
    }
    data_.load(problem_.lengths);
    if (problem_.fault != Fault::none) {
      data_.plant_fault();
      context_.trace([&] { call(context_.stream); });
      context_.expect_fault(wording_of_fault(problem_));
      check(problem_.fault);
      data_.load(shortened(problem_, 2));
      call(context_.stream);
    } else if (problem_.call == Call::direct) {
      context_.trace([&] { call(context_.stream); });
    } else {
      call_planned();
    }
    check(Fault::none);
  }

 private:
  void run_graph() {
    data_.load(shortened(problem_, 9));
    const Graph graph = Graph::record(context_.device, [&](Stream& stream) { call(stream); });
    for (const std::int64_t divisor : {9, 1, 2}) {
      data_.load(shortened(problem_, divisor));
      context_.trace([&] { graph.replay(context_.stream); });
      try {
        check(Fault::none);
      } catch (const Failure& failure) {
        throw Failure{fmt::format("replay at 1/{} of the lengths: {}", divisor, failure.message)};
      }
    }
  }

  std::optional<std::int64_t> bound(std::int64_t longest, Fault too_small) const {
    if (problem_.fault == too_small) {
      return longest - 1;
    }
    return problem_.give_bounds ? std::optional(longest) : std::nullopt;
  }

  template <typename Options>
  Options common_options() const {
    Options options;
    options.out = data_.out.tensor();
    options.lse = data_.lse.tensor();
    options.scale = problem_.scale;
    options.sinks = data_.sinks.tensor();
    options.alibi_slopes = data_.alibi_slopes.tensor();
    options.relative_bias = data_.relative_bias.tensor();
    options.batch_invariant = problem_.batch_invariant;
    return options;
  }

  template <typename Options>
  Options decoder_options() const {
    auto options = common_options<Options>();
    options.causal = problem_.causal;
    options.window = problem_.window;
    options.softcap = problem_.softcap;
    options.q_starts = data_.q_starts.tensor();
    if (data_.q_starts) {
      options.max_q_len = bound(data_.longest.q, Fault::q_beyond_bound);
    }
    if (problem_.form != Form::dense) {
      options.max_kv_len = bound(data_.longest.kv, Fault::kv_beyond_bound);
    }
    return options;
  }

  AttentionOptions unpaged_options() const {
    auto options = decoder_options<AttentionOptions>();
    options.mask = data_.mask.tensor();
    options.kv_starts = data_.kv_starts.tensor();
    return options;
  }

  PagedAttentionOptions paged_options() const {
    auto options = decoder_options<PagedAttentionOptions>();
    if (problem_.scales == AttentionProblem::Sharing::by_all) {
      options.k_scale = data_.k_scales.values()[0];
      options.v_scale = data_.v_scales.values()[0];
    } else if (problem_.scales == AttentionProblem::Sharing::by_each) {
      options.k_scale = data_.k_scales.tensor();
      options.v_scale = data_.v_scales.tensor();
    }
    options.tree_mask = data_.tree_mask.tensor();
    options.shared_prefixes = problem_.shared_pages > 0;
    return options;
  }

  EncoderAttentionOptions encoder_options() const {
    auto options = common_options<EncoderAttentionOptions>();
    options.theta = problem_.theta;
    options.ntk_factor = problem_.ntk_factor;
    if (problem_.own_frequencies) {
      options.frequencies = frequencies_;
    }
    options.starts = data_.q_starts.tensor();
    options.max_len = bound(data_.longest.q, Fault::q_beyond_bound);
    options.rotary_dim = problem_.rotary_dim;
    options.interleaved = problem_.interleaved;
    return options;
  }

  PagedKv paged_kv() const {
    if (problem_.pools == 0) {
      return {k_[0], v_[0], data_.page_table.tensor(), data_.kv_lens.tensor()};
    }
    return {.page_table = data_.page_table.tensor(),
            .kv_lens = data_.kv_lens.tensor(),
            .k_pools = k_,
            .v_pools = v_,
            .pool_index = data_.pool_index.tensor()};
  }

  void call(Stream& stream) const {
    const Tensor& q = data_.q.tensor();
    if (problem_.form == Form::encoder) {
      encoder_attention(q, stream, encoder_options());
    } else if (data_.page_table) {
      paged_attention(q, paged_kv(), stream, paged_options());
    } else {
      attention(q, k_[0], v_[0], stream, unpaged_options());
    }
  }

  void call_planned() {
    const Tensor& q = data_.q.tensor();
    Stream& stream = context_.stream;
    const auto run = [&](const Plan& plan, const std::function<void(const Buffer&)>& call) {
      run_planned(context_, problem_.call, plan.workspace_bytes(), call, {&data_.out, &data_.lse});
    };
    if (problem_.form == Form::encoder) {
      const EncoderAttentionOptions options = encoder_options();
      const EncoderAttentionPlan plan(q, options);
      run(plan, [&](const Buffer& workspace) { plan.run(q, stream, options, workspace); });
    } else if (data_.page_table) {
      const auto options = paged_options();
      const PagedKv kv = paged_kv();
      const PagedAttentionPlan plan(q, kv, options);
      run(plan, [&](const Buffer& workspace) { plan.run(q, kv, stream, options, workspace); });
    } else {
      const AttentionOptions options = unpaged_options();
      const AttentionPlan plan(q, k_[0], v_[0], options);
      run(plan,
          [&](const Buffer& workspace) { plan.run(q, k_[0], v_[0], stream, options, workspace); });
    }
  }

  /// The encoder's qkv with q and k rotated.
  std::vector<float> rotated_qkv() const {
    std::vector<float> qkv = data_.q.values();
    const std::int64_t width = problem_.head_dim;
    const std::int64_t half = std::ssize(frequencies_);
    for (const Sequence& sequence : data_.sequences) {
      for (std::int64_t position = 0; position < sequence.length.q; ++position) {
        std::vector<double> turn(width);  // Cosines, then sines.
        std::fill_n(turn.begin(), half, 1.0);
        rotate(turn, position, frequencies_);
        float* head = &qkv[(sequence.first_token + position) * 3 * problem_.heads * width];
        for (int count = 0; count < 2 * problem_.heads; ++count, head += width) {
          for (std::int64_t index = 0; index < half; ++index) {
            const auto [first, second] = pair_of(index, half, problem_.interleaved);
            const double x = head[first];
            const double y = head[second];
            head[first] = static_cast<float>(x * turn[index] - y * turn[index + half]);
            head[second] = static_cast<float>(y * turn[index] + x * turn[index + half]);
          }
        }
      }
    }
    return qkv;
  }

  double mask_at(std::int64_t sequence, int head, std::int64_t query, std::int64_t key) const {
    if (!data_.mask) {
      return 0.0;
    }
    const Dims& shape = data_.mask.shape();
    const std::int64_t matrix = sequence % shape[0] * shape[1] + head % shape[1];
    const float value =
        data_.mask.values()[(matrix * shape[2] + query % shape[2]) * shape[3] + key];
    if (problem_.mask == DType::boolean) {
      return value == 0.0F ? -kInfinity : 0.0;
    }
    return value;
  }

  /// Whether a sequence's tree lets the token at one index see that at another.
  bool tree_keeps(std::int64_t number, std::int64_t query, std::int64_t key) const {
    const std::int64_t size = problem_.tree_size;
    const std::int64_t start = data_.sequences[number].length.kv - size;
    if (size == 0 || query < start || key < start) {
      return true;
    }
    const std::int64_t tree = problem_.tree_for_each_sequence ? number : 0;
    return data_.tree_mask.values()[(tree * size + query - start) * size + key - start] != 0;
  }

  std::int64_t position_of(std::int64_t number, std::int64_t index) const {
    std::int64_t position = index;
    for (std::int64_t key = std::max<std::int64_t>(index - problem_.tree_size, 0); key < index;
         ++key) {
      position -= tree_keeps(number, index, key) ? 0 : 1;
    }
    return position;
  }

  double bias_at(std::int64_t number, int head, std::int64_t distance) const {
    double bias = 0.0;
    if (data_.alibi_slopes) {
      const std::vector<float>& slopes = data_.alibi_slopes.values();
      bias -= slopes[(number * problem_.heads + head) % slopes.size()] *
              std::abs(static_cast<double>(distance));
    }
    if (data_.relative_bias) {
      const std::int64_t radius = *problem_.relative_radius;
      bias +=
          data_.relative_bias
              .values()[head * (2 * radius + 1) + radius + std::clamp(distance, -radius, radius)];
    }
    return bias;
  }

  RowReference reference(std::int64_t number, std::int64_t query, int head) const {
    const Sequence& sequence = data_.sequences[number];
    const std::int64_t diagonal = query + sequence.length.kv - sequence.length.q;
    const std::int64_t position = position_of(number, diagonal);
    const std::int64_t left = problem_.window.left;
    const std::int64_t right = problem_.causal ? 0 : problem_.window.right;
    const std::int64_t first = left < 0 ? 0 : std::max<std::int64_t>(position - left, 0);
    const std::int64_t end =
        right < 0 ? sequence.length.kv : std::min(diagonal + right + 1, sequence.length.kv);

    const bool is_encoder = problem_.form == Form::encoder;
    const std::int64_t width = problem_.head_dim;
    const std::int64_t value_stride = problem_.latent ? width : problem_.value_width();
    const std::int64_t parts = is_encoder ? 3 : 1;
    const std::int64_t kv_row = problem_.kv_heads * width;
    const int kv_head = head / (problem_.heads / problem_.kv_heads);
    const std::vector<Array>& values = problem_.latent ? data_.k : data_.v;
    const float* q = is_encoder ? rotated_.data() : data_.q.values().data();
    const float* k = is_encoder ? q + kv_row : data_.k[sequence.pool].values().data();
    const float* v = is_encoder ? k + kv_row : values[sequence.pool].values().data();
    std::vector<SeenKey> keys;
    for (std::int64_t key = first; key < end; ++key) {
      const std::int64_t row = sequence.slots[key] * parts * problem_.kv_heads + kv_head;
      const std::int64_t distance = position_of(number, key) - position;
      const double added = mask_at(number, head, query, key) + bias_at(number, head, distance);
      if (std::isfinite(added) && tree_keeps(number, diagonal, key) &&
          (left < 0 || distance >= -left)) {
        keys.push_back({k + row * width, v + row * value_stride, added});
      }
    }
    // A frequency may be one f32 rounding off, and the position multiplies that.
    const double angle_error = (16 + static_cast<double>(sequence.length.q)) * kF32Roundoff;
    RowSettings settings{problem_.dtype,
                         problem_.head_dim,
                         problem_.scale.value_or(1 / std::sqrt(static_cast<float>(width))),
                         problem_.softcap,
                         is_encoder ? angle_error : 0.0,
                         problem_.value_width()};
    if (data_.k_scales) {
      settings.scale *= data_.k_scales.values()[kv_head];
      settings.value_scale = data_.v_scales.values()[kv_head];
    }
    if (data_.sinks) {
      settings.sink = data_.sinks.values()[head];
    }
    return attend(settings,
                  q + ((sequence.first_token + query) * parts * problem_.heads + head) * width,
                  keys);
  }

  enum class RowKind { unwritten, computed, nan, unknown };

  std::vector<RowKind> kinds_of_tokens(Fault fault) const {
    if (fault == Fault::q_starts_backwards || fault == Fault::q_starts_beyond_tensor) {
      return std::vector(data_.q_tokens, RowKind::nan);
    }
    std::vector<RowKind> kinds(data_.q_tokens, RowKind::unwritten);
    for (std::size_t number = 0; number < data_.sequences.size(); ++number) {
      RowKind kind = RowKind::computed;
      if (fault != Fault::none && number + 1 == data_.sequences.size()) {
        kind = RowKind::nan;
      } else if (problem_.nan_neighbours && number % 2 == 1) {
        kind = RowKind::unknown;
      }
      const Sequence& sequence = data_.sequences[number];
      std::fill_n(kinds.begin() + sequence.first_token, sequence.length.q, kind);
    }
    return kinds;
  }

  /// By row of out. One head of each sequence's first and last queries is always among them.
  std::map<std::int64_t, RowReference> sample_references(const std::vector<RowKind>& kinds) {
    if (problem_.form == Form::encoder) {
      rotated_ = rotated_qkv();
    }
    const double share =
        std::max(kReferenceMultiplyAdds / static_cast<double>(multiply_adds(problem_) + 1),
                 kReferenceRows / static_cast<double>(data_.q_tokens * problem_.heads + 1));
    std::map<std::int64_t, RowReference> references;
    for (std::int64_t number = 0; number < std::ssize(data_.sequences); ++number) {
      const Sequence& sequence = data_.sequences[number];
      for (std::int64_t query = 0; query < sequence.length.q; ++query) {
        const std::int64_t token = sequence.first_token + query;
        const bool is_end = query == 0 || query == sequence.length.q - 1;
        for (int head = 0; head < problem_.heads && kinds[token] == RowKind::computed; ++head) {
          if ((is_end && head == token % problem_.heads) || context_.random.chance(share)) {
            references[token * problem_.heads + head] = reference(number, query, head);
          }
        }
      }
    }
    return references;
  }

  /// Twice a plain implementation's largest error, where that is a sound measure.
  double plain_limit(const std::map<std::int64_t, RowReference>& references) const {
    double largest = 0.0;
    std::int64_t elements = 0;
    for (const auto& [row, reference] : references) {
      largest = std::max(largest, reference.plain_error);
      elements += reference.plain_error > 0 ? problem_.value_width() : 0;
    }
    const bool is_sound = problem_.dtype != DType::f32 && elements >= kElementsForPlainError;
    return is_sound ? 2 * largest : kInfinity;
  }

  /// Gives the verdicts that need no reference, for a result with `width` elements in each token.
  static void judge_by_kind(Comparison& comparison, const std::vector<RowKind>& kinds,
                            std::int64_t width) {
    for (std::int64_t token = 0; token < std::ssize(kinds); ++token) {
      if (kinds[token] == RowKind::computed) {
        continue;
      }
      for (std::int64_t index = token * width; index < (token + 1) * width; ++index) {
        if (kinds[token] == RowKind::unwritten) {
          comparison.unwritten(index);
        } else if (kinds[token] == RowKind::nan) {
          comparison.near(index, kNan, 0.0);
        } else {
          comparison.ignore(index);
        }
      }
    }
  }

  void check(Fault fault) {
    Comparison out("out", data_.out);
    const std::vector<RowKind> kinds = kinds_of_tokens(fault);
    const std::map<std::int64_t, RowReference> references = sample_references(kinds);
    const double limit = plain_limit(references);
    const std::int64_t width = problem_.value_width();
    judge_by_kind(out, kinds, problem_.heads * width);
    for (const auto& [row, reference] : references) {
      for (std::int64_t index = 0; index < width; ++index) {
        out.near(row * width + index, reference.out[index],
                 std::min(reference.out_error[index], limit));
      }
    }
    out.finish();
    if (!data_.lse) {
      return;
    }

    const std::vector<float> actual = data_.lse.fetch();
    Comparison lse("lse", DType::f32, data_.lse.shape(), actual);
    for (std::int64_t row = 0; row < std::ssize(actual); ++row) {
      if (actual[row] == -kInfinity) {  // Unless the row's reference says otherwise.
        lse.ignore(row);
      }
    }
    judge_by_kind(lse, kinds, problem_.heads);
    for (const auto& [row, reference] : references) {
      lse.near(row, reference.lse, reference.lse_error);
    }
    lse.finish();
  }

  Context& context_;
  const AttentionProblem& problem_;
  AttentionData data_;
  std::vector<Tensor> k_;
  std::vector<Tensor> v_;
  std::vector<float> frequencies_;
  std::vector<float> rotated_;
};

}  // namespace

std::int64_t multiply_adds(const AttentionProblem& problem) {
  std::int64_t pairs = 0;
  for (const SequenceLengths& length : problem.lengths) {
    pairs += length.q * length.kv;
  }
  return pairs * problem.heads * (problem.head_dim + problem.value_width());
}

void check_attention(Context& context, const AttentionProblem& problem) {
  AttentionFixture(context, problem).run();
}

}  // namespace treadle::selftest
