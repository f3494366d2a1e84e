#include "backends/cuda/attention/config.h"

#include <algorithm>

#include "backends/cuda/attention/choosers.h"
#include "backends/cuda/attention/run_map.h"
#include "core/fail.h"
#include "core/integers.h"

namespace treadle::backend::cuda {
namespace {

using Keys = AttentionSpec::Keys;

bool keys_suit_tma(const AttentionSpec& spec) {
  const auto suits = [&](HeadsLayout layout, HeadsLayout first, std::int64_t pages) {
    layout = in_map_elements(spec.kv_format.dtype, layout);
    first = in_map_elements(spec.kv_format.dtype, first);
    switch (spec.keys) {
      case Keys::dense:
        return suits_tma(layout, spec.batch, spec.max_kv_len, spec.kv_heads);
      case Keys::packed:
        return suits_tma(layout, 1, spec.kv_tokens, spec.kv_heads);
      default:
        return suits_tma(layout, pages, spec.page_size, spec.kv_heads) &&
               (spec.kv.size() == 1 || shares_map(first, layout, pages, spec.page_size));
    }
  };
  const KvLayout& first = spec.kv.front();
  // A swizzled box is made of whole groups of 8 rows.
  return spec.max_kv_len > 0 && spec.page_size % 8 == 0 &&
         std::all_of(spec.kv.begin(), spec.kv.end(), [&](const KvLayout& source) {
           return suits(source.k, first.k, source.pages) && suits(source.v, first.v, source.pages);
         });
}

enum class Family { portable, hopper, wide };

Family choose_family(const AttentionSpec& spec, const GpuInfo& gpu) {
  if (!gpu.has_wgmma() || !is_aligned(spec) || spec.dtype == DType::f32 ||
      spec.kv_format.dtype != spec.dtype || spec.forced().text("family") == "portable") {
    return Family::portable;
  }
  // Wider values leave no registers for a block's own sums, and a staged mask is added earlier.
  if (spec.batch_invariant() && (spec.value_dim > 128 || spec.mask)) {
    return Family::portable;
  }
  if (spec.value_dim > kWidestSlice) {
    return gathers(spec) ? Family::portable : Family::wide;
  }
  const bool suits = spec.head_dim <= kWidestSlice && query_rows_suit_tma(spec, spec.q);
  return suits ? Family::hopper : Family::portable;
}

/// The longest query length that goes to the decode kernel.
int choose_decode_q_len(const AttentionSpec& spec, const GpuInfo& gpu, Family family) {
  if (family != Family::wide && !decode_fits(spec, gpu)) {
    return 0;
  }
  const std::optional<std::string_view> route = spec.forced().text("route");
  if (route == "prefill" || route == "decode") {
    return route == "decode" ? static_cast<int>(spec.max_q_len) : 0;
  }
  // The decode kernel reads the keys again for each tile of rows, though mostly from L2. That pays
  // for two tiles, or for as long as a prefill kernel that does not split keys would leave most of
  // the GPU idle.
  const int tile_rows = family == Family::wide ? WideLayout::kRows : kDecodeRows;
  const std::int64_t rows = spec.max_q_len * head_ratio(spec);
  const std::int64_t row_tiles = spec.batch * spec.kv_heads * ceil_div(rows, tile_rows);
  if (spec.max_q_len == 1 || rows <= 2 * tile_rows ||
      (family != Family::hopper && row_tiles <= gpu.multiprocessors &&
       spec.max_kv_len >= 16 * spec.max_q_len)) {
    return static_cast<int>(spec.max_q_len);
  }
  const bool may_mix = spec.keys == Keys::paged && spec.packed_queries && spec.batch > 1 &&
                       spec.q_tokens < spec.batch * spec.max_q_len;
  return may_mix ? std::max(tile_rows / head_ratio(spec), 1) : 0;
}

}  // namespace

void require(bool condition, const char* problem) {
  if (!condition) {
    fail_unsupported("attention: the forced config cannot serve this call: {}", problem);
  }
}

int invariant_block_keys(const AttentionSpec& spec) {
  if (spec.dtype == DType::f32) {
    return larger_dim(spec) > 128 ? 16 : 32;
  }
  return larger_dim(spec) > kWidestSlice ? 32 : 64;
}

RowBytes shared_row_bytes(const AttentionSpec& spec) {
  const auto kv_bytes = static_cast<int>(size_of(shared_kv_dtype(spec)));
  return {swizzled_row_bytes(spec.head_dim, static_cast<int>(size_of(spec.dtype))),
          swizzled_row_bytes(spec.head_dim, kv_bytes),
          swizzled_row_bytes(spec.value_dim, kv_bytes)};
}

bool is_aligned(const AttentionSpec& spec) {
  const auto rows_are_aligned = [&](const HeadsLayout& layout, DType dtype, int width) {
    const std::int64_t unit = 16 / size_of(dtype);
    return layout.alignment == 16 && width % unit == 0 && layout.outer_stride % unit == 0 &&
           layout.token_stride % unit == 0 && layout.head_stride % unit == 0;
  };
  const auto source_is_aligned = [&](const KvLayout& source) {
    return rows_are_aligned(source.k, spec.kv_format.dtype, spec.head_dim) &&
           rows_are_aligned(source.v, spec.kv_format.dtype, spec.value_dim);
  };
  return rows_are_aligned(spec.q, spec.dtype, spec.head_dim) &&
         rows_are_aligned(spec.out, spec.dtype, spec.value_dim) &&
         std::all_of(spec.kv.begin(), spec.kv.end(), source_is_aligned);
}

bool query_rows_suit_tma(const AttentionSpec& spec, const HeadsLayout& layout) {
  return spec.packed_queries ? suits_tma(layout, 1, spec.q_tokens, spec.heads)
                             : suits_tma(layout, spec.batch, spec.max_q_len, spec.heads);
}

bool gathers(const AttentionSpec& spec) {
  return spec.forced().integer_or("gather", 0) != 0 || !keys_suit_tma(spec);
}

bool is_scale_foldable(const AttentionSpec& spec) {
  const float scale = spec.scores.scale;
  return spec.kv_format.dtype != DType::e4m3 &&
         (spec.scores.has_bias() ? scale >= 0x1p-10F && scale <= 0x1p10F : scale > 0);
}

bool needs_value_slices(const AttentionSpec& spec, const GpuInfo& gpu) {
  return spec.value_dim > kWidestSlice && choose_family(spec, gpu) != Family::wide;
}

AttentionConfig choose_config(const AttentionSpec& spec, const GpuInfo& gpu) {
  const bool lengths_are_exact = spec.keys != Keys::paged;
  if (spec.q_tokens > kLongestSequence ||
      (lengths_are_exact && std::max(spec.max_kv_len, spec.kv_tokens) > kLongestSequence)) {
    fail_unsupported("attention: CUDA takes fewer than 2^30 tokens, got {} queries and {} keys",
                     spec.q_tokens, std::max(spec.max_kv_len, spec.kv_tokens));
  }
  AttentionConfig config;
  config.aligned = is_aligned(spec);
  Family family = choose_family(spec, gpu);
  config.mask = choose_mask(spec, family == Family::hopper);
  if (family == Family::hopper && config.mask.form == MaskForm::direct) {
    family = Family::portable;
  }
  const int decode_q_len = choose_decode_q_len(spec, gpu, family);
  if (decode_q_len > 0) {
    if (family == Family::wide) {
      config.decode = choose_wide_decode(spec, gpu, decode_q_len);
    } else {
      config.decode = choose_decode(spec, gpu, decode_q_len);
      config.prefix = choose_prefix(spec, gpu, family == Family::hopper);
    }
    // Masks come with dense queries, all of which are then the decode kernel's.
    config.mask = {spec.mask ? MaskForm::direct : MaskForm::none};
  }
  // A decode kernel that runs alone also answers for sequences that break the bound.
  config.decode_q_len = decode_q_len == spec.max_q_len ? INT32_MAX : decode_q_len;
  if (decode_q_len < spec.max_q_len) {
    require(family != Family::portable || spec.forced().text("family") != "hopper",
            "the Hopper kernel needs that GPU, 16-bit types, aligned rows and a mask that can be "
            "copied");
    if (family == Family::hopper) {
      config.hopper = choose_hopper(spec, gpu);
    } else if (family == Family::wide) {
      config.wide = choose_wide_prefill(spec, gpu);
    } else {
      config.portable = choose_portable(spec, gpu, config.mask.form);
    }
  }
  if (spec.rotation) {
    config.rotated_before =
        config.hopper ? 2 - int{config.hopper->rotate_queries} - int{config.hopper->rotate_keys}
                      : 2;
  }
  return config;
}

}  // namespace treadle::backend::cuda
