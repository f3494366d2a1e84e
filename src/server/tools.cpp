#include "server/tools.h"

#include <algorithm>
#include <cctype>

#include "core/fail.h"

namespace treadle::server {
namespace {

using Syntax = ToolForm::Syntax;

constexpr std::size_t kMaxTools = 512;
constexpr std::size_t kMaxNameBytes = 128;
constexpr std::size_t kMaxStructureBytes = std::size_t{1} << 20;

/// Chats put a function's members in an object of their own, and responses do not.
Json function_of(const Json& entry) {
  if (entry.at("type").as_string() != "function") {
    entry.at("type").reject("must be function");
  }
  return entry.find("function").value_or(entry);
}

Tool read_tool(const Json& function) {
  const std::string_view name = function.at("name").as_string();
  const auto is_allowed = [](unsigned char letter) {
    return std::isalnum(letter) != 0 || letter == '_' || letter == '-' || letter == '.';
  };
  if (name.empty() || name.size() > kMaxNameBytes ||
      !std::all_of(name.begin(), name.end(), is_allowed)) {
    function.at("name").reject(fmt::format(
        "must be up to {} letters, digits, dots, hyphens and underscores", kMaxNameBytes));
  }
  const Json parameters =
      function.find("parameters")
          .value_or(Json::parse(R"({"type":"object","properties":{},"additionalProperties":false})",
                                "parameters"));
  if (parameters.string_or("type", "object") != "object") {
    parameters.at("type").reject("must be object");
  }
  return {std::string(name), parameters, function.bool_or("strict", false)};
}

// The parts of a structure, as docs/constraints.md defines them.

std::string list_of(std::initializer_list<std::string> parts) {
  std::string elements;
  for (const std::string& part : parts) {
    append_element(elements, part);
  }
  return "[" + elements + "]";
}

std::string pieces(const Pieces& texts) {
  std::string elements;
  for (const std::string_view text : texts) {
    append_element(elements, json_string(text));
  }
  return "[" + elements + "]";
}

std::string any_of(const std::string& list) {
  return Object().json("any_of", list).text();
}

std::string maybe(const std::string& part) {
  return any_of(list_of({"[]", part}));
}

std::string text_without(const Pieces& markers) {
  return Object().json("text_without", pieces(markers)).text();
}

std::string matching(std::string_view pattern) {
  return Object().string("regex", pattern).text();
}

/// A call's arguments are an object, even if its schema does not say so.
std::string as_object(const Json& schema) {
  Object whole = Object().string("type", "object");
  for (const Json& member : schema.members()) {
    if (member.key() != "type") {
      whole.json(member.key(), member.dump());
    }
  }
  return whole.text();
}

std::string xml_parameter(const std::string& name, const std::string& value) {
  return list_of({R"("<parameter=")", name, R"(">\n")", value, R"("\n</parameter>\n")"});
}

std::string xml_arguments(const Tool& tool) {
  const Json& schema = tool.parameters;
  for (const Json& member : schema.members()) {
    const Pieces known{"type",  "properties",  "required", "additionalProperties", "$defs",
                       "title", "description", "$schema",  "definitions"};
    if (std::find(known.begin(), known.end(), member.key()) == known.end()) {
      member.reject("is not enforced at the top of a tool's schema, in this model's form of call");
    }
  }
  const Json none = Json::parse("{}", "properties");
  const Json properties = schema.find("properties").value_or(none);
  std::vector<std::string_view> required;
  if (const auto names = schema.find("required")) {
    for (const Json& name : names->elements()) {
      if (!properties.contains(required.emplace_back(name.as_string()))) {
        name.reject("is not among the properties");
      }
    }
  }
  const std::string whole = as_object(schema);
  std::string elements;
  for (const Json& property : properties.members()) {
    std::string reference = "#/properties/";
    for (const char letter : property.key()) {
      reference += letter == '~'   ? "~0"
                   : letter == '/' ? "~1"
                   : letter == '%' ? "%25"
                                   : std::string(1, letter);
    }
    // Only a property with references needs the rest of the schema.
    const std::string own = property.dump();
    Object value = own.find("\"$ref\"") == std::string::npos
                       ? Object().json("json_schema", own)
                       : Object().json("json_schema", whole).string("ref", reference);
    const std::string part = xml_parameter(json_string(property.key()),
                                           value.string("bare_until", "</parameter>").text());
    const bool is_required =
        std::find(required.begin(), required.end(), property.key()) != required.end();
    append_element(elements, is_required ? part : maybe(part));
    if (elements.size() > kMaxStructureBytes) {
      schema.reject("is too large to enforce");
    }
  }
  return "[" + elements + "]";
}

std::string arguments_of(const Tool& tool, const ToolForm& form, bool is_free) {
  if (form.syntax == Syntax::xml) {
    const std::string any = xml_parameter(matching(R"([\w.-]+)"), text_without({"</parameter>"}));
    return is_free ? Object().json("repeat", any).text() : xml_arguments(tool);
  }
  Object part =
      Object().json("json_schema", is_free ? R"({"type":"object"})" : as_object(tool.parameters));
  return (form.quote.empty() ? part : part.string("quote", form.quote)).text();
}

std::string calls_of(const ToolUse& use, const ToolForm& form, bool is_lenient) {
  std::string alternatives;
  for (const Tool& tool : use.tools) {
    if (use.named.empty() || use.named == tool.name) {
      append_element(alternatives,
                     list_of({json_string(tool.name), pieces(form.after_name),
                              arguments_of(tool, form, is_lenient && !tool.is_strict)}));
    }
  }
  const std::string call = list_of({pieces(form.begin), pieces(form.before_name),
                                    any_of("[" + alternatives + "]"), pieces(form.end)});
  const bool is_single = form.is_single || !use.is_parallel || !use.named.empty();
  const std::string more = Object().json("repeat", list_of({pieces(form.between), call})).text();
  return list_of({pieces(form.opening), call, is_single ? "" : more, pieces(form.closing)});
}

/// Takes the request's own constraint out of the options; empty if it has none.
std::string take_constraint(GenerateOptions& options) {
  std::vector<std::string> parts;
  if (options.json_schema) {
    parts.push_back(
        Object()
            .json("json_schema", Json::parse(*options.json_schema, "json_schema").dump())
            .text());
  }
  if (options.regex) {
    parts.push_back(matching(*options.regex));
  }
  if (options.choices) {
    parts.push_back(any_of(pieces({options.choices->begin(), options.choices->end()})));
  }
  if (options.structure_json) {
    parts.push_back(*options.structure_json);
  }
  if (parts.size() > 1) {
    fail_invalid("give only one of json_schema, regex, choices and structure");
  }
  options.json_schema = options.regex = options.structure_json = std::nullopt;
  options.choices.reset();
  return parts.empty() ? "" : parts[0];
}

std::string reasoning_of(const ModelForms& forms, Start start) {
  if (start == Start::in_answer) {
    return {};
  }
  const ReasoningForm& form = *forms.reasoning;
  const std::string rest = list_of({text_without({form.close[0]}), pieces(form.close),
                                    forms.is_harmony() ? "" : matching("\n{0,2}")});
  return start == Start::in_reasoning ? rest : maybe(list_of({pieces(form.open), rest}));
}

}  // namespace

ToolUse ToolUse::read(const Json& body) {
  ToolUse use{.is_parallel = body.bool_or("parallel_tool_calls", true)};
  const Json tools = body.find("tools").value_or(Json::parse("[]", "tools"));
  if (tools.size() > kMaxTools) {
    tools.reject(fmt::format("has more than {} entries", kMaxTools));
  }
  for (const Json& entry : tools.elements()) {
    const Json function = function_of(entry);
    const Tool tool = read_tool(function);
    if (use.find(tool.name) != nullptr) {
      function.at("name").reject("is that of an earlier tool");
    }
    use.tools.push_back(tool);
    const Object described = Object()
                                 .string("name", tool.name)
                                 .string("description", function.string_or("description", ""))
                                 .json("parameters", tool.parameters.dump());
    append_element(use.for_template,
                   Object().string("type", "function").object("function", described).text());
  }
  use.for_template = "[" + use.for_template + "]";

  const auto choice = body.find("tool_choice");
  const std::string_view word = !choice ? "auto" : choice->is_string() ? choice->as_string() : "";
  if (word == "none") {
    return {};
  }
  if (choice && word != "auto") {
    if (word != "required" && !choice->is_object()) {
      choice->reject("must be none, auto, required, or an object that names a function");
    }
    use.is_required = true;
    use.named = word == "required" ? "" : function_of(*choice).at("name").as_string();
    if (word == "required" ? use.tools.empty() : use.find(use.named) == nullptr) {
      choice->reject("asks for a tool that is not among the tools");
    }
  }
  return use;
}

const Tool* ToolUse::find(std::string_view name) const {
  const auto tool =
      std::find_if(tools.begin(), tools.end(), [&](const Tool& each) { return each.name == name; });
  return tool == tools.end() ? nullptr : &*tool;
}

void constrain(GenerateOptions& options, const ModelForms& forms, Start start, const ToolUse& use,
               bool is_lenient) {
  if (use.tools.empty() && start == Start::in_answer) {
    return;
  }
  std::string answer = take_constraint(options);
  const bool is_free = answer.empty();
  if (is_free && !use.is_required && (use.is_parallel || use.tools.empty()) &&
      std::none_of(use.tools.begin(), use.tools.end(),
                   [](const Tool& tool) { return tool.is_strict; })) {
    return;
  }
  const std::string calls = use.tools.empty() ? "" : calls_of(use, *forms.tools, is_lenient);
  // Text and then calls; or, where a call cannot follow text, one or the other.
  bool are_alternatives = !calls.empty();
  if (is_free && forms.tools->trigger().empty()) {
    answer = matching(R"([^{<\s][^]*)");
  } else if (is_free) {
    Pieces markers{forms.tools->trigger()};
    if (start == Start::before_reasoning) {
      markers.push_back(forms.reasoning->open[0]);
    }
    are_alternatives = forms.is_harmony();
    answer = list_of({text_without(markers), are_alternatives ? "" : maybe(calls)});
  }
  if (forms.is_harmony()) {
    answer = list_of({pieces({"<|channel|>", "final", "<|message|>"}), answer});
  }
  options.structure_json =
      list_of({reasoning_of(forms, start), use.is_required    ? calls
                                           : are_alternatives ? any_of(list_of({answer, calls}))
                                                              : answer});
}

}  // namespace treadle::server
