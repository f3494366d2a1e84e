#include "engine/tokenizer/load.h"

#include <algorithm>
#include <charconv>
#include <map>
#include <unordered_map>
#include <unordered_set>

#include "core/fail.h"
#include "engine/hub/model_source.h"
#include "engine/support/files.h"
#include "engine/tokenizer/classes.h"
#include "engine/tokenizer/models.h"

namespace treadle::engine {
namespace {

using namespace tokenizer;

/// Each of these would put another tokenizer, or a part of one, in place of the file's.
constexpr std::string_view kRefusedKeys[] = {"fast_tokenizer_files", "gguf_file", "init_inputs",
                                             "post_processor", "tokenizer_object"};

Json find_object(ModelSource& source, std::string_view file) {
  const Json object = source.find_json(file).value_or(Json::parse("{}", std::string(file)));
  object.members();
  return object;
}

/// A config in the older form leaves its tokens to two more files.
bool has_older_form(const Json& config) {
  return !config.contains("added_tokens_decoder");
}

/// The added tokens that the checkpoint lists, in the order of the ids that it gives them.
std::vector<AddedToken> read_listed_tokens(ModelSource& source, const Json& config,
                                           const Json& file,
                                           const std::unordered_set<std::string>& special) {
  std::map<std::int64_t, AddedToken> by_id;
  if (!has_older_form(config)) {
    for (const Json& entry : config.at("added_tokens_decoder").members()) {
      std::int64_t id = 0;
      const std::string_view key = entry.key();
      if (const auto read = std::from_chars(key.data(), key.data() + key.size(), id);
          read.ec != std::errc() || read.ptr != key.data() + key.size()) {
        entry.reject("must have a token id for its key");
      }
      by_id[id] = AddedToken::read(Spec(entry));
    }
  } else {
    for (const Json& entry : find_object(source, "added_tokens.json").members()) {
      const std::string content(entry.key());
      const bool is_special = special.contains(content);
      by_id[entry.as_int()] = {
          .content = content, .special = is_special, .normalized = !is_special};
    }
    if (const std::optional<Json> entries = file.find("added_tokens")) {
      for (const Json& entry : entries->elements()) {
        by_id[entry.at("id").as_int()] = AddedToken::read(Spec(entry));
      }
    }
  }
  std::vector<AddedToken> tokens;
  tokens.reserve(by_id.size());
  for (auto& [id, token] : by_id) {
    tokens.push_back(std::move(token));
  }
  return tokens;
}

/// Appends the listed tokens that differ from those in `tokens`, and then the special tokens that
/// are in neither.
void add_tokens(ModelSource& source, const Json& config, const Json& file, const Settings& settings,
                std::vector<AddedToken>& tokens) {
  std::vector<AddedToken> special;
  std::unordered_set<std::string> named;
  for (auto& [name, token] : settings.named_tokens()) {
    named.insert(token.content);
    special.push_back(std::move(token));
  }
  std::unordered_set<std::string> all_special = named;
  for (AddedToken& token : settings.extra_tokens()) {
    all_special.insert(token.content);
    special.push_back(std::move(token));
  }
  std::unordered_map<std::string, AddedToken> known;
  for (const AddedToken& token : tokens) {
    known[token.content] = token;
  }
  for (AddedToken& token : read_listed_tokens(source, config, file, all_special)) {
    if (const auto [entry, is_new] = known.try_emplace(token.content, token);
        is_new || entry->second != token) {
      token.special = token.special || named.contains(token.content);
      tokens.push_back(std::move(token));
    }
  }
  for (AddedToken& token : special) {
    if (!known.contains(token.content)) {
      tokens.push_back(std::move(token));
    }
  }
}

/// For sanitize_control_tokens: the tokens that the checkpoint lists, or else its template writes.
void mark_control_tokens(ModelSource& source, const Settings& settings,
                         std::vector<AddedToken>& tokens) {
  std::unordered_set<std::string_view> listed;
  const std::optional<Json> list = settings.find("chat_control_tokens");
  if (list) {
    for (const Json& entry : list->elements()) {
      listed.insert(entry.as_string());
    }
  }
  const std::optional<ChatTemplate> chat = list ? std::nullopt : ChatTemplate::load(source);
  for (AddedToken& token : tokens) {
    const bool is_blank = trimmed_length(token.content) == 0;
    token.controls_chats =
        listed.contains(token.content) || (chat && !is_blank && chat->spells(token.content));
  }
}

bool cuts_left(const Settings& settings, const Json& file) {
  const std::optional<Json> side = settings.find("truncation_side");
  if (!side) {
    const std::optional<Json> truncation = file.find("truncation");
    return truncation && truncation->string_or("direction", "Right") == "Left";
  }
  if (side->as_string() != "left" && side->as_string() != "right") {
    side->reject(R"(must be "left" or "right")");
  }
  return side->as_string() == "left";
}

bool has_type_ids(const Settings& settings) {
  if (const std::optional<Json> names = settings.find("model_input_names")) {
    for (const Json& name : names->elements()) {
      if (name.as_string() == "token_type_ids") {
        return true;
      }
    }
  }
  return false;
}

/// transformers heeds fix_mistral_regex only for large Mistral tokenizers saved before version 5.
bool needs_mistral_fix(const Settings& settings, const Json& model_config,
                       const Blueprint& blueprint) {
  const std::string_view version = model_config.string_or("transformers_version", "");
  int major = 0;
  std::from_chars(version.data(), version.data() + version.size(), major);
  return settings.flag_or("fix_mistral_regex", false) && major < 5 &&
         model_config.string_or("model_type", "") == "mistral" &&
         blueprint.model["vocab"].size() > 100'000;
}

void apply_settings(const Settings& settings, const Json& file, Blueprint& blueprint) {
  for (const std::string_view key : kRefusedKeys) {
    if (const auto value = settings.find(key); value && (!value->is_array() || value->size() > 0)) {
      fail_unsupported("{} is not supported", value->where());
    }
  }
  blueprint.cuts_left = cuts_left(settings, file);
  blueprint.has_type_ids = has_type_ids(settings);
  blueprint.splits_special_tokens = settings.flag_or("split_special_tokens", false);
  blueprint.cleans_up_spaces =
      settings.flag_or("clean_up_tokenization_spaces", false) &&
      (model_type(blueprint.model) != "BPE" ||
       settings.flag_or("clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output",
                        false));
}

}  // namespace

CheckpointTokenizer load_tokenizer(ModelSource& source, const Json& model_config, bool lowercase) {
  const std::optional<std::string> path = source.find("tokenizer.json");
  const Json config = find_object(source, "tokenizer_config.json");
  std::vector<Json> layers{config};
  if (has_older_form(config)) {
    layers.push_back(find_object(source, "special_tokens_map.json"));
  }

  CheckpointTokenizer result;
  if (path) {
    const Json file = load_json(*path);
    Blueprint blueprint(file, *path);
    const TokenizerClass& chosen = choose_class(config, model_config, blueprint);
    layers.insert(layers.begin(), Json::parse(chosen.defaults, std::string(chosen.name)));
    if (chosen.rebuild != nullptr) {
      blueprint.added_tokens.clear();
    }
    // The file's own padding names a pad_token, for want of any other.
    if (const std::optional<Json> padding = file.find("padding")) {
      layers.insert(layers.begin(), *padding);
    }
    const Settings settings(layers);
    apply_settings(settings, file, blueprint);
    add_tokens(source, config, file, settings, blueprint.added_tokens);
    if (chosen.rebuild != nullptr) {
      chosen.rebuild(settings, blueprint);
    }
    if (needs_mistral_fix(settings, model_config, blueprint)) {
      fix_mistral_regex(blueprint);
    }
    if (settings.flag_or("sanitize_control_tokens", false)) {
      mark_control_tokens(source, settings, blueprint.added_tokens);
    }
    blueprint.lowercases = lowercase;
    result.tokenizer = blueprint.build();
  }
  for (auto& [name, token] : Settings(layers).named_tokens()) {
    result.named_tokens.emplace_back(std::move(name), std::move(token.content));
  }
  return result;
}

}  // namespace treadle::engine
