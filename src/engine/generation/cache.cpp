#include "engine/generation/cache.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <numeric>
#include <utility>

#include "core/integers.h"
#include "engine/generation/decoder.h"
#include "engine/profile.h"

namespace treadle::engine {
namespace {

/// Cuts one block of memory into the pools of some layers.
class PoolMaker {
 public:
  PoolMaker(const CacheSize::Part& size, DType dtype, const Profile& profile, Device device)
      : memory_(Tensor::empty({size.pages, size.page_bytes / size_of(dtype)}, dtype, device)),
        profile_(profile) {}

  Tensor take(const AttentionDescription& mixer) {
    const std::int64_t pages = memory_.size(0);
    const std::int64_t page_size = profile_.page_size;
    const std::int64_t first = std::exchange(used_, used_ + page_size * mixer.kv_width());
    if (!profile_.commits_on_touch) {
      return memory_.reshape({-1})
          .slice(0, pages * first, pages * used_)
          .reshape({pages, page_size, mixer.kv_heads, mixer.head_dim});
    }
    // The first pages are the first bytes, so only what is used becomes resident, even in huge
    // pages. Within a page, each head's keys are one run.
    return memory_.slice(1, first, used_)
        .reshape({pages, mixer.kv_heads, page_size, mixer.head_dim})
        .transpose(1, 2);
  }

 private:
  Tensor memory_;
  const Profile& profile_;
  std::int64_t used_ = 0;  ///< Of each page's elements.
};

/// The shapes of a delta net's two states, for so many slots.
std::array<Dims, 2> state_shapes(const DeltaNetDescription& net, std::int64_t slots) {
  return {Dims{slots, net.value_heads, net.key_dim, net.value_dim},
          Dims{slots, net.taps - 1, net.channels()}};
}

std::int64_t floats_in_slot(const Dims& shape) {
  return std::reduce(shape.begin() + 1, shape.end(), std::int64_t{1}, std::multiplies());
}

/// Gives `layers` their states, and takes those from `free_bytes`. Nothing if they need none.
std::optional<StatePool> allocate_states(const Backbone& backbone, const Profile& profile,
                                         std::vector<LayerPages>& layers,
                                         std::int64_t& free_bytes) {
  constexpr std::int64_t kAlignedFloats = 64;
  constexpr std::int64_t kMaxSnapshots = 1024;
  const ModelDescription& model = backbone.description();
  std::int64_t floats = 0;
  for (const LayerDescription& layer : model.layers) {
    if (layer.mixer.delta_net) {
      for (const Dims& shape : state_shapes(*layer.mixer.delta_net, 1)) {
        floats += round_up(floats_in_slot(shape), kAlignedFloats);
      }
    }
  }
  if (floats == 0) {
    return std::nullopt;
  }
  // States may take half of what the cache would.
  const std::int64_t slot_bytes = floats * size_of(DType::f32);
  const auto share =
      static_cast<std::int64_t>(static_cast<double>(free_bytes) * profile.cache_share / 2);
  const std::int64_t snapshots = std::min(profile.snapshot_bytes / slot_bytes, kMaxSnapshots);
  // A sequence with drafts has a second state to go back to.
  const std::int64_t sequences = profile.max_batch * (profile.max_drafts > 0 ? 2 : 1);
  const std::int64_t slots = std::clamp<std::int64_t>(share / slot_bytes, 1, sequences + snapshots);
  const Tensor memory = Tensor::empty({slots, floats}, DType::f32, backbone.device());
  free_bytes = std::max<std::int64_t>(free_bytes - slots * slot_bytes, 0);

  std::int64_t used = 0;
  const auto take_state = [&](const Dims& shape) {
    const std::int64_t size = floats_in_slot(shape);
    const std::int64_t first = std::exchange(used, used + round_up(size, kAlignedFloats));
    return memory.slice(1, first, first + size).reshape(shape);
  };
  for (std::size_t index = 0; index < layers.size(); ++index) {
    if (const auto& net = model.layers[index].mixer.delta_net) {
      const auto [recurrent, recent] = state_shapes(*net, slots);
      layers[index].recurrent = take_state(recurrent);
      layers[index].recent = take_state(recent);
    }
  }
  return StatePool(memory, slots, snapshots);
}

}  // namespace

Cache Cache::allocate(const Decoder& decoder, const Profile& profile, std::int64_t tokens,
                      std::int64_t max_context) {
  const ModelDescription& model = decoder.backbone.description();
  const DType dtype = decoder.cache_format.dtype;
  std::int64_t free_bytes = std::max<std::int64_t>(
      decoder.backbone.device().free_memory_bytes() - decoder.mapped_bytes, 0);
  std::vector<LayerPages> layers(model.layers.size());
  std::optional<StatePool> states = allocate_states(decoder.backbone, profile, layers, free_bytes);
  const CacheSize size(decoder, profile, tokens, max_context, free_bytes);
  PoolMaker whole(size.whole, dtype, profile, decoder.backbone.device());
  PoolMaker sliding(size.sliding, dtype, profile, decoder.backbone.device());
  for (std::size_t index = 0; index < layers.size(); ++index) {
    if (const AttentionDescription& mixer = model.layers[index].mixer; mixer.has_pages()) {
      layers[index].slides = size.slides[index];
      PoolMaker& pools = size.slides[index] ? sliding : whole;
      layers[index].keys = pools.take(mixer);
      layers[index].values = mixer.latent ? Tensor() : pools.take(mixer);
      layers[index].k_scale = decoder.cache_format.scales[index].keys;
      layers[index].v_scale = decoder.cache_format.scales[index].values;
    }
  }
  const std::int64_t idle_pages = profile.idle_prefix_tokens / profile.page_size;
  std::optional<WindowPages> window;
  if (size.window) {
    // A prefix is of use only with the whole window at its end.
    window.emplace(PageAllocator(size.sliding.pages,
                                 std::max(idle_pages, size.window->most_pages(profile.page_size))),
                   *size.window);
  }
  // Pages that no layer has cost no memory, and only stand for the prefixes.
  const std::int64_t idle_whole_pages = size.whole.page_bytes > 0 ? idle_pages : size.whole.pages;
  return {std::move(layers),
          PageAllocator(size.whole.pages, idle_whole_pages),
          profile.page_size,
          std::move(states),
          std::move(window),
          static_cast<double>(size.sliding.page_bytes) /
              static_cast<double>(size.sliding.page_bytes + size.whole.page_bytes)};
}

Cache::Cache(std::vector<LayerPages> layers, PageAllocator pages, std::int64_t page_size,
             std::optional<StatePool> states, std::optional<WindowPages> window,
             double window_share)
    : layers_(std::move(layers)),
      pages_(std::move(pages)),
      page_size_(page_size),
      states_(std::move(states)),
      window_(std::move(window)),
      window_share_(window_share) {}

std::int64_t Cache::free_tokens() const {
  const auto held_in = [](const PageAllocator& pages) {
    return static_cast<double>(pages.capacity() - pages.available());
  };
  const double held =
      std::lerp(held_in(pages_), window_ ? held_in(window_->allocator()) : 0.0, window_share_);
  return capacity_tokens() - std::llround(held * static_cast<double>(page_size_));
}

/// A sequence can go on from a prefix only with the window at its end, and with a snapshot of any
/// states. Drops the last of `prefixes` until that holds, and gives the window's pages.
WindowHolding Cache::shorten_to_resumable(std::vector<PrefixId>& prefixes) {
  while (true) {
    while (states_ && !prefixes.empty() && !states_->has_snapshot(prefixes.back())) {
      prefixes.pop_back();
    }
    WindowHolding in_window = window_ ? window_->find(prefixes) : WindowHolding();
    if (!window_ || in_window.pages.size() == prefixes.size()) {
      return in_window;
    }
    prefixes.resize(in_window.pages.size());
  }
}

bool Cache::share(Holding& holding, std::span<const std::int32_t> tokens,
                  std::int64_t spare_pages) {
  // The last token is always computed, since its logits are not cached.
  const std::int64_t shareable =
      holding.root && holding.borrows ? (std::ssize(tokens) - 1) / page_size_ : 0;
  const PrefixId root = holding.root.value_or(kEmptyPrefix);
  std::vector<std::int32_t> found;
  std::vector<PrefixId> prefixes;
  while (std::ssize(found) < shareable) {
    const std::int32_t page =
        pages_.find(found.empty() ? root : prefixes.back(), page_of(tokens, std::ssize(found)));
    if (page < 0) {
      break;
    }
    found.push_back(page);
    prefixes.push_back(pages_.prefix_of(page));
  }
  const std::int64_t common = std::ssize(found) * page_size_;
  WindowHolding in_window = shorten_to_resumable(prefixes);
  found.resize(prefixes.size());
  const PrefixId prefix = found.empty() ? root : prefixes.back();
  const std::int64_t needed =
      ceil_div(std::ssize(tokens), page_size_) -
      std::ranges::count_if(found, [&](std::int32_t page) { return pages_.is_held(page); });
  if (needed + spare_pages > pages_.available() || (states_ && !states_->has_room()) ||
      (window_ && !window_->has_room(in_window, std::ssize(tokens), spare_pages))) {
    return false;
  }
  if (states_) {
    // A chat's next turn often differs from this prompt in the last few tokens, which open the
    // answer.
    constexpr std::int64_t kOpeningTokens = 8;
    states_->start(holding.state, found.empty() ? std::nullopt : std::optional(prefix));
    holding.state.prompt = std::ssize(tokens);
    if (holding.root) {
      holding.state.stops = {common,
                             (std::ssize(tokens) - kOpeningTokens) / page_size_ * page_size_};
    }
  }

  for (const std::int32_t page : found) {
    pages_.hold(page);
  }
  if (window_) {
    window_->hold(in_window);
    holding.window = std::move(in_window);
  }
  holding.prefix = prefix;
  holding.published_pages = std::ssize(found);
  holding.tokens = holding.published_pages * page_size_;
  holding.has_borrowed = !found.empty();
  holding.pages = std::move(found);
  return reserve(holding, std::ssize(tokens));
}

std::int64_t Cache::step_limit(const Holding& holding) const {
  std::int64_t limit = std::numeric_limits<std::int64_t>::max();
  for (const std::int64_t stop : holding.state.stops) {
    if (stop > holding.tokens) {
      limit = std::min(limit, stop - holding.tokens);
    }
  }
  return limit;
}

bool Cache::reserve(Holding& holding, std::int64_t length) {
  while (std::ssize(holding.pages) * page_size_ < length) {
    if (pages_.available() == 0) {
      return false;
    }
    holding.pages.push_back(pages_.allocate());
  }
  return !window_ ||
         window_->advance(holding.window, holding.before_guesses.value_or(holding.tokens), length);
}

// A page may be shared as soon as its tokens are scheduled: in each layer, a step writes all its
// K/V before it reads any.
void Cache::append(Holding& holding, std::int64_t count, std::span<const std::int32_t> known) {
  holding.tokens += count;
  if (states_ && holding.root) {
    states_->settle(holding.state);
    if (count > 0 && holding.tokens % page_size_ == 0) {
      states_->reach(holding.state, holding.tokens);
    }
  }
  const std::int64_t full_pages =
      holding.root ? std::min<std::int64_t>(holding.tokens, std::ssize(known)) / page_size_ : 0;
  for (auto& index = holding.published_pages; index < full_pages; ++index) {
    holding.prefix = pages_.publish(holding.pages[index], holding.prefix, page_of(known, index));
    if (window_) {
      window_->publish(holding.window, index, holding.prefix);
    }
    if (auto& snapshot = holding.state.pending;
        snapshot && snapshot->tokens == (index + 1) * page_size_) {
      snapshot->prefix = holding.prefix;
    }
  }
}

std::int64_t Cache::guess_limit(const Holding& holding) const {
  return states_ ? page_size_ - holding.tokens % page_size_ : capacity_tokens();
}

bool Cache::begin_guesses(Holding& holding) {
  if (states_) {
    if (!states_->has_room()) {
      return false;
    }
    states_->save(holding.state);
  }
  holding.before_guesses = holding.tokens;
  return true;
}

// K/V needs nothing: it is not read beyond a sequence's length, and is written again from there.
void Cache::take_back(Holding& holding, std::int64_t tokens) {
  const std::optional<std::int64_t> before = std::exchange(holding.before_guesses, std::nullopt);
  if (!before) {
    return;
  }
  if (!states_) {
    holding.tokens = std::min(holding.tokens, tokens);
    return;
  }
  if (tokens < holding.tokens) {
    holding.tokens = *before;
    states_->restore(holding.state, *before);
  }
  states_->drop_saved(holding.state);
}

void Cache::release(Holding& holding) {
  if (states_) {
    states_->settle(holding.state);
    states_->release(holding.state);
  }
  // Last page first, so that a prefix loses its end before its start.
  while (!holding.pages.empty()) {
    pages_.release(holding.pages.back());
    holding.pages.pop_back();
  }
  if (window_) {
    window_->release(holding.window);
  }
  holding.tokens = 0;
  holding.before_guesses.reset();
}

void Cache::roll_back(Holding& holding) {
  for (const std::int32_t page : holding.pages) {
    pages_.withdraw(page);
  }
  if (states_) {
    states_->release(holding.state);
  }
  if (window_) {
    window_->withdraw(holding.window);
  }
  release(holding);
}

void Cache::clear() {
  pages_.clear();
  if (window_) {
    window_->clear();
  }
  if (states_) {
    states_->clear();
  }
}

}  // namespace treadle::engine
