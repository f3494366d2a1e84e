// Renders chats for the Python tests: a line of JSON in, a line of JSON out.
//
// A request has "template" (with "tokens") or "model", and "messages"; "variables", "prompt",
// "continue" and "now" are optional. The reply has "text", "ranges" and "warnings", and for a model
// with a tokenizer "ids"; or "error" and "unsupported".
#include <clocale>
#include <iostream>

#include "engine/hub/model_source.h"
#include "engine/template/prompt.h"
#include "engine/tokenizer/load.h"
#include "treadle/error.h"

namespace treadle::engine {
namespace {

void render(const Json& request, JsonWriter& reply) {
  CheckpointTokenizer loaded;
  std::optional<ChatTemplate> chat_template;
  if (const auto model = request.find("model")) {
    ModelSource source{std::string(model->as_string())};
    loaded =
        load_tokenizer(source, source.find_json("config.json").value_or(Json::parse("{}", "")));
    chat_template = ChatTemplate::load(source, loaded.named_tokens);
  } else {
    for (const Json& token : request.at("tokens").members()) {
      loaded.named_tokens.emplace_back(token.key(), token.as_string());
    }
    chat_template.emplace(std::string(request.at("template").as_string()), "template",
                          loaded.named_tokens);
  }
  if (!chat_template) {
    return;
  }
  std::vector<std::string> warnings;
  const ChatOptions options{
      .add_generation_prompt = request.bool_or("prompt", true),
      .variables_json = request.find("variables").value_or(Json()).dump(),
      .continue_final_message = request.bool_or("continue", false),
      .on_warning = [&](std::string_view warning) { warnings.emplace_back(warning); }};
  const RenderedChat chat =
      chat_template->render(request.at("messages"), options, request.int_or("now", 0));
  reply.key("text").string(chat.text).key("ranges").begin_array();
  for (const auto [begin, end] : chat.message_ranges) {
    reply.begin_array().integer(begin).integer(end).end_array();
  }
  reply.end_array().key("warnings").begin_array();
  for (const std::string& warning : warnings) {
    reply.string(warning);
  }
  reply.end_array();
  if (loaded.tokenizer) {
    reply.key("ids").begin_array();
    for (const std::int32_t id : encode_chat(*loaded.tokenizer, chat, options)) {
      reply.integer(id);
    }
    reply.end_array();
  }
}

std::string answer(const Json& request) {
  JsonWriter reply;
  reply.begin_object();
  try {
    render(request, reply);
  } catch (const Error& error) {
    reply.key("error").string(error.what());
    reply.key("unsupported").boolean(error.code() == ErrorCode::unsupported);
  }
  return reply.end_object().text();
}

}  // namespace
}  // namespace treadle::engine

int main() {
  using namespace treadle::engine;
  std::setlocale(LC_ALL, "");
  std::ios::sync_with_stdio(false);
  for (std::string line; std::getline(std::cin, line);) {
    std::cout << answer(treadle::Json::parse(line, "request")) << '\n' << std::flush;
  }
}
