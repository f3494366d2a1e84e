// The engine's sizes and habits on a device. Nothing else in the engine asks what kind it is.
#pragma once

#include <cstdint>
#include <optional>

#include "engine/buckets.h"
#include "treadle/model.h"

namespace treadle::engine {

struct Profile {
  /// For a device that runs each call at once, at no cost for a new shape, in ordinary memory.
  static Profile host();
  /// For a device with a queue of its own, whose kernels are compiled for their shapes.
  static Profile accelerator();
  /// One of the two, with the sizes that `options` give. Checks them.
  static Profile choose(const DeviceInfo& device, const ModelOptions& options);

  /// The type of activations, given that of the stored weights.
  DType activation_type(DType stored) const;
  /// The type of the K/V cache. Fails if it cannot serve such activations.
  DType cache_type(DType activations) const;
  /// The most rows of logits in a step: one for each sequence, and room for drafts.
  std::int64_t max_rows() const;
  /// What a step's rows are padded to, with `pads_shapes`.
  Buckets row_buckets() const;

  /// If not given: the weights' 16-bit type, or f16.
  std::optional<DType> dtype;
  /// If not given: that of activations.
  std::optional<DType> cache_dtype;
  /// Whether steps are padded to a finite set of shapes, each of which is recorded as a graph.
  bool pads_shapes = false;
  /// Whether a step is queued before the results of the one before it are read.
  bool overlaps_steps = false;
  /// Whether memory costs nothing until it is touched. All layers of a page then lie together.
  bool commits_on_touch = false;

  std::int64_t page_size = 0;
  std::int64_t max_batch = 0;
  std::int64_t max_step_tokens = 0;
  /// For one sequence in one step; 0 without drafts.
  std::int64_t max_drafts = 0;
  /// The most tokens in an encoder's batch, unless one text alone has more.
  std::int64_t encoder_batch_tokens = 0;
  /// A decode step reads shared prefixes once if that spares it the reading of so many tokens. 0 is
  /// for a device whose attention gains nothing by it.
  std::int64_t min_shared_tokens = 0;
  /// The share of free memory that the K/V cache takes by default.
  double cache_share = 0;
  /// Prefixes that no request holds give way to new tokens beyond this, though pages are unused.
  std::int64_t idle_prefix_tokens = 0;
  /// For snapshots of recurrent states, beside those of a full batch.
  std::int64_t snapshot_bytes = 0;
  /// See ModelOptions::batch_invariant.
  bool batch_invariant = false;
  /// What one more token adds to a step, as a share of the time to read 16-bit weights once.
  double token_cost = 0;
  /// The bytes of weights that could be read in the time that a layer's launches take, and in the
  /// time between two steps that do not overlap.
  std::int64_t layer_cost_bytes = 0;
  std::int64_t pause_cost_bytes = 0;
};

}  // namespace treadle::engine
