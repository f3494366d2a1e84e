// Undoing the changes that llama.cpp's converter makes to some small tensors.
#pragma once

#include <cstdint>

#include "engine/checkpoint/safetensors.h"

namespace treadle::engine::gguf {

// Each takes tensors from StoredTensors::load().

/// The same values, as f32.
StoredTensor widen(const StoredTensor& tensor);

/// A delta net's A_log, from its rates, which are -exp(A_log).
StoredTensor rates_as_logarithms(const StoredTensor& rates);

/// Each of `groups` runs of rows has two halves. Gives all the first halves, then all the second.
StoredTensor gather_halves(const StoredTensor& matrix, std::int64_t groups);

/// LatentDescription::expansion, from keys [heads, rank, key_dim] and values [heads, value_dim,
/// rank].
StoredTensor join_expansion(const StoredTensor& keys, const StoredTensor& values);

}  // namespace treadle::engine::gguf
