// Attention in every form. A run first reads the lengths, checks them and the page tables, and
// numbers the tasks. Each sequence takes the prefill or the decode route by its own number of
// queries, and the tasks of both run side by side.

#include <fmt/format.h>

#include <span>

#include "backends/cpu/attention_config.h"
#include "backends/cpu/attention_decode.h"
#include "backends/cpu/attention_prefill.h"
#include "backends/cpu/stream.h"

namespace treadle::backend::cpu {
namespace {

constexpr int kLargestValueDim = 512;

AttentionShape shape_of(const AttentionSpec& spec) {
  return {.batch = spec.batch,
          .heads = spec.heads,
          .kv_heads = spec.kv_heads,
          .head_dim = ceil_div(spec.head_dim + spec.value_dim, 2),
          .q_tokens = spec.q_tokens,
          .max_q_len = spec.max_q_len,
          .max_kv_len = spec.max_kv_len,
          .packed_queries = spec.packed_queries,
          .rotates = !spec.rotary_frequencies.empty()};
}

/// The prefill route sums a row's keys one after another, whatever its tile, and can serve any
/// call.
const ForcedConfig& choices_for(const AttentionSpec& spec) {
  return spec.batch_invariant() ? spec.forced().with("route=prefill") : spec.forced();
}

class AttentionKernel final : public Kernel {
 public:
  explicit AttentionKernel(const AttentionSpec& spec)
      : spec_(spec),
        simd_(choose_simd(spec.forced())),
        config_(
            choose_attention_config(shape_of(spec), describe_machine(simd_), choices_for(spec))),
        prefill_(spec, simd_, config_.tile_rows, config_.key_block),
        decode_(spec, config_),
        thread_floats_(
            std::max(has_prefill() ? prefill_.scratch_floats() : 0, decode_.scratch_floats())),
        sequence_floats_(config_.max_splits > 1 ? config_.max_splits * decode_.split_floats() : 0),
        sequences_(workspace_.add(spec.batch * int64_t{sizeof(Sequence) / sizeof(float)})),
        scratch_(workspace_.add(config_.threads * thread_floats_)),
        states_(workspace_.add(spec.batch * sequence_floats_)),
        rotations_(workspace_.add(rotates() ? spec.max_q_len * spec.rotation->dim : 0)) {}

  int64_t workspace_bytes() const override { return workspace_.size() * size_of(DType::f32); }

  /// The grid is an upper bound, since lengths are known only when the work runs.
  std::vector<Launch> launches() const override {
    if (has_prefill()) {
      return {{.kernel = "attention",
               .route = "prefill",
               .grid = {prefill_.tasks(spec_, spec_.max_q_len), spec_.batch, 1},
               .config = fmt::format("simd={},tile_rows={},key_block={}", simd_.name,
                                     config_.tile_rows, config_.key_block)}};
    }
    return {{.kernel = "attention",
             .route = "decode",
             .grid = {ceil_div(spec_.kv_heads, config_.kv_heads_per_task), config_.max_splits,
                      spec_.batch},
             .config = fmt::format("simd={},splits={}", simd_.name, config_.max_splits)}};
  }

  void run(Stream& stream, const Arguments& arguments) const override {
    auto* const workspace = arguments.workspace.address<float>();
    const AttentionCall call{spec_, simd_, arguments, rotates() ? workspace + rotations_ : nullptr};
    if (!query_starts_are_sound(arguments)) {
      CpuStream::report(stream, kBadStarts);
      write_nan(call, {.q_len = spec_.q_tokens});
      return;
    }
    const Schedule schedule = make_schedule(stream, call, workspace + sequences_);
    const std::span<const Sequence> sequences = schedule.sequences;
    const auto states_of = [&](const Sequence& sequence) {
      return workspace + states_ + sequence.index * sequence_floats_;
    };
    if (rotates()) {
      compute_rotations(schedule.longest, workspace + rotations_);
    }
    ThreadPool& pool = ThreadPool::shared();
    pool.run(schedule.tasks, config_.threads, [&](int64_t task, int thread) {
      const auto starts_later = [](int64_t number, const Sequence& sequence) {
        return number < sequence.first_task;
      };
      const Sequence& sequence =
          std::upper_bound(sequences.begin(), sequences.end(), task, starts_later)[-1];
      float* const scratch = workspace + scratch_ + thread * thread_floats_;
      if (sequence.splits == 0) {
        prefill_.run(call, sequence, task - sequence.first_task, scratch);
      } else {
        decode_.run(call, sequence, task - sequence.first_task, states_of(sequence), scratch);
      }
    });
    if (schedule.has_splits) {
      pool.run(std::ssize(sequences), config_.threads, [&](int64_t number, int /*thread*/) {
        if (sequences[number].splits > 1) {
          decode_.merge(call, sequences[number], states_of(sequences[number]));
        }
      });
    }
  }

 private:
  struct Schedule {
    std::span<const Sequence> sequences;  ///< Those that have queries and no fault.
    int64_t tasks = 0;
    int64_t longest = 0;
    bool has_splits = false;
  };

  bool has_prefill() const { return config_.decode_q_len < spec_.max_q_len; }
  bool rotates() const { return !spec_.rotary_frequencies.empty(); }

  bool query_starts_are_sound(const Arguments& arguments) const {
    const auto* starts = arguments[AttentionSpec::kQStarts].address<std::int32_t>();
    return !spec_.packed_queries || (starts[0] >= 0 && starts[spec_.batch] <= spec_.q_tokens &&
                                     std::is_sorted(starts, starts + spec_.batch + 1));
  }

  /// Sequences with a fault are reported and written here.
  Schedule make_schedule(Stream& stream, const AttentionCall& call, float* memory) const {
    const auto* q_starts = call.arguments[AttentionSpec::kQStarts].address<std::int32_t>();
    auto* const sequences = reinterpret_cast<Sequence*>(memory);
    Schedule schedule;
    for (int64_t index = 0; index < spec_.batch; ++index) {
      Sequence sequence{.index = index, .q_len = spec_.max_q_len, .first_task = schedule.tasks};
      if (spec_.packed_queries) {
        sequence.q_start = q_starts[index];
        sequence.q_len = q_starts[index + 1] - q_starts[index];
      }
      if (sequence.q_len == 0) {
        continue;
      }
      if (const std::optional<Fault> fault = locate_keys(call, sequence)) {
        CpuStream::report(stream, *fault, index);
        write_nan(call, sequence);
        continue;
      }
      if (spec_.tree) {
        call.measure_tree(sequence);
      }
      if (sequence.q_len <= config_.decode_q_len) {
        const int64_t keys = call.visible_keys(sequence, 0, sequence.q_len - 1).size();
        sequence.splits = config_.splits_for(keys);
        sequence.kv_heads_per_task = config_.kv_heads_for(shape_of(spec_), keys);
        schedule.tasks += sequence.splits * ceil_div(spec_.kv_heads, sequence.kv_heads_per_task);
      } else {
        schedule.tasks += prefill_.tasks(spec_, sequence.q_len);
      }
      schedule.has_splits |= sequence.splits > 1;
      schedule.longest = std::max(schedule.longest, sequence.q_len);
      new (sequences + schedule.sequences.size()) Sequence(sequence);
      schedule.sequences = {sequences, schedule.sequences.size() + 1};
    }
    return schedule;
  }

  /// Fills in where a sequence's keys are, and checks all that a task will follow.
  std::optional<Fault> locate_keys(const AttentionCall& call, Sequence& sequence) const {
    const auto entry = [&](AttentionSpec::Slot slot, int64_t offset = 0) -> int64_t {
      return call.arguments[slot].address<std::int32_t>()[sequence.index + offset];
    };
    sequence.kv_len = spec_.max_kv_len;
    if (spec_.keys == AttentionSpec::Keys::packed) {
      sequence.kv_start = entry(AttentionSpec::kKvStarts);
      const int64_t end = entry(AttentionSpec::kKvStarts, 1);
      if (sequence.kv_start < 0 || end < sequence.kv_start || end > spec_.kv_tokens) {
        return kBadStarts;
      }
      sequence.kv_len = end - sequence.kv_start;
    } else if (spec_.keys == AttentionSpec::Keys::paged) {
      sequence.kv_len = entry(AttentionSpec::kKvLens);
    }
    if (sequence.q_len > spec_.max_q_len || sequence.kv_len < 0 ||
        sequence.kv_len > spec_.max_kv_len) {
      return kBadLength;
    }
    sequence.source = spec_.has_pool_index ? entry(AttentionSpec::kPoolIndex) : 0;
    if (sequence.source < 0 || sequence.source >= std::ssize(spec_.kv)) {
      return kBadPool;
    }
    const KeyRange keys = call.visible_keys(sequence, 0, sequence.q_len - 1);
    if (spec_.keys == AttentionSpec::Keys::paged && keys.size() > 0) {
      const std::int32_t* table = call.pages_of(sequence);
      const int64_t pages = spec_.kv[sequence.source].pages;
      if (std::any_of(table + keys.first / spec_.page_size,
                      table + ceil_div(keys.end, spec_.page_size),
                      [&](std::int32_t page) { return page < 0 || page >= pages; })) {
        return kBadPage;
      }
    }
    return std::nullopt;
  }

  void write_nan(const AttentionCall& call, const Sequence& sequence) const {
    float sums[kLargestValueDim] = {};
    for (int64_t token = 0; token < sequence.q_len; ++token) {
      for (int head = 0; head < spec_.heads; ++head) {
        call.write_row(sequence, token, head, sums, kNan, kNan);
      }
    }
  }

  void compute_rotations(int64_t positions, float* rotations) const {
    constexpr int64_t kPositionsPerTask = 64;
    const auto compute = [&](int64_t task, int /*thread*/) {
      const int64_t end = std::min(positions, (task + 1) * kPositionsPerTask);
      for (int64_t position = task * kPositionsPerTask; position < end; ++position) {
        simd_.rotation(static_cast<float>(position), spec_.rotary_frequencies.data(),
                       spec_.rotation->dim / 2, rotations + position * spec_.rotation->dim);
      }
    };
    ThreadPool::shared().run(ceil_div(positions, kPositionsPerTask), config_.threads, compute);
  }

  AttentionSpec spec_;
  const Simd& simd_;
  AttentionConfig config_;
  PrefillAttention prefill_;
  DecodeAttention decode_;

  // Sizes and offsets in the workspace, in floats.
  int64_t thread_floats_;
  int64_t sequence_floats_;
  ScratchLayout workspace_;
  int64_t sequences_;
  int64_t scratch_;
  int64_t states_;
  int64_t rotations_;
};

}  // namespace

KernelPtr make_kernel(const AttentionSpec& spec) {
  return std::make_shared<AttentionKernel>(spec);
}

}  // namespace treadle::backend::cpu
