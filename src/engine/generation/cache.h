// The K/V cache: its pages in every layer, any recurrent states, and which sequence holds which.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "engine/generation/cache_size.h"
#include "engine/generation/page_allocator.h"
#include "engine/generation/state_pool.h"
#include "engine/generation/window_pages.h"
#include "engine/models/backbone.h"

namespace treadle::engine {

/// One sequence's part of the cache.
struct Holding {
  // The owner sets these.
  /// Sequences with the same root share the pages of a common prefix. Without one, none are shared.
  std::optional<PrefixId> root = kEmptyPrefix;
  /// Whether it may start from pages that others computed. Its own are offered to them either way.
  bool borrows = true;

  // The cache sets these.
  std::vector<std::int32_t> pages;
  WindowHolding window;
  std::int64_t tokens = 0;  ///< Those whose K/V is there once all steps so far have run.
  /// What `tokens` was when the guesses began, if some may yet be taken back.
  std::optional<std::int64_t> before_guesses;
  bool has_borrowed = false;
  std::int64_t published_pages = 0;
  PrefixId prefix = kEmptyPrefix;  ///< Of the published pages.
  StateHolding state;
};

/// A page's number names it in every layer that keeps all its tokens. Those that slide have window
/// pages instead. The first kind also records the prefixes, and so is counted even in a model that
/// has no layer for it.
///
/// The cache only keeps the books: steps do the writing, in the order in which they were scheduled.
/// layers(), has_states() and has_window() are for any thread, the rest for one.
class Cache {
 public:
  /// Of the size that CacheSize gives. The memory is not touched.
  static Cache allocate(const Decoder& decoder, const Profile& profile, std::int64_t tokens,
                        std::int64_t max_context);
  /// `window_share` is the sliding layers' share of a token's bytes.
  Cache(std::vector<LayerPages> layers, PageAllocator pages, std::int64_t page_size,
        std::optional<StatePool> states = {}, std::optional<WindowPages> window = {},
        double window_share = 0);

  /// What the backbone appends to and attends over.
  std::span<const LayerPages> layers() const { return layers_; }
  /// Null unless the model has delta nets.
  StatePool* states() { return states_ ? &*states_ : nullptr; }
  std::int64_t page_size() const { return page_size_; }
  std::int64_t capacity_tokens() const { return pages_.capacity() * page_size_; }
  bool has_states() const { return states_.has_value(); }
  bool has_window() const { return window_.has_value(); }
  /// The capacity less what sequences hold. A page counts by its layers' share of a token's bytes.
  std::int64_t free_tokens() const;
  /// Where the K/V of a position lies among a holding's pages, as append_kv() takes it.
  std::int64_t slot(std::span<const std::int32_t> pages, std::int64_t position) const {
    return pages[position / page_size_] * page_size_ + position % page_size_;
  }

  /// Gives an empty holding room for `tokens`, sharing the pages of the longest prefix that is
  /// cached. False, with nothing changed, if that would not leave `spare_pages` free, or no state
  /// is.
  bool share(Holding& holding, std::span<const std::int32_t> tokens, std::int64_t spare_pages);
  /// How many more tokens one step may write, which is fewer where a snapshot is due.
  std::int64_t step_limit(const Holding& holding) const;
  /// Makes room for `length` tokens in all, or in sliding layers for the next step's. False if the
  /// pages run out.
  bool reserve(Holding& holding, std::int64_t length);
  /// Notes that a step will write `count` more tokens, and lets others share the pages that are
  /// then full. `known` are the sequence's tokens so far, which may lag behind those written.
  void append(Holding& holding, std::int64_t count, std::span<const std::int32_t> known);
  /// How many more tokens a step may write if some are to be taken back. With states, they stay
  /// within a page: no page that others can find is then written twice.
  std::int64_t guess_limit(const Holding& holding) const;
  /// Lets take_back() undo what the following steps write. False if there is no room for that.
  bool begin_guesses(Holding& holding);
  /// Ends the guesses, of which those beyond the first `tokens` were wrong. A state then goes back
  /// to where the guesses began, so the holding may be left with fewer tokens than that.
  void take_back(Holding& holding, std::int64_t tokens);
  /// Empties a holding. Its full pages can still be shared until they are needed for other tokens.
  void release(Holding& holding);
  /// The same, but as if its tokens had never been computed: nobody will find its pages again.
  void roll_back(Holding& holding);
  /// Forgets every prefix. No page may be held.
  void clear();

 private:
  WindowHolding shorten_to_resumable(std::vector<PrefixId>& prefixes);
  std::span<const std::int32_t> page_of(std::span<const std::int32_t> tokens,
                                        std::int64_t index) const {
    return tokens.subspan(index * page_size_, page_size_);
  }

  std::vector<LayerPages> layers_;
  PageAllocator pages_;
  std::int64_t page_size_;
  std::optional<StatePool> states_;
  std::optional<WindowPages> window_;
  double window_share_;
};

}  // namespace treadle::engine
