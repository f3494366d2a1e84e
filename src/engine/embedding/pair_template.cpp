#include "engine/embedding/pair_template.h"

#include <algorithm>
#include <utility>

#include "core/fail.h"
#include "engine/template/prompt.h"

namespace treadle::engine {

PairTemplate::PairTemplate(ChatTemplate chat_template, Tokenizer tokenizer, bool opens_answer)
    : template_(std::move(chat_template)),
      tokenizer_(std::move(tokenizer)),
      options_{.add_generation_prompt = opens_answer} {
  // That setting is not the caller's, so it is no news that a template does not use it.
  options_.on_warning = [](std::string_view) {};
  const std::vector<std::int32_t> ids = encode_whole("", "a", "a");
  if (ids == encode_whole("", "b", "a") || ids == encode_whole("", "a", "b")) {
    fail_invalid(
        "a reranker's chat template must write the messages of the roles query and document");
  }
}

Encoding PairTemplate::encode(std::string_view prompt, std::string_view query,
                              std::string_view text, std::size_t max_tokens) const {
  Encoding encoding{.ids = encode_whole(prompt, query, text)};
  encoding.truncated = encoding.ids.size() > max_tokens;
  if (encoding.truncated) {
    const std::vector<std::int32_t> one = encode_whole(prompt, "a", "a");
    const std::vector<std::int32_t> other = encode_whole(prompt, "b", "b");
    const auto ending = std::mismatch(one.rbegin(), one.rend(), other.rbegin(), other.rend()).first;
    encoding.ids.resize(max_tokens);
    std::copy_n(one.rbegin(), std::min(ending - one.rbegin(), std::ssize(encoding.ids)),
                encoding.ids.rbegin());
  }
  return encoding;
}

std::vector<std::int32_t> PairTemplate::encode_whole(std::string_view prompt,
                                                     std::string_view query,
                                                     std::string_view text) const {
  const Message messages[] = {{"system", std::string(prompt)},
                              {"query", std::string(query)},
                              {"document", std::string(text)}};
  const std::span<const Message> given = std::span(messages).subspan(prompt.empty() ? 1 : 0);
  return encode_chat(tokenizer_, template_.render(given, options_), options_);
}

}  // namespace treadle::engine
