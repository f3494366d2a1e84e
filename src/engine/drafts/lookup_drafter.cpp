#include "engine/drafts/lookup_drafter.h"

#include <algorithm>
#include <array>
#include <bit>
#include <utility>
#include <vector>

namespace treadle::engine {
namespace {

using Tokens = std::span<const std::int32_t>;

/// The table has the runs of 1, 2, 4 and 8 tokens.
constexpr std::int64_t kLongestRun = 8;
constexpr std::int64_t kCellsForAToken = 8;
/// What a sequence starts by assuming: the chance that a match of 1, 2 to 3, 4 to 7, 8 to 15 or
/// more tokens goes on for one more.
constexpr std::array kFirstChances{0.2, 0.4, 0.65, 0.8, 0.92};
constexpr std::int64_t kLongestMatch = 32;
/// An edit breaks a match of at least this length, and skips or adds at most so many tokens.
constexpr std::int64_t kTrustedMatch = 8;
constexpr std::int64_t kLongestEdit = 8;
constexpr double kFading = 0.95;

std::size_t class_of(std::int64_t length) {
  return std::min<std::size_t>(std::bit_width(static_cast<std::uint64_t>(length)),
                               kFirstChances.size()) -
         1;
}

class LookupRecord final : public DraftRecord {
 public:
  /// The `length` tokens before `next` count as the same as the text's last. 0 for no match.
  struct Match {
    std::int64_t next = 0;
    std::int64_t length = 0;
  };

  /// Takes in the tokens that are new, and scores the guesses at those after the prompt.
  void read(Tokens tokens, std::int64_t prompt_length) {
    if (std::ssize(ends_) < kCellsForAToken * std::ssize(tokens)) {
      ends_.assign(std::bit_ceil(2 * kCellsForAToken * tokens.size()), 0);
      for (std::int64_t end = 1; end <= read_; ++end) {
        enter(tokens.first(end), false);
      }
    }
    for (; read_ < std::ssize(tokens); ++read_) {
      if (match_.length > 0) {
        const bool is_right = tokens[match_.next] == tokens[read_];
        Tally& tally = tallies_[class_of(match_.length)];
        tally.fade(kFading);
        tally.successes += is_right ? 1 : 0;
        tally.trials += 1;
        if (!is_right && match_.length > kTrustedMatch) {
          edit_ = {.source = match_.next, .text = read_};
        }
        match_ = is_right ? Match{match_.next + 1, match_.length + 1} : Match();
      }
      enter(tokens.first(read_ + 1), read_ + 1 >= prompt_length);
      resume_after_edit(tokens.first(read_ + 1));
    }
  }

  const Match& match() const { return match_; }
  double chance_after(std::int64_t length) const {
    return tallies_[class_of(length)].chance(kFirstChances[class_of(length)]);
  }

 private:
  /// Enters the runs that end the text. With `seeks`, their earlier places may become the match.
  void enter(Tokens text, bool seeks) {
    const std::int64_t end = std::ssize(text);
    std::uint64_t hash = 0;
    for (std::int64_t run = 1; run <= std::min(kLongestRun, end); ++run) {
      hash = (hash + text[end - run] + 1) * 0x9E3779B97F4A7C15U;
      if (!std::has_single_bit(static_cast<std::uint64_t>(run))) {
        continue;
      }
      std::int32_t& cell = ends_[(hash >> 32) & (ends_.size() - 1)];
      const std::int64_t earlier = std::exchange(cell, static_cast<std::int32_t>(end));
      std::int64_t length = 0;
      // A shorter run of this very text may have had the same cell.
      while (seeks && earlier < end && length < std::min(earlier, kLongestMatch) &&
             text[earlier - 1 - length] == text[end - 1 - length]) {
        ++length;
      }
      if (length > match_.length) {
        match_ = {earlier, length};
      }
    }
  }

  /// Soon after an edit, one token that is found just beyond it counts as much as a long match.
  void resume_after_edit(Tokens text) {
    const std::int64_t last = std::ssize(text) - 1;
    if (!edit_ || last - edit_->text > kLongestEdit || match_.length >= kTrustedMatch) {
      return;
    }
    const Tokens beyond = text.subspan(edit_->source, std::min(kLongestEdit, last - edit_->source));
    if (const auto found = std::ranges::find(beyond, text.back()); found != beyond.end()) {
      match_ = {edit_->source + (found - beyond.begin()) + 1, kTrustedMatch};
    }
  }

  /// Where the latest long match broke: in what was copied, and in the copy.
  struct Edit {
    std::int64_t source;
    std::int64_t text;
  };

  std::optional<Edit> edit_;
  /// By a run's hash, where it last ended. A collision only loses a match.
  std::vector<std::int32_t> ends_;
  std::int64_t read_ = 0;
  Match match_;
  std::array<Tally, kFirstChances.size()> tallies_{};
};

const LookupRecord& updated_record(Sequence& sequence) {
  if (!sequence.draft_record) {
    sequence.draft_record = std::make_shared<LookupRecord>();
  }
  auto& record = static_cast<LookupRecord&>(*sequence.draft_record);
  record.read(sequence.tokens, sequence.prompt_length);
  return record;
}

}  // namespace

void LookupDrafter::estimate(Sequence& sequence, std::span<double> chances) {
  const LookupRecord& record = updated_record(sequence);
  std::int64_t length = record.match().length;
  for (double& chance : chances) {
    chance = length > 0 ? record.chance_after(length++) : 0;
  }
}

void LookupDrafter::draft(std::span<const Order> orders) {
  for (const auto [sequence, count] : orders) {
    const std::int64_t next = updated_record(*sequence).match().next;
    // A match that runs into the end of the text goes on in the drafts, as a repetition does.
    for (std::int64_t index = 0; index < count; ++index) {
      sequence->drafts.push_back(sequence->token_at(next + index));
    }
  }
}

}  // namespace treadle::engine
