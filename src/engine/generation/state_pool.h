// The states of delta nets: one for each running sequence, and snapshots by prefix.
//
// A state cannot be cut back to a prefix as pages can. So a sequence starts from the longest cached
// prefix at which a snapshot was taken. They are taken at the ends of pages: near the end of a
// prompt, where a prompt leaves an earlier one, and at an answer's latest page.
#pragma once

#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "engine/generation/page_allocator.h"
#include "treadle/tensor.h"

namespace treadle::engine {

/// The copies between slots that go with one step.
struct StateMoves {
  struct Move {
    std::int32_t from;  ///< -1 for zeros.
    std::int32_t to;
  };

  std::vector<Move> before;
  std::vector<Move> after;
};

/// One sequence's part of the pool.
struct StateHolding {
  /// A copy that others can use only once its step is scheduled and its tokens are known.
  struct Snapshot {
    std::int32_t slot;
    std::int64_t tokens;
    std::optional<PrefixId> prefix;
  };

  std::int32_t slot = -1;
  /// Snapshots are wanted after these numbers of tokens, and after each page beyond `prompt`.
  std::vector<std::int64_t> stops;
  std::int64_t prompt = 0;
  std::optional<Snapshot> pending;
  /// Of the snapshot that the answer's next one replaces.
  std::optional<PrefixId> latest;
  /// While tokens that may be taken back pass the state: its copy from before them.
  std::int32_t saved_slot = -1;
};

/// Like the cache, it only keeps the books.
class StatePool {
 public:
  /// `memory` has a row for each slot. While more than `snapshot_limit` snapshots are kept, they
  /// are given up ahead of slots never yet used.
  StatePool(Tensor memory, std::int64_t slots, std::int64_t snapshot_limit)
      : memory_(std::move(memory)), slots_(slots, snapshot_limit) {}

  bool has_room() const { return slots_.available() > 0; }
  bool has_snapshot(PrefixId prefix) const { return slots_.find(prefix, {}) >= 0; }

  /// Gives an empty holding a slot, with zeros or the snapshot of `prefix`. There must be room.
  void start(StateHolding& holding, std::optional<PrefixId> prefix);
  /// Notes that a step leaves the sequence after `tokens`, which end a page.
  void reach(StateHolding& holding, std::int64_t tokens);
  /// Offers the pending snapshot, if its prefix is known. Not while its own step is being
  /// scheduled.
  void settle(StateHolding& holding);
  /// Copies the state ahead of the next step. There must be room.
  void save(StateHolding& holding);
  /// Goes back to that copy, which has had `tokens`.
  void restore(StateHolding& holding, std::int64_t tokens);
  /// Gives up the copy, if there is one.
  void drop_saved(StateHolding& holding);
  void release(StateHolding& holding);
  /// No slot may be held.
  void clear();

  /// Those since the last call.
  StateMoves take_moves() { return std::exchange(moves_, {}); }
  /// For any thread.
  void run(const std::vector<StateMoves::Move>& moves, Stream& stream) const;

 private:
  void drop_pending(StateHolding& holding);
  void forget(PrefixId prefix);

  Tensor memory_;
  /// A snapshot is an idle "page" that follows its prefix with no tokens.
  PageAllocator slots_;
  StateMoves moves_;
};

}  // namespace treadle::engine
