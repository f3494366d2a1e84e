// What BERT's relatives share with it.
#pragma once

#include <cstdint>
#include <string>
#include <utility>

#include "engine/models/description.h"
#include "text/json.h"

namespace treadle::engine {

/// What the layers' names start with, and the names of a layer's modules.
struct BertNames {
  const char* layers = "encoder.layer";
  const char* query = "attention.self.query";
  const char* key = "attention.self.key";
  const char* value = "attention.self.value";
  const char* output = "attention.output.dense";
  const char* mixer_norm = "attention.output.LayerNorm";
  const char* up = "intermediate.dense";
  const char* down = "output.dense";
  const char* feed_forward_norm = "output.LayerNorm";
};

/// The keys of BERT's config.
struct BertConfig {
  explicit BertConfig(const Json& config, std::int64_t usual_token_types = 2);

  NormDescription norm(std::string name) const {
    return {NormKind::layer, std::move(name), hidden, epsilon};
  }
  /// A model with its tables of tokens and token types, their norm, and no layers yet.
  ModelDescription start_model() const;
  /// The same, with a table of positions and BERT's layers.
  ModelDescription with_learned_positions(const Json& config, const BertNames& names) const;
  /// A reranker's head: a tanh layer, then the score.
  std::vector<DenseDescription> classifier(std::string first, std::string second) const;

  std::int64_t layers;
  std::int64_t hidden;
  std::int64_t width;  ///< Of the feed-forward network.
  std::int64_t heads;
  std::int64_t vocabulary;
  std::int64_t token_types;  ///< May be 0.
  Activation activation;
  float epsilon;
};

/// See InputDescription::padding_id.
void skip_positions(const Json& config, std::int64_t padding_id, ModelDescription& model);

}  // namespace treadle::engine
