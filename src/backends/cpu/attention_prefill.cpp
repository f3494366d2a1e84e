#include "backends/cpu/attention_prefill.h"

#include "backends/cpu/prefetch_queue.h"

namespace treadle::backend::cpu {
namespace {

constexpr int64_t kWidestPanel = 4 * kLineFloats;

}  // namespace

class PrefillAttention::Task {
 public:
  Task(const PrefillAttention& plan, const AttentionCall& call, const Sequence& sequence,
       int64_t number, PrefetchQueue& upcoming, float* scratch)
      : plan_(plan),
        call_(call),
        simd_(call.simd),
        sequence_(sequence),
        upcoming_(upcoming),
        scratch_(scratch),
        head_dim_(call.spec.head_dim),
        value_dim_(call.spec.value_dim),
        panel_width_(call.simd.panel_width),
        group_(call.group()),
        tiles_(ceil_div(sequence.q_len * group_, plan.tile_rows_)),
        kv_head_(number / tiles_),
        // Under a causal mask the last tile is the longest, so it goes first.
        first_row_((tiles_ - 1 - number % tiles_) * plan.tile_rows_),
        rows_(std::min(plan.tile_rows_, sequence.q_len * group_ - first_row_)) {}

  /// `successor` is the task that this thread is likely to run next, if any.
  void run(const Task* successor) const {
    for (int64_t panel = 0; panel < rows_; panel += panel_width_) {
      start_panel(panel);
    }
    const KeyRange keys = visible_keys();
    // With invariance, a row meets the same blocks in any tile.
    const int64_t start =
        keys.first -
        (call_.spec.batch_invariant() && keys.size() > 0 ? keys.first % plan_.key_block_ : 0);
    for (int64_t first = start; first < keys.end; first += plan_.key_block_) {
      const KeyRange block{std::max(keys.first, first),
                           std::min(keys.end, first + plan_.key_block_)};
      stage(KvPart::keys, block, scratch_ + plan_.keys_);
      if (!call_.spec.values_in_keys) {
        stage(KvPart::values, block, scratch_ + plan_.values_);
      }
      upcoming_.clear();
      if (block.first == keys.first) {
        announce_rows(AttentionSpec::kOut, call_.spec.out, value_dim_);
      }
      if (block.end < keys.end) {
        announce_block({block.end, keys.end});
      } else if (successor != nullptr) {
        successor->announce_rows(AttentionSpec::kQ, call_.spec.q, head_dim_);
        successor->announce_block(successor->visible_keys());
      }
      upcoming_.spread_over(ceil_div(rows_, panel_width_) * block.size() *
                            (head_dim_ + value_dim_));
      for (int64_t panel = 0; panel < rows_; panel += panel_width_) {
        attend(panel, block);
      }
    }
    for (int64_t panel = 0; panel < rows_; panel += panel_width_) {
      finish_panel(panel);
    }
  }

 private:
  // Rows count from the tile's first, and a panel is named by its first row.
  int64_t token_of(int64_t row) const { return (first_row_ + row) / group_; }
  int64_t width_of(int64_t panel) const { return std::min(panel_width_, rows_ - panel); }

  KeyRange visible_keys() const {
    return call_.visible_keys(sequence_, token_of(0), token_of(rows_ - 1));
  }

  /// Queues the first block of `keys` for prefetching.
  void announce_block(KeyRange keys) const {
    const int64_t end = std::min(keys.end, keys.first + plan_.key_block_);
    for (const KvPart part : {KvPart::keys, KvPart::values}) {
      for (int64_t key = keys.first; key < end;) {
        const KeyRun run = call_.run_of(sequence_, part, {key, end});
        upcoming_.add(run.of_head(kv_head_), run.count, call_.width_of(part));
        key += run.count;
      }
    }
  }

  /// Queues the tile's rows of q or of the output.
  void announce_rows(AttentionSpec::Slot slot, const HeadsLayout& layout, int64_t width) const {
    const MatrixView heads = heads_of(call_.arguments[slot], call_.spec.dtype, layout,
                                      sequence_.index, sequence_.q_start + token_of(0));
    const int64_t tokens = token_of(rows_ - 1) - token_of(0) + 1;
    for (int64_t head = kv_head_ * group_; head < (kv_head_ + 1) * group_; ++head) {
      upcoming_.add({heads.from(head, 0).data, heads.dtype, layout.token_stride}, tokens, width);
    }
  }

  /// Calls `visit(lane, token, head)` for each row of a panel.
  template <typename Visit>
  void for_each_row(int64_t panel, const Visit& visit) const {
    int64_t token = token_of(panel);
    int64_t member = (first_row_ + panel) % group_;
    for (int64_t lane = 0; lane < width_of(panel); ++lane) {
      visit(lane, token, kv_head_ * group_ + member);
      if (++member == group_) {
        member = 0;
        ++token;
      }
    }
  }

  /// Turns a panel's rows of `count`, `stride` apart in the scratch, into [count, panel_width].
  /// The spare lanes of the last vector get zeros.
  void turn_rows(int64_t panel, int64_t count, int64_t stride, float* target) const {
    float* const rows = scratch_ + plan_.rows_;
    const int64_t lanes = round_up(width_of(panel), simd_.lanes);
    std::fill(rows + width_of(panel) * stride, rows + lanes * stride, 0.0F);
    simd_.widen(MatrixView::of(rows, stride).transposed(), count, lanes, target, panel_width_);
  }

  void start_panel(int64_t panel) const {
    for_each_row(panel, [&](int64_t lane, int64_t token, int64_t head) {
      call_.read_query(sequence_, token, head, scratch_ + plan_.rows_ + lane * plan_.head_stride_);
    });
    turn_rows(panel, head_dim_, plan_.head_stride_, scratch_ + plan_.queries_ + panel * head_dim_);
    std::fill_n(scratch_ + plan_.sums_ + panel * value_dim_, panel_width_ * value_dim_, 0.0F);
    std::fill_n(scratch_ + plan_.largest_ + panel, panel_width_, -kInfinity);
    std::fill_n(scratch_ + plan_.total_ + panel, panel_width_, 0.0F);
  }

  void stage(KvPart part, KeyRange block, float* target) const {
    const int64_t stride = plan_.head_stride_;
    for (int64_t key = block.first; key < block.end;) {
      const KeyRun run = call_.run_of(sequence_, part, {key, block.end});
      simd_.widen(run.of_head(kv_head_), run.count, call_.width_of(part),
                  target + (key - block.first) * stride, stride);
      key += run.count;
    }
    if (part == KvPart::keys && call_.rotations != nullptr) {
      for (int64_t key = block.first; key < block.end; ++key) {
        call_.rotate(target + (key - block.first) * stride, key);
      }
    }
  }

  /// Adds to a panel those keys of the staged block that any of its rows sees.
  void attend(int64_t panel, KeyRange block) const {
    const int64_t width = width_of(panel);
    const KeyRange top = call_.visible_keys(sequence_, token_of(panel));
    const KeyRange bottom = call_.visible_keys(sequence_, token_of(panel + width - 1));
    const KeyRange keys{std::max(block.first, top.first), std::min(block.end, bottom.end)};
    if (keys.size() == 0) {
      return;
    }
    const int64_t skipped = (keys.first - block.first) * plan_.head_stride_;
    float* const scores = scratch_ + plan_.scores_;
    simd_.multiply_tiles({.left = scratch_ + plan_.keys_ + skipped,
                          .left_row_stride = plan_.head_stride_,
                          .panel = scratch_ + plan_.queries_ + panel * head_dim_,
                          .rows = keys.size(),
                          .width = width,
                          .depth = head_dim_,
                          .sums = scores,
                          .sums_stride = panel_width_,
                          .upcoming = &upcoming_});
    if (call_.spec.scores.softcap > 0.0F) {
      for (int64_t key = 0; key < keys.size(); ++key) {
        simd_.soft_cap(scores + key * panel_width_, width, call_.spec.scores.softcap);
      }
    }

    float rescale[kWidestPanel];
    std::int32_t first_visible[kWidestPanel];
    std::int32_t end_visible[kWidestPanel];
    SoftmaxStep step{
        .scores = scores,
        .keys = keys.size(),
        .width = width,
        .mask = AttentionCall::has_addends(call_.spec) ? stage_addends(panel, keys) : nullptr,
        .largest = scratch_ + plan_.largest_ + panel,
        .total = scratch_ + plan_.total_ + panel,
        .rescale = rescale};
    if (bottom.first > keys.first || top.end < keys.end) {
      std::fill_n(first_visible, kWidestPanel, 0);
      std::fill_n(end_visible, kWidestPanel, 0);
      for_each_row(panel, [&](int64_t lane, int64_t token, int64_t /*head*/) {
        const KeyRange visible = call_.visible_keys(sequence_, token);
        first_visible[lane] = static_cast<std::int32_t>(visible.first - keys.first);
        end_visible[lane] = static_cast<std::int32_t>(visible.end - keys.first);
      });
      step.first_visible = first_visible;
      step.end_visible = end_visible;
    }
    simd_.softmax_step(step);

    simd_.multiply_tiles({.left = scratch_ + plan_.values_ + skipped,
                          .left_row_stride = 1,
                          .left_depth_stride = plan_.head_stride_,
                          .panel = scores,
                          .rows = value_dim_,
                          .width = width,
                          .depth = keys.size(),
                          .sums = scratch_ + plan_.sums_ + panel * value_dim_,
                          .sums_stride = panel_width_,
                          .accumulate = true,
                          .sums_scales = rescale,
                          .upcoming = &upcoming_});
  }

  const float* stage_addends(int64_t panel, KeyRange keys) const {
    const int64_t stride = padded(plan_.key_block_);
    for_each_row(panel, [&](int64_t lane, int64_t token, int64_t head) {
      call_.read_addends(sequence_, token, head, keys, scratch_ + plan_.rows_ + lane * stride,
                         scratch_ + plan_.spare_);
    });
    turn_rows(panel, keys.size(), stride, scratch_ + plan_.addends_);
    return scratch_ + plan_.addends_;
  }

  void finish_panel(int64_t panel) const {
    float* const rows = scratch_ + plan_.rows_;
    const MatrixView sums =
        MatrixView::of(scratch_ + plan_.sums_ + panel * value_dim_, panel_width_);
    simd_.widen(sums.transposed(), round_up(width_of(panel), simd_.lanes), value_dim_, rows,
                plan_.head_stride_);
    for_each_row(panel, [&](int64_t lane, int64_t token, int64_t head) {
      call_.write_row(sequence_, token, head, rows + lane * plan_.head_stride_,
                      scratch_[plan_.largest_ + panel + lane],
                      scratch_[plan_.total_ + panel + lane]);
    });
  }

  const PrefillAttention& plan_;
  const AttentionCall& call_;
  const Simd& simd_;
  const Sequence& sequence_;
  PrefetchQueue& upcoming_;
  float* scratch_;
  int64_t head_dim_;
  int64_t value_dim_;
  int64_t panel_width_;
  int64_t group_;
  int64_t tiles_;
  int64_t kv_head_;
  int64_t first_row_;
  int64_t rows_;
};

PrefillAttention::PrefillAttention(const AttentionSpec& spec, const Simd& simd, int64_t tile_rows,
                                   int64_t key_block)
    : tile_rows_(tile_rows),
      key_block_(key_block),
      // An odd number of cache lines spreads a column of V over all cache sets.
      head_stride_(padded(std::max(spec.head_dim, spec.value_dim)) | kLineFloats),
      queries_(scratch_.add(tile_rows * spec.head_dim)),
      sums_(scratch_.add(tile_rows * spec.value_dim)),
      largest_(scratch_.add(tile_rows)),
      total_(scratch_.add(tile_rows)),
      keys_(scratch_.add(key_block * head_stride_)),
      values_(spec.values_in_keys ? keys_ : scratch_.add(key_block * head_stride_)),
      scores_(scratch_.add(key_block * simd.panel_width)),
      addends_(scratch_.add(AttentionCall::has_addends(spec) ? key_block * simd.panel_width : 0)),
      spare_(scratch_.add(key_block)),
      rows_(scratch_.add(simd.panel_width * std::max(head_stride_, padded(key_block)))) {}

int64_t PrefillAttention::tasks(const AttentionSpec& spec, int64_t q_len) const {
  return spec.kv_heads * ceil_div(q_len * (spec.heads / spec.kv_heads), tile_rows_);
}

void PrefillAttention::run(const AttentionCall& call, const Sequence& sequence, int64_t task,
                           float* scratch) const {
  PrefetchQueue upcoming;
  const Task successor(*this, call, sequence, task + 1, upcoming, scratch);
  Task(*this, call, sequence, task, upcoming, scratch)
      .run(task + 1 < tasks(call.spec, sequence.q_len) ? &successor : nullptr);
}

}  // namespace treadle::backend::cpu
