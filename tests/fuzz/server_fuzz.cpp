// Any body is refused with a 400, or gives at least one prompt, whose messages are JSON. And
// the same bytes, as a model's tool call, are parsed to their end.
#include <cstdint>

#include "fuzz/fuzzing.h"
#include "server/output_parser.h"
#include "server/parameters.h"

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using namespace treadle;
  const std::string_view text(reinterpret_cast<const char*>(data), size);
  const server::ToolForm form{.syntax = static_cast<server::ToolForm::Syntax>(size % 4),
                              .begin = {"<call>"},
                              .after_name = {">"},
                              .quote = size % 4 == 3 ? "<q>" : ""};
  const server::ModelForms forms{.tools = &form};
  const auto use = std::make_shared<server::ToolUse>(
      server::ToolUse{.tools = {{.name = "f", .parameters = Json::parse("{}", "")}}});
  server::OutputParser(forms, server::Start::in_answer, use)
      .push("<call>" + std::string(text), true);
  for (const int endpoint : {0, 1, 2}) {
    server::GenerationParameters parameters;
    try {
      const auto body = Json::parse(text, "the request");
      parameters = endpoint == 0   ? server::read_chat(body, forms)
                   : endpoint == 1 ? server::read_response(body, forms)
                                   : server::read_completion(body);
      server::constrain(parameters.prompts.at(0).options, forms, server::Start::in_answer,
                        parameters.tool_use, false);
    } catch (const std::exception& error) {
      fuzz::require(server::to_api_error(error).status == 400);
      continue;
    }
    fuzz::require(!parameters.prompts.empty());
    Json::parse(parameters.prompts.front().messages_json.value_or("[]"), "messages");
  }
  return 0;
}
