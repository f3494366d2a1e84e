// The modules that a modules.json lists, each with a file of settings.
//
// sentence-transformers fails on a key that its Transformer or its Pooling does not know, so such a
// key comes from a later version, and is refused. In other files it passes over unknown keys.
#pragma once

#include <string_view>

#include "engine/embedding/pipeline.h"
#include "text/json.h"

namespace treadle::engine {

/// Takes the unembedding from a decoder. For a LogitScore module, its rows for the two answers
/// become the classifier.
void replace_unembedding(Checkpoint& checkpoint, const Json& modules, ModelDescription& model);

/// Expects `pipeline` to have the model's own width and most tokens, and narrows both.
void read_modules(Checkpoint& checkpoint, const Json& modules, bool reranks, Pipeline& pipeline);

/// Lowers the most tokens to the tokenizer's model_max_length.
void read_tokenizer_limit(Checkpoint& checkpoint, Pipeline& pipeline);

/// The last part of a dotted Python name. Refuses a class from outside `package`.
std::string_view python_class(const Json& path, std::string_view package);

}  // namespace treadle::engine
