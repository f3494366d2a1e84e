// Each kind of vocabulary is written as the tokenizer.json that does the same.
#include "engine/gguf/vocabulary.h"

#include <openssl/evp.h>

#include <algorithm>
#include <cmath>
#include <initializer_list>
#include <utility>

#include "core/fail.h"
#include "engine/gguf/pre_rules.h"
#include "engine/support/files.h"
#include "engine/tokenizer/blueprint.h"

namespace treadle::engine::gguf {
namespace {

/// SentencePiece's stand-in for a space. In a WordPiece vocabulary it marks the start of a word.
constexpr std::string_view kSpaceMark = "▁";

/// A file names one end token, where the checkpoint had a list. The others are known by their text.
constexpr std::string_view kEndTokens[] = {"</s>",
                                           "<EOT>",
                                           "<end_of_turn>",
                                           "<eos>",
                                           "<|end_of_text|>",
                                           "<|endoftext|>",
                                           "<|end|>",
                                           "<|eom_id|>",
                                           "<|eot_id|>",
                                           "<|im_end|>",
                                           "<turn|>",
                                           "<|return|>",
                                           "<|call|>",
                                           "<｜end▁of▁sentence｜>"};

/// Keys under tokenizer.ggml that would change ids, and that no kind here applies.
constexpr std::string_view kRefusedKeys[] = {"tokenizer.ggml.metaspace.prepend_scheme"};

Json part(std::string_view json) {
  return Json::parse(json, "a part of the tokenizer");
}

std::string to_base64(std::string_view bytes) {
  std::string text(4 * (bytes.size() / 3 + 1) + 1, '\0');
  text.resize(EVP_EncodeBlock(reinterpret_cast<unsigned char*>(text.data()),
                              reinterpret_cast<const unsigned char*>(bytes.data()),
                              static_cast<int>(bytes.size())));
  return text;
}

std::vector<double> one_for_each_token(const Array& array, std::size_t tokens) {
  if (array.count != tokens) {
    fail_invalid("{} has {} entries for {} tokens", array.where, array.count, tokens);
  }
  return array.numbers();
}

void write_merges(const Header& header, JsonWriter& json) {
  json.key("merges").begin_array();
  for (const std::string_view merge : header.array("tokenizer.ggml.merges").strings()) {
    json.string(merge);
  }
  json.end_array();
}

/// Gemma 4's vocabulary is SentencePiece's with a list of merges in place of scores.
bool is_gemma4(const Header& header) {
  return header.keys.at("tokenizer.ggml.model").as_string() == "gemma4";
}

bool is_modernbert(const Header& header) {
  return header.keys.string_or("tokenizer.ggml.pre", "") == "modern-bert";
}

/// The texts "A" and "B" and the tokens "begin" and "end" in turn. The type is 1 from `second` on.
void write_template(JsonWriter& json, const std::vector<std::string_view>& items,
                    std::size_t second) {
  json.begin_array();
  for (std::size_t index = 0; index < items.size(); ++index) {
    json.begin_object().key(items[index].size() == 1 ? "Sequence" : "SpecialToken").begin_object();
    json.key("id").string(items[index]).key("type_id").integer(index < second ? 0 : 1);
    json.end_object().end_object();
  }
  json.end_array();
}

}  // namespace

std::optional<Vocabulary> Vocabulary::read(const Header& header) {
  constexpr std::pair<std::string_view, Kind> kKinds[] = {{"gpt2", Kind::byte_pair},
                                                          {"llama", Kind::sentence_piece},
                                                          {"gemma4", Kind::sentence_piece},
                                                          {"bert", Kind::word_piece},
                                                          {"t5", Kind::unigram}};
  const auto model = header.keys.find("tokenizer.ggml.model");
  if (!model || model->as_string() == "none" || model->as_string() == "no_vocab") {
    return std::nullopt;
  }
  for (const std::string_view key : kRefusedKeys) {
    if (const auto value = header.keys.find(key)) {
      fail_unsupported("{} is not supported", value->where());
    }
  }
  for (const auto& [name, kind] : kKinds) {
    if (name == model->as_string()) {
      return Vocabulary(header, kind);
    }
  }
  fail_unsupported("{}: {} is not supported; Treadle has gpt2, llama, gemma4, bert and t5",
                   model->where(), model->dump());
}

Vocabulary::Vocabulary(const Header& header, Kind kind)
    : header_(&header),
      kind_(kind),
      tokens_(header.array("tokenizer.ggml.tokens").strings()),
      roles_(tokens_.size(), Role::normal) {
  if (tokens_.empty()) {
    header.keys.at("tokenizer.ggml.tokens").reject("is empty");
  }
  if (const Array* types = header.find_array("tokenizer.ggml.token_type")) {
    const std::vector<double> numbers = one_for_each_token(*types, tokens_.size());
    for (std::size_t id = 0; id < numbers.size(); ++id) {
      if (numbers[id] < 0 || numbers[id] > static_cast<int>(Role::byte)) {
        fail_invalid("{}[{}] is {}, which is no type of token", types->where, id, numbers[id]);
      }
      roles_[id] = static_cast<Role>(static_cast<int>(numbers[id]));
    }
  }
  // Converters have marked some of these as ordinary text, or as tokens that a user added.
  for (std::size_t id = 0; id < tokens_.size(); ++id) {
    // To Gemma and Qwen, this one is a tag of HTML.
    const bool may_be_text =
        tokens_[id] == "</s>" &&
        (roles_[id] == Role::normal || std::cmp_not_equal(id, find_id("eos").value_or(-1)));
    if (!may_be_text && std::ranges::count(kEndTokens, tokens_[id]) > 0) {
      roles_[id] = Role::control;
    }
  }
}

std::optional<std::int32_t> Vocabulary::find_id(std::string_view name) const {
  struct Usual {
    Kind kind;
    std::string_view name;
    std::int32_t id;
  };
  // "seperator" is the format's spelling.
  constexpr Usual kUsual[] = {{Kind::sentence_piece, "unknown", 0},
                              {Kind::sentence_piece, "bos", 1},
                              {Kind::sentence_piece, "eos", 2},
                              {Kind::word_piece, "unknown", 100},
                              {Kind::word_piece, "bos", 101},
                              {Kind::word_piece, "seperator", 102},
                              {Kind::unigram, "eos", 1},
                              {Kind::unigram, "unknown", 2}};
  if (const auto id = header_->keys.find(fmt::format("tokenizer.ggml.{}_token_id", name))) {
    // Some files give -1, or its unsigned form, for a token that the model lacks.
    if (id->as_int() == -1 || id->as_int() == UINT32_MAX) {
      return std::nullopt;
    }
    return static_cast<std::int32_t>(id->as_int(0, std::ssize(tokens_) - 1));
  }
  if (kind_ == Kind::word_piece && name == "bos" && find_id("cls")) {
    return find_id("cls");
  }
  for (const Usual& usual : kUsual) {
    if (usual.kind == kind_ && !is_gemma4(*header_) && usual.name == name &&
        usual.id < std::ssize(tokens_)) {
      return usual.id;
    }
  }
  return std::nullopt;
}

std::int32_t Vocabulary::require_id(std::string_view name) const {
  const std::optional<std::int32_t> id = find_id(name);
  if (!id) {
    header_->keys.reject(fmt::format("needs a tokenizer.ggml.{}_token_id", name));
  }
  return *id;
}

bool Vocabulary::flag(std::string_view name, bool fallback) const {
  return header_->keys.bool_or(fmt::format("tokenizer.ggml.{}", name), fallback);
}

bool Vocabulary::is_special(std::size_t id) const {
  return roles_[id] == Role::control || roles_[id] == Role::unknown;
}

std::string Vocabulary::spelling(std::size_t id) const {
  const std::string_view token = tokens_[id];
  if (kind_ != Kind::word_piece || is_special(id)) {
    return std::string(token);
  }
  if (token.starts_with(kSpaceMark)) {
    return std::string(token.substr(kSpaceMark.size()));
  }
  const bool is_bracketed = token.size() > 2 && token.starts_with('[') && token.ends_with(']');
  return (is_bracketed || roles_[id] == Role::user_defined ? "" : "##") + std::string(token);
}

std::vector<double> Vocabulary::scores() const {
  const Array* scores = header_->find_array("tokenizer.ggml.scores");
  return scores != nullptr ? one_for_each_token(*scores, tokens_.size())
                           : std::vector<double>(tokens_.size());
}

/// Tokens that only pad the table are left out, so that they decode to nothing.
void Vocabulary::write_tokens(JsonWriter& json) const {
  json.key("vocab").begin_object();
  for (std::size_t id = 0; id < tokens_.size(); ++id) {
    if (roles_[id] != Role::unused || !tokens_[id].starts_with("[PAD")) {
      json.key(spelling(id)).integer(static_cast<std::int64_t>(id));
    }
  }
  json.end_object();
}

void Vocabulary::write_byte_pair(JsonWriter& json) const {
  const PreRule& rule = find_pre_rule(header_->keys);
  json.key("model").begin_object().key("type").string("BPE");
  json.key("ignore_merges").boolean(rule.ignores_merges);
  write_tokens(json);
  write_merges(*header_, json);
  json.end_object();

  json.key("normalizer").value(part(flag("normalizer.nfc", false) ? R"({"type": "NFC"})" : "null"));
  json.key("pre_tokenizer").begin_object().key("type").string("Sequence");
  json.key("pretokenizers").begin_array();
  for (const std::string_view pattern : rule.patterns) {
    if (!pattern.empty()) {
      json.begin_object().key("type").string("Split").key("behavior").string("Isolated");
      json.key("pattern").begin_object().key("Regex").string(pattern).end_object().end_object();
    }
  }
  json.value(part(R"({"type": "ByteLevel", "add_prefix_space": false, "use_regex": false})"));
  json.end_array().end_object();
  json.key("decoder").value(part(R"({"type": "ByteLevel"})"));
  write_frame(json, flag("add_bos_token", rule.adds_begin), flag("add_eos_token", false));
}

void Vocabulary::write_sentence_piece(JsonWriter& json) const {
  json.key("model").begin_object().key("type").string("BPE").key("byte_fallback").boolean(true);
  if (const auto unknown = find_id("unknown")) {
    json.key("unk_token").string(tokens_[*unknown]);
  }
  write_tokens(json);
  if (is_gemma4(*header_)) {
    write_merges(*header_, json);
  } else {
    json.key("merge_scores").begin_array();
    for (const double score : scores()) {
      json.number(score);
    }
    json.end_array();
  }
  json.end_object();

  // The text after each special token gets a space too.
  const bool adds_space = !is_gemma4(*header_) && flag("add_space_prefix", true);
  json.key("normalizer")
      .value(part(fmt::format(
          R"({{"type": "Sequence", "normalizers": [
             {{"type": "Prepend", "prepend": "{}"}},
             {{"type": "Replace", "pattern": {{"String": " "}}, "content": "▁"}}]}})",
          adds_space ? kSpaceMark : "")));
  json.key("decoder").value(part(fmt::format(
      R"({{"type": "Sequence", "decoders": [
             {{"type": "Replace", "pattern": {{"String": "▁"}}, "content": " "}},
             {{"type": "ByteFallback"}}, {{"type": "Fuse"}},
             {{"type": "Strip", "content": " ", "start": {}, "stop": 0}}]}})",
      adds_space ? 1 : 0)));
  // Early files of Gemma 4 say false, which spoils the model.
  write_frame(json, is_gemma4(*header_) || flag("add_bos_token", true),
              flag("add_eos_token", false));
}

void Vocabulary::write_word_piece(JsonWriter& json) const {
  json.key("model").begin_object().key("type").string("WordPiece");
  json.key("unk_token").string(spelling(require_id("unknown")));
  json.key("max_input_chars_per_word").integer(INT32_MAX);
  write_tokens(json);
  json.end_object();

  const bool lowers = flag("normalizer.lowercase", true);
  json.key("normalizer").begin_object().key("type").string("BertNormalizer");
  json.key("lowercase").boolean(lowers);
  json.key("strip_accents").boolean(flag("normalizer.strip_accents", lowers)).end_object();
  json.key("pre_tokenizer").value(part(R"({"type": "BertPreTokenizer"})"));
  json.key("decoder").value(part(R"({"type": "WordPiece"})"));
  write_frame(json, true, true);
}

void Vocabulary::write_unigram(JsonWriter& json) const {
  json.key("model").begin_object().key("type").string("Unigram");
  json.key("unk_id").integer(require_id("unknown")).key("vocab").begin_array();
  const std::vector<double> values = scores();
  for (std::size_t id = 0; id < tokens_.size(); ++id) {
    json.begin_array().string(tokens_[id]).number(values[id]).end_array();
  }
  json.end_array().end_object();

  if (const Array* map = header_->find_array("tokenizer.ggml.precompiled_charsmap")) {
    json.key("normalizer").begin_object().key("type").string("Precompiled");
    json.key("precompiled_charsmap").string(to_base64(map->raw_bytes())).end_object();
  }
  const Json marker =
      part(fmt::format(R"({{"type": "Metaspace", "replacement": "▁", "prepend_scheme": "{}"}})",
                       flag("add_space_prefix", false) ? "always" : "never"));
  // Splitting at white space drops it, so the marker has to put a space back before each word.
  const bool joins_spaces = flag("remove_extra_whitespaces", false);
  if (joins_spaces && !flag("add_space_prefix", false)) {
    fail_unsupported("{}: remove_extra_whitespaces without add_space_prefix is not supported",
                     header_->keys.where());
  }
  json.key("pre_tokenizer").begin_object().key("type").string("Sequence");
  json.key("pretokenizers").begin_array();
  if (joins_spaces) {
    json.value(part(R"({"type": "WhitespaceSplit"})"));
  }
  json.value(marker).end_array().end_object().key("decoder").value(marker);
  write_frame(json, flag("add_bos_token", false), flag("add_eos_token", true));
}

void Vocabulary::write_frame(JsonWriter& json, bool adds_begin, bool adds_end) const {
  using Items = std::vector<std::string_view>;
  const auto present = [&](Items items) {
    std::erase_if(items, [&](std::string_view item) {
      return (item == "begin" && !adds_begin) || (item == "end" && !adds_end);
    });
    return items;
  };
  const Items single = present({"begin", "A", "end"});
  // These are BERT's and RoBERTa's ways with a pair. Only the first has a type for the second text.
  const bool is_bert = kind_ == Kind::word_piece;
  const bool has_one_separator = is_bert || is_modernbert(*header_);
  const Items pair = present(has_one_separator ? Items{"begin", "A", "end", "B", "end"}
                                               : Items{"begin", "A", "end", "end", "B", "end"});
  const bool has_types = is_bert && header_->keys.int_or("tokenizer.ggml.token_type_count", 2) > 1;

  json.key("post_processor").begin_object().key("type").string("TemplateProcessing");
  write_template(json.key("single"), single, single.size());
  write_template(json.key("pair"), pair, has_types ? single.size() : pair.size());
  json.key("special_tokens").begin_object();
  const auto define = [&](std::string_view item, std::int32_t id) {
    json.key(item).begin_object().key("ids").begin_array().integer(id).end_array().end_object();
  };
  if (adds_begin) {
    define("begin", require_id("bos"));
  }
  if (adds_end) {
    define("end", require_id(is_bert ? "seperator" : "eos"));
  }
  json.end_object().end_object();
}

Tokenizer Vocabulary::make_tokenizer() const {
  JsonWriter json;
  json.begin_object();
  switch (kind_) {
    case Kind::byte_pair:
      write_byte_pair(json);
      break;
    case Kind::sentence_piece:
      write_sentence_piece(json);
      break;
    case Kind::word_piece:
      write_word_piece(json);
      break;
    case Kind::unigram:
      write_unigram(json);
      break;
  }
  const std::string origin = header_->keys.where();
  tokenizer::Blueprint blueprint(Json::parse(std::exchange(json.end_object(), {}).text(), origin),
                                 origin);
  // Phi-3's special tokens take the white space after them, which only the model's name tells.
  const std::string_view name = header_->keys.string_or("general.name", "");
  const bool is_phi3 = std::ranges::any_of(
      std::initializer_list<std::string_view>{"Phi-3", "phi-3", "Phi3", "phi3"},
      [&](std::string_view mark) { return name.find(mark) != std::string_view::npos; });
  for (std::size_t id = 0; id < tokens_.size(); ++id) {
    if (is_special(id) || roles_[id] == Role::user_defined) {
      const std::string_view token = tokens_[id];
      blueprint.added_tokens.push_back({.content = spelling(id),
                                        .special = is_special(id),
                                        .normalized = false,
                                        .strip_left = token == "[MASK]" && is_modernbert(*header_),
                                        .strip_right = is_phi3 && token != "<unk>" &&
                                                       token != "<s>" && token != "<|endoftext|>"});
    }
  }
  return blueprint.build();
}

NamedTokens Vocabulary::named_tokens() const {
  constexpr std::pair<const char*, const char*> kNames[] = {
      {"bos_token", "bos"},       {"eos_token", "eos"},     {"unk_token", "unknown"},
      {"sep_token", "seperator"}, {"pad_token", "padding"}, {"mask_token", "mask"}};
  NamedTokens named;
  for (const auto& [variable, name] : kNames) {
    if (const auto id = find_id(name)) {
      named.emplace_back(variable, spelling(*id));
    }
  }
  return named;
}

std::vector<std::int32_t> Vocabulary::end_tokens() const {
  std::vector<std::int32_t> ids;
  for (const char* name : {"eos", "eot", "eom"}) {
    if (const auto id = find_id(name)) {
      ids.push_back(*id);
    }
  }
  for (std::int32_t id = 0; id < std::ssize(tokens_); ++id) {
    // After a call, Gemma 4 opens the tool's answer.
    if ((roles_[id] == Role::control && std::ranges::count(kEndTokens, tokens_[id]) > 0) ||
        tokens_[id] == "<|tool_response>") {
      ids.push_back(id);
    }
  }
  // In gpt-oss's chats this one only ends a message, such as the reasoning before the answer.
  if (std::ranges::count(tokens_, "<|return|>") > 0) {
    std::erase_if(ids, [&](std::int32_t id) { return tokens_[id] == "<|end|>"; });
  }
  return ids;
}

Tokenizer load_tokenizer(const std::string& path) {
  const MappedFile file(path);
  const std::string_view bytes(reinterpret_cast<const char*>(file.bytes().data()),
                               file.bytes().size());
  const Header header = parse_header(bytes, bytes.size(), path).value();
  const std::optional<Vocabulary> vocabulary = Vocabulary::read(header);
  if (!vocabulary) {
    fail_invalid("{} holds no tokenizer", path);
  }
  return vocabulary->make_tokenizer();
}

}  // namespace treadle::engine::gguf
