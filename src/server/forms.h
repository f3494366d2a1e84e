// How each family of models writes its reasoning and its tool calls. One table serves both the
// parser that reads them and the constraint that enforces them.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "treadle/model.h"

namespace treadle::server {

/// A text, cut so that whatever may be a special token is a piece of its own.
using Pieces = std::vector<std::string_view>;
std::string joined(const Pieces& pieces);
std::string_view trimmed(std::string_view text);

struct ReasoningForm {
  Pieces open{};
  Pieces close{};
};

/// Calls are written as: opening, then for each `begin before_name NAME after_name ARGUMENTS end`,
/// with `between` between them, then closing.
struct ToolForm {
  enum class Syntax {
    object,   ///< The name and the JSON arguments are members of one JSON object.
    json,     ///< The arguments are JSON.
    xml,      ///< Each argument is <parameter=NAME>VALUE</parameter>.
    quoted,   ///< As JSON, but with bare keys, and strings between two `quote`.
    harmony,  ///< As json, among messages that each have a channel.
  };

  /// What tells that calls come; empty if they start with a brace.
  std::string_view trigger() const {
    return !opening.empty() ? opening[0] : begin.empty() ? "" : begin[0];
  }

  /// All of these are in a conversation with a call, as the model's template writes it.
  Pieces signs;
  Syntax syntax;
  Pieces opening{}, begin{}, before_name{}, after_name{}, end{}, between{}, closing{};
  std::string_view quote{};
  /// Whether the family's templates take only one call in a turn.
  bool is_single = false;
  /// Whether they take only ids of nine letters and digits.
  bool has_short_ids = false;
};

struct ModelForms {
  /// Renders a trial conversation, since only the chat template knows.
  static ModelForms of(const Model& model);

  bool is_harmony() const { return tools != nullptr && tools->syntax == ToolForm::Syntax::harmony; }
  /// Of an earlier turn. Harmony's template refuses it beside text and a call, and else skips it.
  bool takes_reasoning_beside(std::string_view text) const { return text.empty() || !is_harmony(); }

  const ReasoningForm* reasoning = nullptr;
  /// The template's variables that turn reasoning off, as a JSON object; empty if there are none.
  std::string_view without_reasoning{};
  const ToolForm* tools = nullptr;
  /// Whether the template takes earlier calls' arguments as JSON text, instead of as objects.
  bool takes_argument_text = false;
  /// Whether it tells the model of its tools. DeepSeek's write calls, but leave that to the prompt.
  bool describes_tools = true;
};

/// Where the prompt leaves the model.
enum class Start { before_reasoning, in_reasoning, in_answer };
Start start_of(const ModelForms& forms, std::string_view end_of_prompt);

}  // namespace treadle::server
