#include "treadle/request.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <limits>
#include <map>
#include <span>

#include "core/fail.h"
#include "engine/template/prompt.h"
#include "text/json.h"

namespace treadle {
namespace {

constexpr std::int32_t kMaxId = std::numeric_limits<std::int32_t>::max();

// How each type of option is spelled. The ranges of options are the model's to check.

void read(const Json& value, bool& target) {
  target = value.as_bool();
}

void read(const Json& value, std::int64_t& target) {
  target = value.as_int();
}

void read(const Json& value, std::int32_t& token) {
  token = static_cast<std::int32_t>(value.as_int(0, kMaxId));
}

void read(const Json& value, float& target) {
  const double number = value.as_double();
  if (std::isfinite(number) && std::abs(number) > std::numeric_limits<float>::max()) {
    value.reject("is too large");
  }
  target = static_cast<float>(number);
}

void read(const Json& value, std::string& target) {
  target = value.as_string();
}

template <typename Integer>
bool parse_digits(std::string_view text, Integer& target) {
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), target);
  return error == std::errc() && end == text.data() + text.size() && !text.starts_with('-');
}

void read(const Json& value, std::uint64_t& target) {
  if (!parse_digits(value.dump(), target)) {
    target = value.as_int(0, std::numeric_limits<std::int64_t>::max());
  }
}

void read(const Json& value, std::map<std::int32_t, float>& by_token) {
  by_token.clear();
  for (const Json& member : value.members()) {
    std::int32_t token = 0;
    if (!parse_digits(member.key(), token)) {
      member.reject("must have a token id for its key");
    }
    read(member, by_token[token]);
  }
}

/// A single value stands for a list of one.
template <typename Element>
void read(const Json& value, std::vector<Element>& target) {
  target.clear();
  if (!value.is_array()) {
    return read(value, target.emplace_back());
  }
  for (const Json& element : value.elements()) {
    read(element, target.emplace_back());
  }
}

template <typename Value>
void read(const Json& value, std::optional<Value>& target) {
  read(value, target.emplace());
}

template <typename Request>
struct Field {
  std::string_view name;
  void (*apply)(const Json& value, Request& request);
};

template <auto member, typename Request>
void option(const Json& value, Request& request) {
  read(value, request.options.*member);
}

template <auto member>
void chat_option(const Json& value, GenerateRequest& request) {
  read(value, request.chat.*member);
}

/// For a field that is not supported, but whose usual value asks for nothing.
void ignore_unless(bool is_usual, const Json& value, GenerateRequest& request) {
  if (!is_usual) {
    request.ignored_fields.emplace_back(value.key());
  }
}

/// Sets the template's variables to `members`, and keeps those that it has under other names.
void set_variables(const std::map<std::string_view, Json>& members, GenerateRequest& request) {
  JsonWriter variables;
  variables.begin_object();
  for (const Json& earlier : engine::read_variables(request.chat).members()) {
    if (!members.contains(earlier.key())) {
      variables.key(earlier.key()).value(earlier);
    }
  }
  for (const auto& [name, value] : members) {
    variables.key(name).value(value);
  }
  request.chat.variables_json = variables.end_object().text();
}

void template_variable(const Json& value, GenerateRequest& request) {
  set_variables({{value.key(), value}}, request);
}

std::map<std::string_view, Json> last_of_each_key(const Json& object) {
  std::map<std::string_view, Json> members;
  for (const Json& member : object.members()) {
    members[member.key()] = member;
  }
  return members;
}

void template_variables(const Json& value, GenerateRequest& request) {
  set_variables(last_of_each_key(value), request);
}

void prompt(const Json& value, GenerateRequest& request) {
  if (value.is_array()) {
    read(value, request.tokens);
  } else {
    read(value, request.text);
  }
}

void messages(const Json& value, GenerateRequest& request) {
  request.messages_json = value.dump();
}

/// OpenAI's older API gives a count here, which is its newer top_logprobs.
void logprobs(const Json& value, GenerateRequest& request) {
  request.options.logprobs = value.is_integer() || value.as_bool();
  if (value.is_integer()) {
    read(value, request.options.top_logprobs);
  }
}

/// max_tokens is read after its other name. Where both are given, the lower limit keeps to both.
void apply_both_limits(const Json& object, GenerateOptions& options) {
  if (const auto limit = object.find("max_completion_tokens")) {
    options.max_tokens = std::min(options.max_tokens, limit->as_int());
  }
}

void json_schema(const Json& value, GenerateRequest& request) {
  request.options.json_schema = value.is_string() ? std::string(value.as_string()) : value.dump();
}

void structure(const Json& value, GenerateRequest& request) {
  request.options.structure_json = value.dump();
}

void response_format(const Json& value, GenerateRequest& request) {
  const Json type = value.at("type");
  for (const Json& member : value.members()) {
    if (!member.is_null() && member.key() != "type" && member.key() != type.as_string()) {
      request.ignored_fields.push_back(fmt::format("response_format.{}", member.key()));
    }
  }
  if (type.as_string() == "text") {
    return;
  }
  // Fields are read in the order of their names.
  if (request.options.json_schema) {
    value.reject("cannot go with json_schema");
  }
  if (type.as_string() == "json_schema") {
    json_schema(value.at("json_schema").at("schema"), request);
  } else if (type.as_string() == "json_object") {
    request.options.json_schema = R"({"type":"object"})";
  } else {
    type.reject("must be text, json_object or json_schema");
  }
}

/// A request's own constraint replaces that of the defaults, whatever the kind of each.
void drop_replaced_constraint(const Json& object, GenerateOptions& options) {
  for (const char* name : {"json_schema", "regex", "choices", "structure", "response_format"}) {
    if (object.find(name)) {
      options.json_schema = options.regex = options.structure_json = std::nullopt;
      options.choices.reset();
    }
  }
}

void tool_choice(const Json& value, GenerateRequest& request) {
  ignore_unless(value.dump() == R"("auto")", value, request);
}

constexpr auto kGenerateFields = std::to_array<Field<GenerateRequest>>({
    {"prompt", prompt},
    {"messages", messages},
    {"tools", template_variable},
    {"documents", template_variable},
    {"chat_template_kwargs", template_variables},
    {"template_variables", template_variables},
    {"add_generation_prompt", chat_option<&ChatOptions::add_generation_prompt>},
    {"continue_final_message", chat_option<&ChatOptions::continue_final_message>},
    {"max_tokens", option<&GenerateOptions::max_tokens>},
    {"max_completion_tokens", option<&GenerateOptions::max_tokens>},
    {"temperature", option<&GenerateOptions::temperature>},
    {"top_k", option<&GenerateOptions::top_k>},
    {"top_p", option<&GenerateOptions::top_p>},
    {"min_p", option<&GenerateOptions::min_p>},
    {"seed", option<&GenerateOptions::seed>},
    {"stop", option<&GenerateOptions::stop>},
    {"stop_token_ids", option<&GenerateOptions::stop_token_ids>},
    {"ignore_end_tokens", option<&GenerateOptions::ignore_end_tokens>},
    {"repetition_penalty", option<&GenerateOptions::repetition_penalty>},
    {"presence_penalty", option<&GenerateOptions::presence_penalty>},
    {"frequency_penalty", option<&GenerateOptions::frequency_penalty>},
    {"logit_bias", option<&GenerateOptions::logit_bias>},
    {"logprobs", logprobs},
    {"top_logprobs", option<&GenerateOptions::top_logprobs>},
    {"n", option<&GenerateOptions::n>},
    {"keep_special_tokens", option<&GenerateOptions::keep_special_tokens>},
    {"json_schema", json_schema},
    {"regex", option<&GenerateOptions::regex>},
    {"choices", option<&GenerateOptions::choices>},
    {"structure", structure},
    {"response_format", response_format},
    {"tool_choice", tool_choice},
});

void text(const Json& value, EmbedRequest& request) {
  read(value, request.text);
}

void prompt_name(const Json& value, EmbedRequest& request) {
  read(value, request.options.prompt_name);
  request.options.prompt.reset();
}

constexpr auto kEmbedFields = std::to_array<Field<EmbedRequest>>({
    {"text", text},
    {"prompt_name", prompt_name},
});

template <typename Request>
void read_fields(const Json& object, std::span<const Field<Request>> fields, Request& request) {
  const std::optional<Json> id =
      object.contains("id") ? std::optional(object.at("id")) : std::nullopt;
  request.id_json = id ? id->dump() : "";
  for (const auto& [name, value] : last_of_each_key(object)) {
    if (name == "id" || value.is_null()) {
      continue;
    }
    if (const auto field = std::ranges::find(fields, name, &Field<Request>::name);
        field != fields.end()) {
      field->apply(value, request);
    } else {
      request.ignored_fields.emplace_back(name);
    }
  }
}

}  // namespace

void read_request(std::string_view json, GenerateRequest& request) {
  const Json record = Json::parse(json, "the record");
  request.text.reset();
  request.tokens.reset();
  request.messages_json.reset();
  if (record.is_string()) {
    return prompt(record, request);
  }
  if (record.is_array()) {
    return messages(record, request);
  }
  drop_replaced_constraint(record, request.options);
  read_fields<GenerateRequest>(record, kGenerateFields, request);
  apply_both_limits(record, request.options);
  if ((request.text || request.tokens) == request.messages_json.has_value()) {
    fail_invalid(R"(the object must have either "prompt" or "messages")");
  }
}

void read_request(std::string_view json, EmbedRequest& request) {
  const Json record = Json::parse(json, "the record");
  if (record.is_object()) {
    read_fields<EmbedRequest>(record, kEmbedFields, request);
  }
  text(record.is_object() ? record.at("text") : record, request);
}

std::vector<std::int32_t> encode_request(const Model& model, const GenerateRequest& request) {
  ChatOptions chat = request.chat;
  if (chat.max_prompt_tokens == 0) {
    chat.max_prompt_tokens = model.info().max_context;
  }
  if (request.messages_json) {
    return model.encode_chat_json(*request.messages_json, chat);
  }
  if (request.tokens) {
    engine::warn_that_no_template_is_used(chat);
    return *request.tokens;
  }
  if (!request.text) {
    fail_invalid("the request has no text, tokens or messages");
  }
  return request.raw ? engine::encode_plain(model.tokenizer(), *request.text, chat)
                     : model.encode_prompt(*request.text, chat);
}

}  // namespace treadle
