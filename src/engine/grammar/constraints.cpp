#include "engine/grammar/constraints.h"

#include <algorithm>

#include "core/fail.h"
#include "engine/grammar/json_grammar.h"
#include "engine/grammar/regex.h"
#include "text/utf8.h"

namespace treadle::engine::grammar {
namespace {

constexpr std::size_t kMaxConstraintBytes = std::size_t{1} << 20;
constexpr std::size_t kKeptConstraints = 16;

/// Compiles the JSON of GenerateOptions::structure_json.
class Structure {
 public:
  Structure(const Tokenizer& tokenizer, std::int64_t vocabulary_size, GrammarBuilder& builder)
      : tokenizer_(tokenizer), vocabulary_size_(vocabulary_size), build_(builder) {}

  Rule add(const Json& part) {
    if (part.is_string()) {
      return marker(part.as_string());
    }
    if (part.is_array()) {
      Rule rule = kDone;
      for (std::size_t index = part.size(); index-- > 0;) {
        rule = build_.sequence({add(part.at(index)), rule});
      }
      return rule;
    }
    if (is_form(part, {"any_of"})) {
      const Rule rule = build_.declare();
      for (const Json& alternative : part.at("any_of").elements()) {
        build_.add_alternative(rule, add(alternative));
      }
      return rule;
    }
    if (is_form(part, {"repeat", "min", "max"})) {
      return build_.repeat(add(part.at("repeat")), count(part, "min", 0),
                           count(part, "max", kUnbounded));
    }
    if (is_form(part, {"regex"})) {
      return build_.text(compile_regex(part.at("regex").as_string(), Match::whole, build_.budget),
                         Spelling::raw);
    }
    if (is_form(part, {"text_without"})) {
      std::vector<std::string> markers;
      for (const Json& each : part.at("text_without").elements()) {
        markers.emplace_back(each.as_string());
      }
      return build_.text(text_without(markers, build_.budget), Spelling::raw);
    }
    if (is_form(part, {"json_schema", "ref", "quote", "bare_until"})) {
      return add_json(part.at("json_schema"), part.string_or("ref", "#"), notation_of(part),
                      build_);
    }
    part.reject("needs one of any_of, repeat, regex, text_without and json_schema");
  }

 private:
  /// Whether the object has the first of `keys`. It may then have only those.
  static bool is_form(const Json& part, std::initializer_list<std::string_view> keys) {
    if (!part.contains(*keys.begin())) {
      return false;
    }
    for (const Json& member : part.members()) {
      if (std::find(keys.begin(), keys.end(), member.key()) == keys.end()) {
        member.reject(fmt::format("does not go with {}", *keys.begin()));
      }
    }
    return true;
  }

  static std::int32_t count(const Json& part, std::string_view key, std::int32_t usual) {
    const auto given = part.find(key);
    return given ? static_cast<std::int32_t>(given->as_int(0, kUnbounded - 1)) : usual;
  }

  Rule marker(std::string_view text) {
    const auto token = tokenizer_.token_to_id(text);
    return token && tokenizer_.is_special(*token) && *token < vocabulary_size_
               ? build_.token(*token)
               : build_.literal(text);
  }

  Notation notation_of(const Json& part) {
    Notation notation{.is_bare = part.contains("bare_until")};
    if (const auto quote = part.find("quote")) {
      notation.delimiter = quote->as_string();
      notation.quote = marker(notation.delimiter);
    }
    notation.delimiter = std::string(part.string_or("bare_until", notation.delimiter));
    return notation;
  }

  const Tokenizer& tokenizer_;
  std::int64_t vocabulary_size_;
  GrammarBuilder& build_;
};

/// The constraint as one text, which is empty if there is none.
std::string describe(const GenerateOptions& options) {
  std::string text;
  const auto add = [&](std::string_view name, std::string_view value) {
    if (!text.empty() && !text.starts_with(name)) {
      fail_invalid("give only one of json_schema, regex, choices and structure");
    }
    if (text.size() + value.size() > kMaxConstraintBytes ||
        valid_utf8_size(value) != value.size()) {
      fail_invalid("{} must be UTF-8 of at most {} bytes", name, kMaxConstraintBytes);
    }
    text += fmt::format("{} {} {}", text.empty() ? name : "", value.size(), value);
  };
  for (const auto& [name, value] : {std::pair{"json_schema", &options.json_schema},
                                    {"regex", &options.regex},
                                    {"structure", &options.structure_json}}) {
    if (*value) {
      add(name, **value);
    }
  }
  if (options.choices) {
    if (options.choices->empty()) {
      fail_invalid("choices must not be empty");
    }
    for (const std::string& choice : *options.choices) {
      add("choices", choice);
    }
  }
  return text;
}

Grammar compile(const GenerateOptions& options, const Tokenizer& tokenizer,
                std::int64_t vocabulary_size) {
  GrammarBuilder builder;
  Rule start = kDone;
  if (options.json_schema) {
    start = add_json(Json::parse(*options.json_schema, "json_schema"), "#", {}, builder);
  } else if (options.regex) {
    start =
        builder.text(compile_regex(*options.regex, Match::whole, builder.budget), Spelling::raw);
  } else if (options.choices) {
    start = builder.text(one_of(*options.choices, builder.budget), Spelling::raw);
  } else if (options.structure_json) {
    start = Structure(tokenizer, vocabulary_size, builder)
                .add(Json::parse(*options.structure_json, "structure"));
  }
  return std::move(builder).finish(start);
}

}  // namespace

std::optional<Matcher> Constraints::matcher_for(const GenerateOptions& options,
                                                const std::vector<std::int32_t>& stop_tokens) {
  std::string text = describe(options);
  if (text.empty()) {
    return std::nullopt;
  }
  if (!tokenizer_) {
    fail_invalid("constrained output needs a tokenizer, and this model has none");
  }
  Key key{std::move(text), stop_tokens};
  std::unique_lock lock(mutex_);
  if (!vocabulary_) {
    vocabulary_ = std::make_shared<Vocabulary>(*tokenizer_, vocabulary_size_);
  }
  latest_.remove_if([](const auto& entry) { return entry.second.is_bloated(); });
  for (auto entry = latest_.begin(); entry != latest_.end(); ++entry) {
    if (entry->first == key) {
      latest_.splice(latest_.begin(), latest_, entry);
      return entry->second;
    }
  }
  lock.unlock();
  Matcher matcher(compile(options, *tokenizer_, vocabulary_size_), vocabulary_, stop_tokens);
  lock.lock();
  latest_.emplace_front(std::move(key), matcher);
  if (latest_.size() > kKeptConstraints) {
    latest_.pop_back();
  }
  return matcher;
}

}  // namespace treadle::engine::grammar
