// A checkpoint's chat template: turns messages into the prompt text that the model was trained on.
#pragma once

#include <ctime>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "text/json.h"
#include "treadle/model.h"

namespace treadle::engine {

class ModelSource;

/// bos_token and the like, by name.
using NamedTokens = std::vector<std::pair<std::string, std::string>>;

struct RenderedChat {
  /// Tokenise it without adding special tokens: the template writes those that the model needs.
  std::string text;
  /// The bytes of `text` that came from messages, tools or documents, in order and disjoint. A
  /// special token that overlaps one was not written by the template, and should stay text.
  std::vector<TextRange> message_ranges;
};

/// ChatOptions::variables_json as an object.
Json read_variables(const ChatOptions& options);

/// Immutable and cheap to copy; many threads may render at once. The text is transformers', byte
/// for byte, or there is an error: unsupported for Jinja that is not implemented, invalid_argument
/// for a broken template, a limit passed, or messages that the template itself rejects.
class ChatTemplate {
 public:
  /// From chat_template.jinja or tokenizer_config.json; nothing if the model has no template. One
  /// that cannot be parsed fails in render(), and so does not stop a model from loading.
  static std::optional<ChatTemplate> load(ModelSource& source, NamedTokens tokens = {});

  /// From two JSON strings: the usual template, and one for chats with tools. Nothing if both are
  /// absent.
  static std::optional<ChatTemplate> from_texts(const std::optional<Json>& standard,
                                                const std::optional<Json>& with_tools,
                                                NamedTokens tokens);

  ChatTemplate(std::string source, std::string origin, NamedTokens tokens = {});

  /// Warns of each option that the template has no use for.
  RenderedChat render(std::span<const Message> messages, const ChatOptions& options) const;
  /// `messages` is a list of objects, each with a role and whatever else the template reads. `now`
  /// is the present, for strftime_now().
  RenderedChat render(const Json& messages, const ChatOptions& options,
                      std::time_t now = std::time(nullptr)) const;

  /// Whether the template's source holds `text`.
  bool spells(std::string_view text) const;

 private:
  struct State;
  explicit ChatTemplate(std::shared_ptr<const State> state);

  std::shared_ptr<const State> state_;
};

}  // namespace treadle::engine
