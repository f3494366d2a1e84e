// Rotary position embeddings, from a config's settings to their frequencies.
#pragma once

#include <cstdint>
#include <string_view>

#include "engine/models/description.h"
#include "text/json.h"

namespace treadle::engine {

struct RopeSettings {
  /// Takes either of the forms that configs have. `positions` is max_position_embeddings.
  static RopeSettings read(const Json& config, std::int64_t positions, double usual_theta = 10000);

  /// For a config with settings for each of `layer_types`. In its older form, `theta_key` has the
  /// type's base, and `rope_scaling` counts only if the type `is_scaled`.
  static RopeSettings read_for(const Json& config, std::string_view layer_type,
                               std::string_view theta_key, double usual_theta, bool is_scaled);

  /// Refuses a type that the engine lacks.
  Rotation rotation(std::int64_t head_dim) const;

  std::string_view type;
  double theta = 0;
  /// The object that holds the type's own keys.
  Json parameters;
  /// By how much a scaling stretches the context that the model was first trained on.
  double factor = 1;
  double original_context = 0;
  std::int64_t max_context = 0;
  /// How much of a head turns.
  double share = 1;
};

}  // namespace treadle::engine
