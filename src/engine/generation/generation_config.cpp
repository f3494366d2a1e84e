#include "engine/generation/generation_config.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <set>
#include <string_view>

#include "core/fail.h"
#include "engine/checkpoint/checkpoint.h"

namespace treadle::engine {
namespace {

constexpr std::int64_t kMaxId = std::numeric_limits<std::int32_t>::max();
constexpr float kBanned = -std::numeric_limits<float>::infinity();
// Below this a draw is the likeliest token anyway, and logits over the temperature could overflow.
constexpr float kLowestTemperature = 1e-6F;
// Penalties and biases within this cannot make a logit overflow.
constexpr float kLargestPenalty = 1e9F;
// transformers' default, which it therefore leaves out of the files that it writes.
constexpr std::int64_t kDefaultTopK = 50;

/// A setting of transformers that changes the tokens, and that Treadle does not have.
struct Unsupported {
  enum Concerns { kAll, kGreedy, kDraws };

  std::string_view key;
  /// The number, besides null and false, with which it does nothing.
  std::optional<double> neutral = std::nullopt;
  Concerns concerns = kAll;
};

constexpr Unsupported kUnsupported[] = {
    {"num_beams", 1},
    {"constraints"},
    {"force_words_ids"},
    {"dola_layers"},
    {"guidance_scale", 1},
    {"no_repeat_ngram_size", 0},
    {"encoder_no_repeat_ngram_size", 0},
    {"encoder_repetition_penalty", 1},
    {"exponential_decay_length_penalty"},
    {"force_bos_token_to_be_generated"},
    {"forced_eos_token_id"},
    {"max_time"},
    {"is_assistant"},
    {"token_healing"},
    {"watermarking_config"},
    {"penalty_alpha", 0, Unsupported::kGreedy},
    {"top_h", std::nullopt, Unsupported::kDraws},
    {"typical_p", 1, Unsupported::kDraws},
    {"epsilon_cutoff", 0, Unsupported::kDraws},
    {"eta_cutoff", 0, Unsupported::kDraws},
};

/// The elements of a list, or a value that stands for a list of one. Nothing if the key is absent.
std::vector<Json> list_at(const Json& file, std::string_view key) {
  std::vector<Json> list;
  if (const auto value = file.find(key); value && value->is_array()) {
    for (const Json& element : value->elements()) {
      list.push_back(element);
    }
  } else if (value) {
    list.push_back(*value);
  }
  return list;
}

/// Files use -1 for no token.
std::int32_t id_of(const Json& value) {
  return static_cast<std::int32_t>(value.as_int(-1, kMaxId));
}

float checked(const char* name, float value, float lowest, float highest) {
  if (std::isnan(value) || value < lowest || value > highest) {
    fail_invalid("{} must be from {:g} to {:g}, but is {}", name, lowest, highest, value);
  }
  return value;
}

float checked_penalty(const char* name, float value) {
  return checked(name, value, -kLargestPenalty, kLargestPenalty);
}

[[noreturn]] void refuse(std::string_view setting) {
  fail_unsupported(
      "{} would change which tokens are chosen, and is not supported; to generate without it, "
      "remove it from a copy of the checkpoint",
      setting);
}

void check_id(const char* name, std::int32_t id, std::int64_t vocabulary) {
  if (id < 0 || id >= vocabulary) {
    fail_invalid("{} has the id {}, but the model's ids are from 0 to {}", name, id,
                 vocabulary - 1);
  }
}

}  // namespace

GenerationConfig GenerationConfig::read(Checkpoint& checkpoint,
                                        const std::optional<Tokenizer>& tokenizer) {
  GenerationConfig generation;
  const auto file = checkpoint.find_settings("generation_config.json");
  generation.read_settings(file ? *file : checkpoint.config());
  generation.read_end_ids(checkpoint.config());
  if (const auto text = checkpoint.config().find("text_config")) {
    generation.read_end_ids(*text);
  }
  generation.read_cache_window(checkpoint.config());
  for (const char* name : {"tokenizer_config.json", "special_tokens_map.json"}) {
    if (const auto settings = tokenizer ? checkpoint.find_settings(name) : std::nullopt) {
      generation.read_end_token(*settings, *tokenizer);
    }
  }
  return generation;
}

void GenerationConfig::read_settings(const Json& file) {
  if (file.bool_or("do_sample", false)) {
    defaults_.temperature = static_cast<float>(file.double_or("temperature", 1));
    defaults_.top_k = static_cast<std::int32_t>(
        std::clamp<std::int64_t>(file.int_or("top_k", kDefaultTopK), 0, kMaxId));
    defaults_.top_p = static_cast<float>(file.double_or("top_p", 1));
    defaults_.min_p = static_cast<float>(file.double_or("min_p", 0));
  }
  defaults_.repetition_penalty = static_cast<float>(file.double_or("repetition_penalty", 1));
  min_length_ = std::min(file.int_or("min_length", 0), kMaxId);
  if (const auto count = file.find("min_new_tokens")) {
    min_new_tokens_ = count->as_int(0, kMaxId);
  }
  for (const Json& stop : list_at(file, "stop_strings")) {
    stop_strings_.emplace_back(stop.as_string());
  }
  forced_start_ = file.find("forced_bos_token_id");
  read_end_ids(file);
  read_bias(file);
  find_unsupported(file);
}

// transformers' Llama has no window, but the cache of its generate() drops the keys outside one.
void GenerationConfig::read_cache_window(const Json& config) {
  const auto slides = [](const Json& type) { return type.as_string() == "sliding_attention"; };
  const std::vector<Json> types = list_at(config, "layer_types");
  if (config.string_or("model_type", "") == "llama" &&
      (types.empty() || std::ranges::any_of(types, slides))) {
    cache_window_ = config.find("sliding_window");
  }
}

void GenerationConfig::read_bias(const Json& file) {
  // A bias on several tokens in a row would need tokens that the host has not yet seen.
  const auto only_token = [&](const Json& tokens) {
    if (tokens.is_array() && tokens.size() == 1) {
      return id_of(tokens.at(0));
    }
    refuses_greedy_ = refuses_draws_ = tokens.where() + ", which is not one token,";
    return -1;
  };
  for (const Json& pair : list_at(file, "sequence_bias")) {
    if (const std::int32_t token = only_token(pair.is_array() ? pair.at(0) : pair); token >= 0) {
      bias_[token] = static_cast<float>(pair.at(1).as_double());
    }
  }
  for (const Json& word : list_at(file, "bad_words_ids")) {
    // transformers does not let this key ban an end token.
    if (const std::int32_t token = only_token(word); std::ranges::count(end_tokens_, token) == 0) {
      bias_[token] = kBanned;
    }
  }
  for (const Json& token : list_at(file, "suppress_tokens")) {
    bias_[id_of(token)] = kBanned;
  }
  for (const Json& token : list_at(file, "begin_suppress_tokens")) {
    banned_at_first_.push_back(id_of(token));
  }
}

void GenerationConfig::find_unsupported(const Json& file) {
  for (const auto& [key, neutral, concerns] : kUnsupported) {
    const auto value = file.find(key);
    if (!value || (value->is_bool() && !value->as_bool()) ||
        (value->is_number() && value->as_double() == neutral)) {
      continue;
    }
    if (concerns != Unsupported::kDraws) {
      refuses_greedy_ = value->where();
    }
    if (concerns != Unsupported::kGreedy) {
      refuses_draws_ = value->where();
    }
  }
}

void GenerationConfig::read_end_ids(const Json& file) {
  for (const Json& id : list_at(file, "eos_token_id")) {
    end_tokens_.push_back(id_of(id));
  }
}

void GenerationConfig::read_end_token(const Json& file, const Tokenizer& tokenizer) {
  if (const auto token = file.find("eos_token")) {
    const Json spelling = token->is_object() ? token->at("content") : *token;
    if (const auto id = tokenizer.token_to_id(spelling.as_string())) {
      end_tokens_.push_back(*id);
    }
  }
}

Sampling GenerationConfig::sampling(const GenerateOptions& options, std::int64_t prompt_length,
                                    std::int64_t vocabulary) const {
  // A filter would do nothing to a checkpoint that takes the likeliest token.
  const bool starts_sampling =
      defaults_.temperature == 0 && (options.top_k || options.top_p || options.min_p);
  const float temperature =
      options.temperature.value_or(starts_sampling ? 1.0F : defaults_.temperature);
  if (!std::isfinite(temperature) || temperature < 0) {
    fail_invalid("temperature must be finite and not negative, but is {}", temperature);
  }
  const bool draws = temperature >= kLowestTemperature;
  if (const auto& setting = draws ? refuses_draws_ : refuses_greedy_) {
    refuse(*setting);
  }
  const std::int64_t top_k = options.top_k.value_or(defaults_.top_k);
  if (top_k < 0) {
    fail_invalid("top_k must not be negative, but is {}", top_k);
  }
  if (options.top_logprobs < 0 || options.top_logprobs > kMaxTopLogprobs) {
    fail_invalid("top_logprobs must be from 0 to {}, but is {}", kMaxTopLogprobs,
                 options.top_logprobs);
  }
  return {
      .temperature = draws ? temperature : 0,
      .top_k = static_cast<std::int32_t>(std::min(top_k, kMaxId)),
      .top_p = checked("top_p", options.top_p.value_or(defaults_.top_p), 0, 1),
      .min_p = checked("min_p", options.min_p.value_or(defaults_.min_p), 0, 1),
      .repetition_penalty = checked(
          "repetition_penalty", options.repetition_penalty.value_or(defaults_.repetition_penalty),
          1 / kLargestPenalty, kLargestPenalty),
      .presence_penalty = checked_penalty("presence_penalty", options.presence_penalty),
      .frequency_penalty = checked_penalty("frequency_penalty", options.frequency_penalty),
      .bias = std::make_shared<std::vector<TokenBias>>(bias(options, prompt_length, vocabulary)),
      .logprobs = options.logprobs || options.top_logprobs > 0,
      .top_logprobs = std::min(options.top_logprobs, vocabulary)};
}

std::vector<TokenBias> GenerationConfig::bias(const GenerateOptions& options,
                                              std::int64_t prompt_length,
                                              std::int64_t vocabulary) const {
  std::map<std::int32_t, float> sums = bias_;
  for (const auto& [token, value] : options.logit_bias) {
    check_id("logit_bias", token, vocabulary);
    sums[token] += value;
  }
  std::vector<TokenBias> list;
  list.reserve(sums.size());
  for (const auto& [token, value] : sums) {
    list.push_back(
        {token, value < -kLargestPenalty ? kBanned : checked_penalty("logit_bias", value)});
  }

  // Of two entries for one token the later counts, so a ban overrides a bias while it lasts.
  const auto ban = [&](const std::vector<std::int32_t>& tokens, std::int64_t until) {
    for (const std::int32_t token : tokens) {
      if (until > prompt_length) {
        list.push_back({token, kBanned, until});
      }
    }
  };
  ban(end_tokens_, min_new_tokens_ ? prompt_length + *min_new_tokens_ : min_length_);
  ban(banned_at_first_, prompt_length + 1);
  // A checkpoint may name tokens that its model cannot choose.
  std::erase_if(
      list, [&](const TokenBias& entry) { return entry.token < 0 || entry.token >= vocabulary; });

  std::set<std::int32_t> banned;
  for (const TokenBias& entry : list) {
    if (entry.value == kBanned) {
      banned.insert(entry.token);
    }
  }
  if (std::ssize(banned) == vocabulary) {
    fail_invalid("logit_bias and the checkpoint's settings ban all {} tokens", vocabulary);
  }
  return list;
}

void GenerationConfig::check_lengths(std::int64_t prompt_length, std::int64_t max_length) const {
  if (forced_start_ && prompt_length == 1 && max_length > 1) {
    refuse(forced_start_->where());
  }
  // The first new token comes from a pass over the whole prompt, and the last is never fed back.
  if (cache_window_ && max_length > prompt_length + 1 && max_length - 1 > cache_window_->as_int()) {
    fail_unsupported(
        "{} is {}, but llama has no window, and this request may reach {} tokens; lower "
        "max_tokens, remove the key for full attention, or make the model_type mistral",
        cache_window_->where(), cache_window_->as_int(), max_length);
  }
}

Stops GenerationConfig::stops(const GenerateOptions& options, std::int64_t vocabulary) const {
  Stops stops{options.stop.empty() ? stop_strings_ : options.stop, options.stop_token_ids};
  for (const std::int32_t token : stops.tokens) {
    check_id("stop_token_ids", token, vocabulary);
  }
  if (!options.ignore_end_tokens) {
    stops.tokens.insert(stops.tokens.end(), end_tokens_.begin(), end_tokens_.end());
  }
  std::ranges::sort(stops.tokens);
  // Each completion gets a copy.
  stops.tokens.erase(std::ranges::unique(stops.tokens).begin(), stops.tokens.end());
  return stops;
}

}  // namespace treadle::engine
