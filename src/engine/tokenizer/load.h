// A checkpoint's tokenizer, as transformers' AutoTokenizer puts it together from several files.
#pragma once

#include <optional>

#include "engine/template/chat_template.h"
#include "text/json.h"
#include "treadle/tokenizer.h"

namespace treadle::engine {

class ModelSource;

struct CheckpointTokenizer {
  /// Nothing if the model has no tokenizer.json.
  std::optional<Tokenizer> tokenizer;
  NamedTokens named_tokens;
};

/// Reads tokenizer.json, tokenizer_config.json, special_tokens_map.json and added_tokens.json. Each
/// key that changes ids or decoded text is applied or refused. `model_config` is config.json.
/// With `lowercase`, text is lower-cased before any other normalizer runs.
CheckpointTokenizer load_tokenizer(ModelSource& source, const Json& model_config,
                                   bool lowercase = false);

}  // namespace treadle::engine
