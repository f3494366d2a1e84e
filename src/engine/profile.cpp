#include "engine/profile.h"

#include <algorithm>
#include <limits>

#include "core/fail.h"

namespace treadle::engine {
namespace {

void check_size(const char* name, std::int64_t value, std::int64_t max) {
  if (value < 0 || value > max) {
    fail_invalid("{} must be from 0 to {}, but is {}", name, max, value);
  }
}

}  // namespace

Profile Profile::host() {
  return {.dtype = DType::f32,
          .commits_on_touch = true,
          .page_size = 32,
          .max_batch = 64,
          .max_step_tokens = 512,
          .encoder_batch_tokens = 1024,
          .cache_share = 0.5,
          .idle_prefix_tokens = 2048,
          .snapshot_bytes = std::int64_t{1} << 30,
          .token_cost = 0.12};
}

Profile Profile::accelerator() {
  return {.pads_shapes = true,
          .overlaps_steps = true,
          .page_size = 64,
          .max_batch = 256,
          .max_step_tokens = 2048,
          .encoder_batch_tokens = 32768,
          .cache_share = 0.8,
          .idle_prefix_tokens = std::numeric_limits<std::int64_t>::max(),
          .snapshot_bytes = std::int64_t{4} << 30,
          .token_cost = 0.004,
          .layer_cost_bytes = 40'000'000,
          .pause_cost_bytes = 300'000'000};
}

Profile Profile::choose(const DeviceInfo& device, const ModelOptions& options) {
  constexpr std::int64_t kMaxTokens = std::numeric_limits<std::int32_t>::max();
  check_size("max_context", options.max_context, kMaxTokens);
  check_size("cache_tokens", options.cache_tokens, kMaxTokens);
  check_size("max_batch", options.max_batch, 4096);
  check_size("max_step_tokens", options.max_step_tokens, 1 << 20);
  check_size("max_drafts", options.max_drafts, 63);
  if (options.max_drafts > 0 && options.draft.empty()) {
    fail_invalid("max_drafts has no effect without draft, which says where drafts come from");
  }

  Profile profile = device.kind == DeviceKind::cpu ? host() : accelerator();
  profile.batch_invariant = options.batch_invariant;
  if (device.kind == DeviceKind::cuda && !options.batch_invariant) {
    profile.min_shared_tokens = 16384;
  }
  if (device.kind == DeviceKind::metal) {
    if (options.batch_invariant) {
      fail_unsupported("batch_invariant cannot be kept on {}; use the CPU", device.name);
    }
    // Its memory is the host's too, and one buffer may be limited to half of that.
    profile.cache_share = host().cache_share;
    // It has far less arithmetic for each byte that it reads.
    profile.token_cost = host().token_cost / 2;
  }
  if (options.dtype) {
    if (!is_floating(*options.dtype)) {
      fail_invalid("a model's dtype must be f32, f16 or bf16, but is {}",
                   to_string(*options.dtype));
    }
    profile.dtype = options.dtype;
  }
  profile.cache_dtype = options.cache_dtype;
  if (options.max_batch > 0) {
    profile.max_batch = options.max_batch;
    profile.max_step_tokens = std::max(profile.max_step_tokens, options.max_batch);
  }
  if (options.max_step_tokens > 0) {
    profile.max_step_tokens = options.max_step_tokens;
    profile.encoder_batch_tokens = options.max_step_tokens;
    profile.max_batch = std::min(profile.max_batch, options.max_step_tokens);
  }
  if (!options.draft.empty()) {
    // On a GPU, attention's kernel for decoding takes up to 8 tokens of a usual model's sequence.
    const std::int64_t usual = profile.pads_shapes ? 7 : 15;
    profile.max_drafts = options.max_drafts > 0 ? options.max_drafts : usual;
  }
  return profile;
}

std::int64_t Profile::max_rows() const {
  // With more rows than this, a step has no time to spare for drafts.
  const std::int64_t busy = (pads_shapes ? accelerator() : host()).max_batch;
  return std::max(max_batch, std::min({max_batch * (1 + max_drafts), busy, max_step_tokens}));
}

Buckets Profile::row_buckets() const {
  return {{1, 2, 4, 8, 16, 24, 32, 48, 64}, 32, max_rows()};
}

DType Profile::activation_type(DType stored) const {
  return dtype.value_or(stored == DType::f32 ? DType::f16 : stored);
}

DType Profile::cache_type(DType activations) const {
  const DType cache = cache_dtype.value_or(activations);
  const bool is_wide = activations == DType::f32;
  if (cache != activations && cache != DType::e4m3 && !(is_wide && is_floating(cache))) {
    fail_invalid("under {0} activations the cache's dtype must be {0}{1} or fp8, but is {2}",
                 to_string(activations), is_wide ? ", f16, bf16" : "", to_string(cache));
  }
  return cache;
}

}  // namespace treadle::engine
