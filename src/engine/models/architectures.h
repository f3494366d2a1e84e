// The architectures that the engine runs. Each is one file in architectures/.
#pragma once

#include "engine/models/description.h"
#include "text/json.h"

/// A config's model_type, and the function that describes such a model. Keys that the config lacks
/// take the defaults of transformers' class for that type.
#define TREADLE_ARCHITECTURES(ROW)              \
  ROW("llama", describe_llama)                  \
  ROW("mistral", describe_mistral)              \
  ROW("mixtral", describe_mixtral)              \
  ROW("qwen2", describe_qwen2)                  \
  ROW("qwen2_moe", describe_qwen2_moe)          \
  ROW("qwen3", describe_qwen3)                  \
  ROW("qwen3_moe", describe_qwen3_moe)          \
  ROW("qwen3_next", describe_qwen3_next)        \
  ROW("qwen3_5_text", describe_qwen3_5)         \
  ROW("qwen3_5_moe_text", describe_qwen3_5_moe) \
  ROW("gemma2", describe_gemma2)                \
  ROW("gemma3_text", describe_gemma3)           \
  ROW("gemma4_text", describe_gemma4)           \
  ROW("deepseek_v3", describe_deepseek_v3)      \
  ROW("gpt_oss", describe_gpt_oss)              \
  ROW("granite", describe_granite)              \
  ROW("granitemoe", describe_granite_moe)       \
  ROW("phi3", describe_phi3)                    \
  ROW("gpt2", describe_gpt2)                    \
  ROW("bert", describe_bert)                    \
  ROW("roberta", describe_roberta)              \
  ROW("xlm-roberta", describe_roberta)          \
  ROW("distilbert", describe_distilbert)        \
  ROW("mpnet", describe_mpnet)                  \
  ROW("modernbert", describe_modernbert)        \
  ROW("nomic_bert", describe_nomic_bert)        \
  ROW("gte", describe_gte)                      \
  ROW("new", describe_gte)

namespace treadle::engine {

#define TREADLE_DECLARE(model_type, describe) ModelDescription describe(const Json& config);
TREADLE_ARCHITECTURES(TREADLE_DECLARE)
#undef TREADLE_DECLARE

/// Describes the model of a config.json, or refuses by name whatever the engine does not run.
/// Of a multimodal model it describes the part that reads and writes text.
ModelDescription describe_model(const Json& config);

}  // namespace treadle::engine
