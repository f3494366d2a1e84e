// The layouts in which checkpoints differ from a description: stacked experts, transposed
// weights, and MLX's delta nets.
#pragma once

#include "engine/checkpoint/stored_tensors.h"
#include "engine/models/description.h"

namespace treadle::engine {

/// The same tensors, as views in which each module of the model has its own, with rows as outputs.
StoredTensors as_described(const StoredTensors& stored, const ModelDescription& model);

}  // namespace treadle::engine
