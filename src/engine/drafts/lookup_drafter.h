// Drafts from a request's own text: what followed when the text last ended as it does now.
#pragma once

#include "engine/drafts/drafter.h"

namespace treadle::engine {

/// It checks its guess at every token, drafted or not. So it knows its chances without any cost to
/// the device, and apart for each length of match.
class LookupDrafter final : public Drafter {
 public:
  void estimate(Sequence& sequence, std::span<double> chances) override;
  void draft(std::span<const Order> orders) override;
};

}  // namespace treadle::engine
