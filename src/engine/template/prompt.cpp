#include "engine/template/prompt.h"

#include "core/fail.h"
#include "engine/support/warning.h"

namespace treadle::engine {
namespace {

std::vector<std::int32_t> within_limit(std::vector<std::int32_t> ids, const ChatOptions& options,
                                       std::string_view note) {
  if (options.max_prompt_tokens > 0 && std::ssize(ids) > options.max_prompt_tokens) {
    fail_invalid("the prompt has {} tokens, but the context holds {}{}", ids.size(),
                 options.max_prompt_tokens, note);
  }
  return ids;
}

void refuse_medium(const Json& part) {
  if (!part.is_object()) {
    return;
  }
  // Templates tell a part's kind by its type, or by its keys.
  for (const Json& member : part.members()) {
    const std::string_view kind =
        member.key() == "type" && member.is_string() ? member.as_string() : member.key();
    for (const char* medium : {"image", "video", "audio"}) {
      if (!member.is_null() && kind.find(medium) != std::string_view::npos) {
        fail_unsupported("{} holds {}, but models run on text alone", part.where(), medium);
      }
    }
  }
}

}  // namespace

void refuse_early(const Tokenizer& tokenizer, std::string_view text, const ChatOptions& options,
                  std::string_view note) {
  // Up to here the whole count is quick, and makes the better message.
  constexpr std::size_t kShortTextBytes = std::size_t{256} << 10;
  if (options.max_prompt_tokens < 0) {
    fail_invalid("max_prompt_tokens must not be negative, but is {}", options.max_prompt_tokens);
  }
  // Twice the limit, because special tokens inside messages make this count inexact.
  const std::size_t bound = 2 * static_cast<std::size_t>(options.max_prompt_tokens);
  if (bound > 0 && text.size() > kShortTextBytes &&
      tokenizer.encode(text, {.add_special_tokens = false, .max_tokens = bound}).truncated) {
    fail_invalid("the prompt has more than {} tokens, but the context holds {}{}", bound,
                 options.max_prompt_tokens, note);
  }
}

std::vector<std::int32_t> encode_chat(const Tokenizer& tokenizer, const RenderedChat& chat,
                                      const ChatOptions& options, std::string_view note) {
  refuse_early(tokenizer, chat.text, options, note);
  const std::span<const TextRange> literal = chat.message_ranges;
  return within_limit(tokenizer.encode_rendered(
                          chat.text, options.allow_special_tokens ? literal.first(0) : literal),
                      options, note);
}

std::vector<std::int32_t> encode_plain(const Tokenizer& tokenizer, std::string_view text,
                                       const ChatOptions& options, std::string_view note) {
  warn_that_no_template_is_used(options);
  refuse_early(tokenizer, text, options, note);
  return within_limit(tokenizer.encode(text).ids, options, note);
}

void refuse_media(const Json& messages) {
  for (const Json& message : messages.elements()) {
    if (!message.is_object()) {
      continue;
    }
    // Some clients put them beside the content.
    for (const char* key : {"image", "images", "video", "videos", "audio", "audios"}) {
      if (const auto media = message.find(key); media && media->dump() != "[]") {
        fail_unsupported("{} is not supported: models run on text alone", media->where());
      }
    }
    if (const auto content = message.find("content"); content && content->is_array()) {
      for (const Json& part : content->elements()) {
        refuse_medium(part);
      }
    } else if (content && content->is_object() && content->contains("type")) {
      refuse_medium(*content);
    }
  }
}

void warn_that_no_template_is_used(const ChatOptions& options) {
  for (const Json& variable : read_variables(options).members()) {
    if (!variable.is_null()) {
      warn(options.on_warning, fmt::format("{} has no effect, because no chat template is used",
                                           JsonWriter().string(variable.key()).text()));
    }
  }
}

}  // namespace treadle::engine
