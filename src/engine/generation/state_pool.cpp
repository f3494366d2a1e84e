#include "engine/generation/state_pool.h"

#include <algorithm>

namespace treadle::engine {

void StatePool::start(StateHolding& holding, std::optional<PrefixId> prefix) {
  if (!prefix) {
    holding.slot = slots_.allocate();
    moves_.before.push_back({-1, holding.slot});
    return;
  }
  const std::int32_t snapshot = slots_.find(*prefix, {});
  slots_.hold(snapshot);
  if (!has_room()) {
    slots_.withdraw(snapshot);
    holding.slot = snapshot;
    return;
  }
  holding.slot = slots_.allocate();
  moves_.before.push_back({snapshot, holding.slot});
  slots_.release(snapshot);
}

void StatePool::reach(StateHolding& holding, std::int64_t tokens) {
  if (tokens <= holding.prompt && std::ranges::count(holding.stops, tokens) == 0) {
    return;
  }
  drop_pending(holding);
  if (has_room()) {
    holding.pending = {.slot = slots_.allocate(), .tokens = tokens};
    moves_.after.push_back({holding.slot, holding.pending->slot});
  }
}

void StatePool::settle(StateHolding& holding) {
  if (!holding.pending || !holding.pending->prefix) {
    return;
  }
  const PrefixId prefix = *holding.pending->prefix;
  if (holding.pending->tokens > holding.prompt) {
    if (const auto earlier = std::exchange(holding.latest, prefix)) {
      forget(*earlier);
    }
  }
  // The newer one wins, since the older may be why this sequence had to start again.
  forget(prefix);
  slots_.publish(holding.pending->slot, prefix, {});
  drop_pending(holding);
}

void StatePool::save(StateHolding& holding) {
  holding.saved_slot = slots_.allocate();
  moves_.before.push_back({holding.slot, holding.saved_slot});
}

void StatePool::restore(StateHolding& holding, std::int64_t tokens) {
  std::swap(holding.slot, holding.saved_slot);
  if (holding.pending && holding.pending->tokens > tokens) {
    drop_pending(holding);
  }
}

void StatePool::drop_saved(StateHolding& holding) {
  if (holding.saved_slot >= 0) {
    slots_.release(std::exchange(holding.saved_slot, -1));
  }
}

void StatePool::release(StateHolding& holding) {
  drop_saved(holding);
  drop_pending(holding);
  if (holding.slot >= 0) {
    slots_.release(holding.slot);
  }
  holding = {};
}

void StatePool::clear() {
  slots_.clear();
  moves_ = {};
}

void StatePool::run(const std::vector<StateMoves::Move>& moves, Stream& stream) const {
  for (const auto& [from, to] : moves) {
    if (from < 0) {
      fill(memory_.select(0, to), 0.0, stream);
    } else {
      copy(memory_.select(0, from), memory_.select(0, to), stream);
    }
  }
}

void StatePool::drop_pending(StateHolding& holding) {
  if (holding.pending) {
    slots_.release(holding.pending->slot);
    holding.pending.reset();
  }
}

void StatePool::forget(PrefixId prefix) {
  if (const std::int32_t slot = slots_.find(prefix, {}); slot >= 0) {
    slots_.hold(slot);
    slots_.withdraw(slot);
    slots_.release(slot);
  }
}

}  // namespace treadle::engine
