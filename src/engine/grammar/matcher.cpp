#include "engine/grammar/matcher.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <deque>
#include <map>
#include <optional>
#include <set>

#include "core/fail.h"
#include "engine/grammar/grammar.h"

namespace treadle::engine::grammar {
namespace {

using Positions = std::vector<Position>;

/// Every request waits while a mask is made, so one mask may visit only so many positions.
constexpr std::size_t kMaxWorkOfAMask = 1'000'000;
constexpr std::size_t kMaxRememberedBytes = std::size_t{16} << 20;
constexpr std::size_t kMaxKeptFrames = 100'000;

}  // namespace

/// A deterministic automaton over bytes, whose states are sets of positions. It is built as far as
/// tokens lead, and forgotten when it grows large.
class Automaton {
 public:
  Automaton(Grammar grammar, std::shared_ptr<const Vocabulary> vocabulary,
            std::vector<std::int32_t> stop_tokens)
      : grammar_(std::move(grammar)),
        vocabulary_(std::move(vocabulary)),
        stop_tokens_(std::move(stop_tokens)) {}

  Positions start() { return closure({{grammar_.start}}); }

  Positions after(const Positions& positions, std::int32_t token) {
    work_ = 0;
    if (remembered_bytes_ > kMaxRememberedBytes) {
      states_.clear();
      numbers_.clear();
      closures_.clear();
      remembered_bytes_ = 0;
    }
    const std::string& bytes = vocabulary_->bytes[token];
    if (bytes.empty()) {
      return closure(follow(positions, Edge::Kind::token, token));
    }
    State* state = &state_of(positions);
    for (std::size_t index = 0; state != nullptr && index < bytes.size(); ++index) {
      state = step(*state, bytes[index]);
    }
    return state != nullptr ? *state->positions : Positions();
  }

  std::shared_ptr<const Mask> mask_of(const Positions& positions) {
    State& state = state_of(positions);
    if (!state.mask) {
      state.mask = std::make_shared<Mask>(make_mask(state));
      remembered_bytes_ += state.mask->size() * sizeof(Mask::value_type);
    }
    return state.mask;
  }

  std::atomic<bool> is_bloated = false;

 private:
  struct State {
    const Positions* positions = nullptr;
    /// For each byte: null if it is not allowed, and `unknown_` if it has not been tried.
    std::array<State*, 256> next{};
    std::shared_ptr<const Mask> mask;
  };

  void spend(std::size_t work) {
    work_ += work;
    if (work_ > kMaxWorkOfAMask) {
      fail_invalid("the constraint is too ambiguous: the output so far fits it in too many ways");
    }
  }

  /// The stack that returns to `position`. Equal stacks have equal numbers.
  std::int32_t push(const Position& position) {
    const auto [place, is_new] = frame_numbers_.try_emplace(position, frames_.size());
    if (is_new) {
      frames_.push_back(position);
      is_bloated = frames_.size() > kMaxKeptFrames;
    }
    return place->second;
  }

  /// Follows calls and returns. Gives, sorted, the positions that take input or plain text, and
  /// that of the end if it is reached.
  Positions closure(Positions pending) {
    std::set<Position> seen;
    Positions kept;
    while (!pending.empty()) {
      const Position at = pending.back();
      pending.pop_back();
      const Node& node = grammar_.nodes[at.node];
      spend(1 + node.edges.size());
      if (!seen.insert(at).second) {
        continue;
      }
      if (at.node == kDone && at.stack != 0) {
        pending.push_back(frames_[at.stack]);
        continue;
      }
      bool is_kept = at.node == kDone || room_for_plain_text(at) > 0;
      for (const Edge& edge : node.edges) {
        is_kept = !enter(edge, at, pending) || is_kept;
      }
      if (is_kept) {
        kept.push_back(at);
      }
    }
    std::sort(kept.begin(), kept.end());
    return kept;
  }

  /// False if the edge needs input.
  bool enter(const Edge& edge, const Position& at, Positions& pending) {
    const Position next{edge.next, 0, at.stack};
    if (edge.kind == Edge::Kind::call) {
      pending.push_back(edge.callee == kDone
                            ? next
                            : Position{edge.callee, 0, edge.next == kDone ? at.stack : push(next)});
      return true;
    }
    if (edge.kind == Edge::Kind::count) {
      if (at.count <= edge.high) {
        pending.push_back({edge.callee, 0, push({edge.next, at.count + 1, at.stack})});
      }
      return true;
    }
    if (edge.kind != Edge::Kind::repeat) {
      return false;
    }
    if (at.count >= edge.low) {
      pending.push_back(next);
    }
    if (at.count < edge.high) {
      // Without an upper bound, counts beyond the lower one are all alike.
      const std::int32_t count =
          edge.high == kUnbounded ? std::min(at.count + 1, edge.low) : at.count + 1;
      pending.push_back({edge.callee, 0, push({at.node, count, at.stack})});
    }
    return true;
  }

  /// How many plain characters may follow, whatever they are, up to kPlainTokenLength.
  std::int32_t room_for_plain_text(const Position& at) const {
    const Node& node = grammar_.nodes[at.node];
    if (!node.takes_plain_text || node.edges.empty()) {
      return 0;
    }
    const Edge& edge = node.edges[0];
    if (edge.kind == Edge::Kind::count) {
      // Near the bound, tokens are tried one by one.
      return edge.high - at.count >= kPlainTokenLength ? kPlainTokenLength : 0;
    }
    return edge.kind == Edge::Kind::repeat ? std::min(edge.high - at.count, kPlainTokenLength)
                                           : kPlainTokenLength;
  }

  bool takes_a_plain_byte(const Position& at) const {
    return std::ranges::any_of(grammar_.nodes[at.node].edges, [](const Edge& edge) {
      return edge.kind == Edge::Kind::bytes && (edge.low != edge.high || is_plain(edge.low));
    });
  }

  /// If the plain tokens that may follow are just those of at most some length, that length.
  std::optional<std::int32_t> longest_plain_token(const Positions& positions) {
    const auto room_at = [&](const Position& at) { return room_for_plain_text(at); };
    const auto widest = std::ranges::max_element(positions, {}, room_at);
    const std::int32_t room = widest == positions.end() ? 0 : room_at(*widest);
    if (room == 0 || room == kPlainTokenLength) {
      return room == 0 ? std::nullopt : std::optional(room);
    }
    // A string is near its most characters. A longer token would have to go on beyond it, or take
    // another way from here.
    const Positions beyond =
        closure({{grammar_.nodes[widest->node].edges[0].next, 0, widest->stack}});
    const bool is_bound =
        std::ranges::none_of(beyond, [&](const Position& at) { return takes_a_plain_byte(at); }) &&
        closure({*widest}) == positions;
    return is_bound ? std::optional(room) : std::nullopt;
  }

  Positions follow(const Positions& positions, Edge::Kind kind, std::int32_t input) {
    spend(positions.size() / 8);
    Positions next;
    for (const Position& at : positions) {
      for (const Edge& edge : grammar_.nodes[at.node].edges) {
        if (edge.kind == kind && edge.low <= input && input <= std::max(edge.low, edge.high)) {
          next.push_back({edge.next, 0, at.stack});
        }
      }
    }
    return next;
  }

  State& state_of(const Positions& positions) {
    const auto [place, is_new] = numbers_.try_emplace(positions);
    if (is_new) {
      State& state = *(place->second = &states_.emplace_back());
      state.positions = &place->first;
      remembered_bytes_ += sizeof(State) + positions.size() * sizeof(Position);
      for (const Position& at : positions) {
        for (const Edge& edge : grammar_.nodes[at.node].edges) {
          if (edge.kind == Edge::Kind::bytes) {
            std::fill_n(&state.next[edge.low], edge.high - edge.low + 1, &unknown_);
          }
        }
      }
    }
    return *place->second;
  }

  State* step(State& state, std::uint8_t byte) {
    if (state.next[byte] == &unknown_) {
      // Most bytes lead to the same positions as their neighbours, whose closure is known.
      Positions moved = follow(*state.positions, Edge::Kind::bytes, byte);
      auto known = closures_.find(moved);
      if (known == closures_.end()) {
        State* next = &state_of(closure(moved));
        remembered_bytes_ += moved.size() * sizeof(Position);
        known = closures_.emplace(std::move(moved), next).first;
      }
      state.next[byte] = known->second;
    }
    return state.next[byte];
  }

  void walk(const std::vector<Vocabulary::TrieNode>& trie, State& from, Mask& mask) {
    std::vector<State*> path(vocabulary_->longest + 1, &from);
    for (std::size_t index = 0; index < trie.size();) {
      const Vocabulary::TrieNode& node = trie[index];
      State* next = step(*path[node.depth], node.byte);
      if (next == nullptr) {
        index = node.subtree_end;
        continue;
      }
      if (node.token >= 0) {
        set_allowed(mask, node.token);
      }
      path[node.depth + 1] = next;
      ++index;
    }
  }

  Mask make_mask(State& state) {
    const Positions& positions = *state.positions;
    const std::optional<std::int32_t> longest = longest_plain_token(positions);
    Mask mask = vocabulary_->plain[longest.value_or(0)];
    if (!longest) {
      walk(vocabulary_->plain_trie, state, mask);
    }
    walk(vocabulary_->other_trie, state, mask);
    for (const Position& at : positions) {
      for (const Edge& edge : grammar_.nodes[at.node].edges) {
        if (edge.kind == Edge::Kind::token) {
          set_allowed(mask, edge.low);
        }
      }
    }
    const bool may_end = !positions.empty() && positions[0].node == kDone;
    for (const std::int32_t token : stop_tokens_) {
      if (token >= 0 && token < std::ssize(vocabulary_->bytes)) {
        set_allowed(mask, token, may_end);
      }
    }
    if ((!may_end || positions.size() > 1) &&
        std::all_of(mask.begin(), mask.end(), [](std::uint16_t word) { return word == 0; })) {
      fail_invalid("the model has no token for what the constraint needs next");
    }
    return mask;
  }

  const Grammar grammar_;
  const std::shared_ptr<const Vocabulary> vocabulary_;
  const std::vector<std::int32_t> stop_tokens_;

  /// Stack 0 is empty.
  Positions frames_ = Positions(1);
  std::map<Position, std::int32_t> frame_numbers_;

  State unknown_;
  std::deque<State> states_;
  std::map<Positions, State*> numbers_;
  std::map<Positions, State*> closures_;
  std::size_t remembered_bytes_ = 0;
  std::size_t work_ = 0;
};

Matcher::Matcher(Grammar grammar, std::shared_ptr<const Vocabulary> vocabulary,
                 std::vector<std::int32_t> stop_tokens)
    : automaton_(std::make_shared<Automaton>(std::move(grammar), std::move(vocabulary),
                                             std::move(stop_tokens))),
      positions_(automaton_->start()),
      mask_(automaton_->mask_of(positions_)) {}

void Matcher::advance(std::int32_t token) {
  positions_ = automaton_->after(positions_, token);
  mask_ = automaton_->mask_of(positions_);
}

bool Matcher::may_end() const {
  return !positions_.empty() && positions_[0].node == kDone;
}

bool Matcher::is_bloated() const {
  return automaton_->is_bloated;
}

}  // namespace treadle::engine::grammar
