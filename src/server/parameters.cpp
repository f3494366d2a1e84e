#include "server/parameters.h"

#include <algorithm>
#include <limits>

#include "core/fail.h"

namespace treadle::server {
namespace {

using Names = std::initializer_list<std::string_view>;

constexpr std::size_t kMaxPrompts = 2048;
constexpr std::size_t kMaxParameters = 128;
constexpr std::size_t kMaxRepeatedBytes = std::size_t{64} << 20;
constexpr std::int64_t kDefaultCompletionTokens = 16;
constexpr std::int64_t kUntilTheContextIsFull = std::numeric_limits<std::int32_t>::max();

bool is_among(std::string_view name, Names names) {
  return std::ranges::find(names, name) != names.end();
}

/// It has been read already, is for OpenAI's own records, or has the value that asks for nothing.
bool is_harmless(const Json& member) {
  const std::string_view name = member.key();
  const auto is = [&](std::string_view key, std::string_view value) {
    return name == key && member.dump() == value;
  };
  return member.is_null() ||
         is_among(name, {"model", "user", "metadata", "store", "service_tier", "safety_identifier",
                         "prompt_cache_key", "prompt_cache_retention", "prediction"}) ||
         is("modalities", R"(["text"])") || is("verbosity", R"("medium")") ||
         is("truncation", R"("disabled")") || is("background", "false") || is("suffix", R"("")");
}

/// Gives the engine's parser `settings`, and the members of `body` that are not among `own`.
GenerationParameters read_settings(const Json& body, Object settings, Names own,
                                   std::int64_t max_tokens) {
  if (body.size() > kMaxParameters) {
    fail_invalid("the request has {} parameters; the limit is {}", body.size(), kMaxParameters);
  }
  GenerationParameters parameters{.streams = body.bool_or("stream", false)};
  if (const auto options = body.find("stream_options")) {
    refuse_others(*options, {"include_usage", "include_obfuscation"});
    parameters.streams_usage = options->bool_or("include_usage", false);
  }
  for (const Json& member : body.members()) {
    const std::string_view name = member.key();
    if (name == "seed" && member.is_integer() && member.as_int() < 0) {
      settings.json(name, std::to_string(static_cast<std::uint64_t>(member.as_int())));
    } else if (!is_harmless(member) && !is_among(name, own) &&
               !is_among(name, {"stream", "stream_options"})) {
      // Other servers' spelling, which their load generators send.
      settings.json(name == "ignore_eos" ? "ignore_end_tokens" : name, member.dump());
    }
  }
  GenerateRequest& request = parameters.prompts.emplace_back();
  request.options.max_tokens = max_tokens;
  request.chat.on_warning = [](std::string_view warning) {
    throw ApiError(400, std::string(warning), "unsupported_parameter");
  };
  read_request(settings.text(), request);
  if (!request.ignored_fields.empty()) {
    refuse_parameter(request.ignored_fields.front());
  }
  return parameters;
}

/// Describes the tools at the end of the system message, for a template that does not.
std::string with_description(const std::string& messages, const ToolUse& use,
                             const ToolForm& form) {
  const Json given = Json::parse("[" + messages + "]", "messages");
  const bool has_system = given.size() > 0 && given.at(0).string_or("role", "") == "system";
  const std::string content = fmt::format(
      "{}{}You can call these tools:\n{}\n\nWrite a call as follows, with the arguments as an "
      "object:\n{}{}{}NAME{}ARGUMENTS{}{}",
      has_system ? given.at(0).string_or("content", "") : "", has_system ? "\n\n" : "",
      use.for_template, joined(form.opening), joined(form.begin), joined(form.before_name),
      joined(form.after_name), joined(form.end), joined(form.closing));
  std::string all = Object().string("role", "system").string("content", content).text();
  for (std::size_t index = has_system ? 1 : 0; index < given.size(); ++index) {
    append_element(all, given.at(index).dump());
  }
  return all;
}

/// Adds to `settings` all that is for the chat template: messages, tools and the effort to think.
ToolUse read_conversation(std::string messages, const Json& body, const ModelForms& forms,
                          const std::optional<Json>& effort, Object& settings) {
  ToolUse use = ToolUse::read(body);
  if (!use.tools.empty()) {
    if (forms.tools == nullptr) {
      refuse_parameter("tools", "the model's chat template has no form of call that is known");
    }
    if (forms.describes_tools) {
      settings.json("tools", use.for_template);
    } else {
      messages = with_description(messages, use, *forms.tools);
    }
  }
  settings.list("messages", messages);
  if (effort && body.find("template_variables")) {
    effort->reject("cannot go with template_variables; use chat_template_kwargs");
  }
  if (effort && effort->as_string() != "none") {
    settings.object("template_variables", Object().json("reasoning_effort", effort->dump()));
  } else if (effort && !forms.without_reasoning.empty()) {
    settings.json("template_variables", forms.without_reasoning);
  } else if (effort && forms.reasoning != nullptr) {
    refuse_parameter("reasoning_effort", "the model's chat template cannot turn reasoning off");
  }
  return use;
}

/// No part may name a file or a URL: anything but text is refused.
std::string text_of(const Json& content) {
  if (!content.is_array()) {
    return std::string(content.as_string());
  }
  std::string text;
  for (const Json& part : content.elements()) {
    const Json type = part.at("type");
    if (!is_among(type.as_string(), {"text", "input_text", "output_text", "reasoning_text"})) {
      type.reject(fmt::format("is {}, but only text is supported", type.dump()));
    }
    text.append(text.empty() ? "" : "\n").append(part.at("text").as_string());
  }
  return text;
}

Object start_message(const Json& message) {
  const Json role = message.at("role");
  if (!is_among(role.as_string(), {"system", "developer", "user", "assistant", "tool"})) {
    role.reject("must be system, developer, user, assistant or tool");
  }
  const bool may_be_silent = role.as_string() == "assistant" && !message.find("content");
  return Object()
      .string("role", role.as_string() == "developer" ? "system" : role.as_string())
      .string("content", may_be_silent ? "" : text_of(message.at("content")));
}

/// An earlier call, with its arguments as the template takes them.
std::string read_call(std::string_view id, const Json& function, const ModelForms& forms) {
  const Json given = function.at("arguments");
  std::string arguments = given.is_string() ? std::string(given.as_string()) : given.dump();
  arguments =
      forms.takes_argument_text
          ? json_string(arguments)
          : Json::parse(arguments.empty() ? "{}" : arguments, "an earlier call's arguments").dump();
  return Object()
      .string("id", id)
      .string("type", "function")
      .object("function",
              Object().string("name", function.at("name").as_string()).json("arguments", arguments))
      .text();
}

/// The messages as templates expect them: with text for content, and no developer role.
std::string read_messages(const Json& messages, const ModelForms& forms) {
  std::string list;
  for (const Json& message : messages.elements()) {
    Object plain = start_message(message);
    const bool drops_reasoning =
        message.find("content") && !forms.takes_reasoning_beside(text_of(message.at("content")));
    for (const Json& member : message.members()) {
      if (member.is_null() || is_among(member.key(), {"role", "content"}) ||
          (drops_reasoning && member.key() == "reasoning_content")) {
        continue;
      }
      if (is_among(member.key(), {"audio", "function_call"})) {
        member.reject("is not supported");
      }
      if (member.key() != "tool_calls") {
        plain.json(member.key(), member.dump());
      } else if (member.size() > 0) {
        std::string calls;
        for (const Json& call : member.elements()) {
          append_element(calls, read_call(call.string_or("id", ""), call.at("function"), forms));
        }
        plain.list("tool_calls", calls);
      }
    }
    append_element(list, plain.text());
  }
  return list;
}

/// Gathers the items that make up one turn of the assistant.
struct AssistantTurn {
  void end(std::string& messages, const ModelForms& forms) {
    if (has_begun) {
      Object message = Object().string("role", "assistant").string("content", content);
      if (!reasoning.empty() && forms.takes_reasoning_beside(content)) {
        message.string("reasoning_content", reasoning);
      }
      append_element(messages,
                     (calls.empty() ? message : message.list("tool_calls", calls)).text());
    }
    *this = {};
  }

  bool has_begun = false;
  std::string reasoning, content, calls;
};

/// The Responses API's instructions and input, as messages.
std::string read_input(const Json& body, const ModelForms& forms) {
  std::string messages;
  AssistantTurn turn;
  const auto add = [&](const Object& message) {
    turn.end(messages, forms);
    append_element(messages, message.text());
  };
  if (const auto instructions = body.find("instructions")) {
    add(Object().string("role", "system").string("content", instructions->as_string()));
  }
  const Json input = body.at("input");
  if (!input.is_array()) {
    add(Object().string("role", "user").string("content", input.as_string()));
    return messages;
  }
  for (const Json& item : input.elements()) {
    const std::string_view type = item.string_or("type", "message");
    if (type == "function_call_output") {
      add(Object()
              .string("role", "tool")
              .string("tool_call_id", item.at("call_id").as_string())
              .string("content", text_of(item.at("output"))));
      continue;
    }
    if (type == "message" && item.at("role").as_string() != "assistant") {
      add(start_message(item));
      continue;
    }
    if (type == "message") {
      turn.content += (turn.content.empty() ? "" : "\n") + text_of(item.at("content"));
    } else if (type == "reasoning") {
      turn.reasoning += item.find("content") ? text_of(item.at("content")) : "";
    } else if (type == "function_call") {
      append_element(turn.calls, read_call(item.at("call_id").as_string(), item, forms));
    } else {
      item.at("type").reject(fmt::format("is {}, which is not supported", json_string(type)));
    }
    turn.has_begun = true;
  }
  turn.end(messages, forms);
  return messages;
}

}  // namespace

void limit_repetition(std::string_view what, std::size_t bytes, std::size_t count) {
  if (count > 1 && bytes * count > kMaxRepeatedBytes) {
    fail_invalid("the {} bytes of {} count for each of {} inputs; the limit for all is {}", bytes,
                 what, count, kMaxRepeatedBytes);
  }
}

void refuse_others(const Json& body, Names known) {
  for (const Json& member : body.members()) {
    if (!is_harmless(member) && !is_among(member.key(), known)) {
      refuse_parameter(member.key());
    }
  }
}

GenerationParameters read_chat(const Json& body, const ModelForms& forms) {
  Object settings;
  ToolUse use = read_conversation(read_messages(body.at("messages"), forms), body, forms,
                                  body.find("reasoning_effort"), settings);
  GenerationParameters parameters =
      read_settings(body, settings,
                    {"messages", "tools", "tool_choice", "parallel_tool_calls", "reasoning_effort"},
                    kUntilTheContextIsFull);
  parameters.tool_use = std::move(use);
  return parameters;
}

GenerationParameters read_completion(const Json& body) {
  const Json prompt = body.at("prompt");
  const bool is_batch = prompt.is_array() && prompt.size() > 0 && !prompt.at(0).is_number();
  if (is_batch && prompt.size() > kMaxPrompts) {
    prompt.reject(fmt::format("has {} prompts; the limit is {}", prompt.size(), kMaxPrompts));
  }
  if (is_batch) {
    limit_repetition("the settings", body.dump().size() - prompt.dump().size(), prompt.size());
  }
  const auto alone = [](const Json& one) { return Object().json("prompt", one.dump()); };
  GenerationParameters parameters =
      read_settings(body, alone(is_batch ? prompt.at(0) : prompt), {"prompt", "echo", "best_of"},
                    kDefaultCompletionTokens);
  for (std::size_t index = 1; is_batch && index < prompt.size(); ++index) {
    read_request(alone(prompt.at(index)).text(), parameters.prompts.emplace_back());
  }
  for (GenerateRequest& request : parameters.prompts) {
    request.raw = true;
  }
  const GenerateOptions& options = parameters.prompts.front().options;
  if (const std::int64_t best_of = body.int_or("best_of", 1);
      best_of != 1 && best_of != options.n) {
    refuse_parameter("best_of", "it must equal n");
  }
  parameters.echoes = body.bool_or("echo", false);
  if (parameters.echoes && (options.logprobs || options.top_logprobs > 0)) {
    refuse_parameter("echo", "the prompt's log-probabilities are not computed");
  }
  return parameters;
}

GenerationParameters read_response(const Json& body, const ModelForms& forms) {
  for (const std::string_view name : {"previous_response_id", "conversation", "prompt"}) {
    if (body.find(name)) {
      refuse_parameter(name, "the server stores nothing, so send the whole conversation as input");
    }
  }
  for (const std::string_view name : {"n", "messages"}) {
    if (body.find(name)) {
      refuse_parameter(name);
    }
  }
  for (const auto& [name, own] : {std::pair{"max_tokens", "max_output_tokens"},
                                  {"max_completion_tokens", "max_output_tokens"},
                                  {"response_format", "text"}}) {
    if (body.find(name) && body.find(own)) {
      refuse_parameter(name, fmt::format("it cannot go with {}", own));
    }
  }
  Object settings;
  if (const auto limit = body.find("max_output_tokens")) {
    settings.integer("max_tokens", limit->as_int(0, kUntilTheContextIsFull));
  }
  if (const auto include = body.find("include")) {
    for (const Json& extra : include->elements()) {
      if (extra.as_string() == "message.output_text.logprobs") {
        settings.json("logprobs", "true");
      } else if (extra.as_string() != "reasoning.encrypted_content") {
        refuse_parameter("include", extra.dump());
      }
    }
  }
  if (const auto text = body.find("text")) {
    refuse_others(*text, {"format"});
    if (const auto format = text->find("format")) {
      // The same as a chat's, but for one level of nesting.
      const Object nested =
          Object().string("type", "json_schema").json("json_schema", format->dump());
      settings.json("response_format", format->at("type").as_string() == "json_schema"
                                           ? nested.text()
                                           : format->dump());
    }
  }
  const auto reasoning = body.find("reasoning");
  if (reasoning) {
    refuse_others(*reasoning, {"effort", "summary"});
  }
  ToolUse use = read_conversation(read_input(body, forms), body, forms,
                                  reasoning ? reasoning->find("effort") : std::nullopt, settings);
  GenerationParameters parameters =
      read_settings(body, settings,
                    {"input", "instructions", "max_output_tokens", "include", "text", "tools",
                     "tool_choice", "parallel_tool_calls", "reasoning"},
                    kUntilTheContextIsFull);
  parameters.tool_use = std::move(use);
  return parameters;
}

}  // namespace treadle::server
