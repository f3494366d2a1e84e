// What carries information between tokens: all of a layer's first block between its two products.
#pragma once

#include <memory>

#include "engine/models/scratch.h"

namespace treadle::engine {

struct MixerCall {
  std::int64_t tokens() const { return projected.size(0); }

  /// The first product's result, which the mixer may change.
  Tensor projected;
  /// What the second product takes.
  Tensor out;
  const BackboneInputs& inputs;
  /// Null without a cache.
  const LayerPages* pages;
  const BackboneState& state;
  Stream& stream;
};

class Mixer {
 public:
  virtual ~Mixer() = default;

  virtual ScratchWidths scratch_widths() const = 0;
  virtual void run(const MixerCall& call) const = 0;
};

std::shared_ptr<const Mixer> load_attention(const AttentionDescription& mixer, Weights& weights);
/// These two need a cache.
std::shared_ptr<const Mixer> load_latent_attention(const AttentionDescription& mixer,
                                                   Weights& weights);
std::shared_ptr<const Mixer> load_delta_net(const DeltaNetDescription& net, Weights& weights);

}  // namespace treadle::engine
