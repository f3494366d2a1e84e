// From a GGUF file's keys and tensors to the model that they describe.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "engine/checkpoint/stored_tensors.h"
#include "engine/gguf/model_files.h"
#include "engine/models/description.h"

namespace treadle::engine::gguf {

/// The config.json of the same model. Each key of the architecture is applied, known to be
/// harmless, or refused.
Json translate_config(const ModelFiles& files);

/// How a model takes one of its tensors.
struct TensorUse {
  /// With any axes of size 1 that the file leaves out.
  std::vector<std::int64_t> shape;
  PairedRows paired;
};

/// The modules that an embedder's pooled rows pass in turn, if it has them.
inline constexpr std::string_view kProjections[] = {"dense_2", "dense_3"};

struct Layout {
  /// With the file's names for its modules.
  ModelDescription model;
  std::map<std::string, TensorUse> tensors;
  /// Of the modules that are quantised.
  std::map<std::string, WeightFormat> formats;
  /// By name, the tensors that the model takes in another form than the file has them in.
  std::map<std::string, std::function<StoredTensor(const StoredTensors&)>> derived;
};

/// `config` is translate_config()'s. Fails, naming the tensor, if one is missing, has the wrong
/// shape or type, or has no use.
Layout lay_out(const Json& config, ModelFiles& files);

}  // namespace treadle::engine::gguf
