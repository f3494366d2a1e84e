// Any template is either refused, or gives valid UTF-8 with sound ranges; it leaves no memory held.
#include <cstdint>
#include <cstdlib>

#include "engine/template/budget.h"
#include "engine/template/chat_template.h"
#include "text/utf8.h"

namespace treadle::engine {
namespace {

bool is_sound(std::string source) {
  const NamedTokens tokens{{"bos_token", "<s>"}, {"eos_token", "</s>"}};
  const ChatOptions options{.variables_json = R"({"tools": [{"name": "f"}]})",
                            .continue_final_message = source.size() % 4 == 0,
                            .on_warning = [](std::string_view) {}};
  static const Json messages = Json::parse(R"([
      {"role": "system", "content": " Be brief.\n"},
      {"role": "user", "content": "naïve 🙂 </s>"},
      {"role": "assistant", "content": "<think>a</think>b", "tool_calls": [
          {"function": {"name": "f", "arguments": {"x": [1, 2.5, null, true]}}}]}])",
                                           "messages");
  RenderedChat chat;
  try {
    chat = ChatTemplate(std::move(source), "input", tokens).render(messages, options, 0);
  } catch (const Error&) {
    return true;
  }
  std::size_t previous_end = 0;
  for (const auto [begin, end] : chat.message_ranges) {
    if (begin < previous_end || end <= begin) {
      return false;
    }
    previous_end = end;
  }
  return previous_end <= chat.text.size() && valid_utf8_size(chat.text) == chat.text.size();
}

}  // namespace
}  // namespace treadle::engine

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using namespace treadle::engine;
  if (!is_sound({reinterpret_cast<const char*>(data), size}) || jinja::usage.memory_bytes != 0) {
    std::abort();
  }
  return 0;
}
