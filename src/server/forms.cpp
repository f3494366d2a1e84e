#include "server/forms.h"

#include <algorithm>

#include "treadle/error.h"

namespace treadle::server {
namespace {

using Syntax = ToolForm::Syntax;

/// The first that fits counts.
const std::vector<ToolForm>& tool_forms() {
  constexpr std::string_view kCallsBegin = "<｜tool▁calls▁begin｜>";
  constexpr std::string_view kCallBegin = "<｜tool▁call▁begin｜>";
  constexpr std::string_view kSeparator = "<｜tool▁sep｜>";
  constexpr std::string_view kCallEnd = "<｜tool▁call▁end｜>";
  constexpr std::string_view kCallsEnd = "<｜tool▁calls▁end｜>";
  static const std::vector<ToolForm> forms{
      // gpt-oss
      {.signs = {"<|channel|>", "functions.trial_tool"},
       .syntax = Syntax::harmony,
       .begin = {"<|channel|>"},
       .before_name = {"commentary to=functions."},
       .after_name = {" ", "<|constrain|>", "json", "<|message|>"},
       .is_single = true},
      // Qwen3-Coder and Qwen3.5
      {.signs = {"<tool_call>", "<function=trial_tool>"},
       .syntax = Syntax::xml,
       .begin = {"<tool_call>"},
       .before_name = {"\n<function="},
       .after_name = {">\n"},
       .end = {"</function>\n", "</tool_call>"},
       .between = {"\n"}},
      // Qwen2.5, Qwen3 and Hermes
      {.signs = {"<tool_call>\n{\"name\": \"trial_tool\""},
       .syntax = Syntax::object,
       .begin = {"<tool_call>"},
       .before_name = {"\n{\"name\": \""},
       .after_name = {R"(", "arguments": )"},
       .end = {"}", "\n", "</tool_call>"},
       .between = {"\n"}},
      // Mistral, newest first
      {.signs = {"[TOOL_CALLS]trial_tool", "[ARGS]"},
       .syntax = Syntax::json,
       .begin = {"[TOOL_CALLS]"},
       .after_name = {"[ARGS]"},
       .has_short_ids = true},
      {.signs = {"[TOOL_CALLS]", R"([{"name": "trial_tool")"},
       .syntax = Syntax::object,
       .opening = {"[TOOL_CALLS]", "["},
       .before_name = {R"({"name": ")"},
       .after_name = {R"(", "arguments": )"},
       .end = {"}"},
       .between = {", "},
       .closing = {"]"},
       .has_short_ids = true},
      // DeepSeek V3 and R1, then V3.1
      {.signs = {kCallBegin, "trial_tool\n```json"},
       .syntax = Syntax::json,
       .opening = {kCallsBegin},
       .begin = {kCallBegin},
       .before_name = {"function", kSeparator},
       .after_name = {"\n```json\n"},
       .end = {"\n```", kCallEnd},
       .between = {"\n"},
       .closing = {kCallsEnd}},
      {.signs = {kCallBegin, "trial_tool<｜tool▁sep｜>"},
       .syntax = Syntax::json,
       .opening = {kCallsBegin},
       .begin = {kCallBegin},
       .after_name = {kSeparator},
       .end = {kCallEnd},
       .closing = {kCallsEnd}},
      // Gemma 4, then FunctionGemma
      {.signs = {"<|tool_call>call:trial_tool"},
       .syntax = Syntax::quoted,
       .begin = {"<|tool_call>"},
       .before_name = {"call:"},
       .end = {"<tool_call|>"},
       .quote = "<|\"|>"},
      {.signs = {"<start_function_call>call:trial_tool"},
       .syntax = Syntax::quoted,
       .begin = {"<start_function_call>"},
       .before_name = {"call:"},
       .end = {"<end_function_call>"},
       .quote = "<escape>"},
      // Llama 3
      {.signs = {R"({"name": "trial_tool", "parameters": )"},
       .syntax = Syntax::object,
       .before_name = {R"({"name": ")"},
       .after_name = {R"(", "parameters": )"},
       .end = {"}"},
       .between = {"; "},
       .is_single = true}};
  return forms;
}

const std::vector<ReasoningForm>& reasoning_forms() {
  static const std::vector<ReasoningForm> forms{
      {{"<|channel|>", "analysis", "<|message|>"}, {"<|end|>", "<|start|>", "assistant"}},
      {{"<|channel>", "thought\n"}, {"<channel|>"}},
      {{"[THINK]"}, {"[/THINK]"}},
      {{"<think>"}, {"</think>"}}};
  return forms;
}

/// Empty if the template refuses it.
std::string render_trial(const Model& model, std::string_view arguments, ModelForms& forms) {
  const std::string messages =
      R"([{"role":"user","content":"a"},{"role":"assistant","content":"","tool_calls":[)"
      R"({"id":"trial1234","type":"function","function":{"name":"trial_tool","arguments":)" +
      std::string(arguments) +
      R"(}}]},{"role":"tool","name":"trial_tool","tool_call_id":"trial1234","content":"b"}])";
  try {
    return model.render_chat_json(
        messages,
        {.variables_json =
             R"({"tools":[{"type":"function","function":{"name":"trial_tool","description":"c",)"
             R"("parameters":{"type":"object","properties":{"key":{"type":"string",)"
             R"("description":"d"}},"required":["key"]}}}]})",
         .on_warning = [&](std::string_view warning) {
           forms.describes_tools &= !warning.starts_with("\"tools\"");
         }});
  } catch (const Error&) {
    return {};
  }
}

/// The first of the families' switches that the template takes.
std::string_view find_switch_of_reasoning(const Model& model) {
  for (const std::string_view variables : {R"({"enable_thinking":false})", R"({"thinking":false})",
                                           R"({"reasoning_effort":"none"})"}) {
    bool is_used = true;
    try {
      model.render_chat_json(R"([{"role":"user","content":"a"}])",
                             {.variables_json = std::string(variables),
                              .on_warning = [&](std::string_view) { is_used = false; }});
    } catch (const Error&) {
      continue;
    }
    if (is_used) {
      return variables;
    }
  }
  return {};
}

}  // namespace

std::string joined(const Pieces& pieces) {
  std::string text;
  for (const std::string_view piece : pieces) {
    text += piece;
  }
  return text;
}

std::string_view trimmed(std::string_view text) {
  constexpr std::string_view kSpace = " \t\r\n";
  text.remove_prefix(std::min(text.find_first_not_of(kSpace), text.size()));
  return text.substr(0, text.find_last_not_of(kSpace) + 1);
}

ModelForms ModelForms::of(const Model& model) {
  ModelForms forms;
  if (!model.info().has_chat_template) {
    return forms;
  }
  std::string trial = render_trial(model, R"({"key":"e"})", forms);
  // A template that expects text fails on an object, or prints it as Python would.
  if (trial.empty() || trial.find("{'key'") != std::string::npos) {
    trial = render_trial(model, R"("{\"key\": \"e\"}")", forms);
    forms.takes_argument_text = !trial.empty();
  }
  const auto is_written = [&](std::string_view sign) { return trial.find(sign) != trial.npos; };
  for (const ToolForm& form : tool_forms()) {
    if (forms.tools == nullptr && std::all_of(form.signs.begin(), form.signs.end(), is_written)) {
      forms.tools = &form;
    }
  }
  for (const ReasoningForm& form : reasoning_forms()) {
    const bool is_harmony = &form == reasoning_forms().data();
    if (forms.reasoning == nullptr &&
        (is_harmony ? forms.is_harmony()
                    : is_written(form.open[0]) || model.tokenizer().token_to_id(form.open[0]))) {
      forms.reasoning = &form;
    }
  }
  // Harmony's template prints any effort, but its models always reason.
  forms.without_reasoning = forms.is_harmony() ? "" : find_switch_of_reasoning(model);
  return forms;
}

Start start_of(const ModelForms& forms, std::string_view end_of_prompt) {
  const std::string_view end = trimmed(end_of_prompt);
  if (forms.reasoning == nullptr) {
    return Start::in_answer;
  }
  if (forms.is_harmony()) {
    return end.ends_with("<|start|>assistant") ? Start::before_reasoning : Start::in_answer;
  }
  return end.ends_with(trimmed(joined(forms.reasoning->open))) ? Start::in_reasoning
         : end.ends_with(forms.reasoning->close[0])            ? Start::in_answer
                                                               : Start::before_reasoning;
}

}  // namespace treadle::server
