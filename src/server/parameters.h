// Reads the bodies of the three generating endpoints into the engine's requests.
#pragma once

#include <initializer_list>
#include <string_view>
#include <vector>

#include "server/replies.h"
#include "server/tools.h"
#include "treadle/request.h"

namespace treadle::server {

struct GenerationParameters {
  /// At least one. They differ only in their prompts, and the first alone has the settings.
  std::vector<GenerateRequest> prompts;
  ToolUse tool_use{};
  bool streams = false;
  bool streams_usage = false;
  bool echoes = false;
};

/// These throw for any parameter that would change the result and cannot be applied.
GenerationParameters read_chat(const Json& body, const ModelForms& forms);
GenerationParameters read_completion(const Json& body);
GenerationParameters read_response(const Json& body, const ModelForms& forms);

/// Refuses `count` inputs that each come with `bytes` of `what`, if that is too much in all.
void limit_repetition(std::string_view what, std::size_t bytes, std::size_t count);

/// Refuses the members that are not null, not harmless and not among `known`.
void refuse_others(const Json& body, std::initializer_list<std::string_view> known);

}  // namespace treadle::server
