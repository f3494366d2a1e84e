// What a checkpoint says about generating, and how a request's options override it.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "engine/generation/sampling.h"
#include "text/json.h"

namespace treadle::engine {

class Checkpoint;

/// What ends a request before its length does.
struct Stops {
  std::vector<std::string> strings;
  std::vector<std::int32_t> tokens;  ///< Sorted.
};

/// Each setting by which transformers' generate() would give other tokens is applied or refused. A
/// refusal comes with the request that it concerns, so that the model still loads and gives logits.
class GenerationConfig {
 public:
  /// From all the files that have a say.
  static GenerationConfig read(Checkpoint& checkpoint, const std::optional<Tokenizer>& tokenizer);

  /// Takes in a generation_config.json, or the config.json of a checkpoint that has none.
  void read_settings(const Json& file);
  /// Adds the end tokens of a config.json or generation_config.json.
  void read_end_ids(const Json& file);
  /// Adds the end token that a tokenizer_config.json or special_tokens_map.json spells out.
  void read_end_token(const Json& file, const Tokenizer& tokenizer);

  /// These check `options`, and fill in what they leave out, apart from the seed.
  Sampling sampling(const GenerateOptions& options, std::int64_t prompt_length,
                    std::int64_t vocabulary) const;
  Stops stops(const GenerateOptions& options, std::int64_t vocabulary) const;
  /// Refuses the settings that matter only at some lengths. `max_length` includes the prompt.
  void check_lengths(std::int64_t prompt_length, std::int64_t max_length) const;

 private:
  void read_cache_window(const Json& config);
  void read_bias(const Json& file);
  void find_unsupported(const Json& file);
  std::vector<TokenBias> bias(const GenerateOptions& options, std::int64_t prompt_length,
                              std::int64_t vocabulary) const;

  Sampling defaults_;
  std::map<std::int32_t, float> bias_;
  std::vector<std::int32_t> banned_at_first_;
  /// No end token is chosen before the sequence, or its output, has so many tokens.
  std::int64_t min_length_ = 0;
  std::optional<std::int64_t> min_new_tokens_;
  std::vector<std::string> stop_strings_;
  std::vector<std::int32_t> end_tokens_;
  /// Where a setting stands that rules out requests which take the likeliest token, or which draw.
  std::optional<std::string> refuses_greedy_;
  std::optional<std::string> refuses_draws_;
  /// It forces the token after a prompt of one token.
  std::optional<Json> forced_start_;
  /// A `sliding_window` that the model's layers do not have.
  std::optional<Json> cache_window_;
};

}  // namespace treadle::engine
