// The two forms that are lists of choices: chats, and plain completions.
#include "server/answers.h"

#include <algorithm>
#include <set>
#include <utility>

namespace treadle::server {
namespace {

/// OpenAI's number for a token that is too unlikely to have one.
constexpr float kLowestLogprob = -9999;

float finite(float logprob) {
  return std::max(logprob, kLowestLogprob);
}

Object logprob_entry(const TokenLogprob& entry, const TokenBytes& spellings) {
  const std::string bytes = spellings.of(entry.token);
  std::string numbers;
  for (const unsigned char byte : bytes) {
    append_element(numbers, std::to_string(byte));
  }
  return Object()
      .string("token", bytes)
      .number("logprob", finite(entry.logprob))
      .list("bytes", numbers);
}

std::span<const TokenLogprob> likeliest(const Completion& piece, std::size_t index) {
  return piece.top_logprobs.empty() ? std::span<const TokenLogprob>() : piece.top_logprobs[index];
}

std::int64_t characters_in(std::string_view text) {
  return std::ranges::count_if(text, [](unsigned char byte) { return (byte & 0xC0) != 0x80; });
}

class ChoicesWriter : public AnswerWriter {
 public:
  void end(const Usage& usage, std::string& out) final {
    const Object counts =
        Object()
            .integer("prompt_tokens", usage.prompt_tokens)
            .integer("completion_tokens", usage.completion_tokens)
            .integer("total_tokens", usage.prompt_tokens + usage.completion_tokens)
            .object("prompt_tokens_details", Object().integer("cached_tokens", usage.cached_tokens))
            .object("completion_tokens_details",
                    Object().integer("reasoning_tokens", usage.reasoning_tokens));
    std::string choices;
    for (std::size_t index = 0; !settings_.streams && index < settings_.choices; ++index) {
      append_element(choices, whole_choice(index).text());
    }
    const std::string last = Object(head_).list("choices", choices).object("usage", counts).text();
    if (!settings_.streams) {
      out += last;
      return;
    }
    if (settings_.streams_usage) {
      emit(last, out);
    }
    emit("[DONE]", out);
  }

  void fail(const ApiError& error, std::string& out) final {
    emit(error_response(error).body, out);
  }

 protected:
  ChoicesWriter(AnswerSettings settings, std::string_view id_prefix, std::string_view object)
      : settings_(std::move(settings)),
        head_(Object()
                  .string("id", make_id(id_prefix))
                  .string("object", object)
                  .integer("created", unix_seconds())
                  .string("model", settings_.model)) {}

  virtual Object whole_choice(std::size_t index) const = 0;

  static Object start_choice(std::size_t index, std::string_view finish_reason) {
    return Object()
        .integer("index", static_cast<std::int64_t>(index))
        .string_or_null("finish_reason", finish_reason);
  }

  static std::string_view reason_of(const Completion& piece) {
    return piece.finish_reason == FinishReason::none ? "" : to_string(piece.finish_reason);
  }

  void emit_choice(const Object& choice, std::string& out) const {
    Object chunk = Object(head_).list("choices", choice.text());
    emit((settings_.streams_usage ? chunk.null("usage") : chunk).text(), out);
  }

  const AnswerSettings settings_;

 private:
  static void emit(std::string_view data, std::string& out) {
    out.append("data: ").append(data).append("\n\n");
  }

  Object head_;
};

class ChatWriter final : public ChoicesWriter {
 public:
  explicit ChatWriter(const AnswerSettings& settings)
      : ChoicesWriter(settings, "chatcmpl-",
                      settings.streams ? "chat.completion.chunk" : "chat.completion"),
        choices_(settings.choices) {}

  void begin(std::string& out) override {
    for (std::size_t index = 0; settings_.streams && index < choices_.size(); ++index) {
      emit_delta(index, Object().string("role", "assistant").string("content", ""), out);
    }
  }

  void add(std::size_t index, const Completion& piece, const Segments& segments,
           std::string& out) override {
    Choice& choice = choices_[index];
    append_element(choice.logprobs, logprob_entries(piece, settings_.tokenizer));
    for (const Segment& segment : segments) {
      if (segment.kind == Segment::Kind::call) {
        choice.calls.push_back({segment.call_id, segment.text});
      }
      if (settings_.streams) {
        emit_delta(index, delta_of(segment, choice), out);
      } else if (segment.kind != Segment::Kind::call) {
        (segment.kind == Segment::Kind::content     ? choice.content
         : segment.kind == Segment::Kind::reasoning ? choice.reasoning
                                                    : choice.calls.back().arguments) +=
            segment.text;
      }
    }
    const bool has_called = piece.finish_reason == FinishReason::stop && !choice.calls.empty();
    choice.finish_reason = has_called ? "tool_calls" : reason_of(piece);
    if (settings_.streams && !choice.finish_reason.empty()) {
      emit_delta(index, Object(), out, choice.finish_reason);
    }
  }

 private:
  struct ToolCall {
    Object describe() const {
      return Object()
          .string("id", id)
          .string("type", "function")
          .object("function", Object().string("name", name).string("arguments", arguments));
    }

    std::string id;
    std::string name;
    std::string arguments{};
  };
  /// Of a stream's texts, nothing is kept.
  struct Choice {
    std::string content;
    std::string reasoning;
    std::vector<ToolCall> calls;
    std::string logprobs;  ///< Those not yet sent.
    std::string_view finish_reason;
  };

  static Object delta_of(const Segment& segment, const Choice& choice) {
    if (segment.kind == Segment::Kind::content || segment.kind == Segment::Kind::reasoning) {
      return Object().string(
          segment.kind == Segment::Kind::content ? "content" : "reasoning_content", segment.text);
    }
    Object call = segment.kind == Segment::Kind::call
                      ? choice.calls.back().describe()
                      : Object().object("function", Object().string("arguments", segment.text));
    return Object().list("tool_calls", call.integer("index", std::ssize(choice.calls) - 1).text());
  }

  std::string logprobs_of(const std::string& entries) const {
    return settings_.logprobs ? Object().list("content", entries).null("refusal").text() : "null";
  }

  void emit_delta(std::size_t index, const Object& delta, std::string& out,
                  std::string_view finish_reason = {}) {
    const std::string logprobs = logprobs_of(std::exchange(choices_[index].logprobs, {}));
    emit_choice(
        start_choice(index, finish_reason).object("delta", delta).json("logprobs", logprobs), out);
  }

  Object whole_choice(std::size_t index) const override {
    const Choice& choice = choices_[index];
    Object message = Object().string("role", "assistant").null("refusal");
    std::string calls;
    for (const ToolCall& call : choice.calls) {
      append_element(calls, call.describe().text());
    }
    if (calls.empty()) {
      message.string("content", choice.content);
    } else {
      message.string_or_null("content", choice.content).list("tool_calls", calls);
    }
    if (!choice.reasoning.empty()) {
      message.string("reasoning_content", choice.reasoning);
    }
    return start_choice(index, choice.finish_reason)
        .object("message", message)
        .json("logprobs", logprobs_of(choice.logprobs));
  }

  std::vector<Choice> choices_;
};

class CompletionWriter final : public ChoicesWriter {
 public:
  explicit CompletionWriter(const AnswerSettings& settings)
      : ChoicesWriter(settings, "cmpl-", "text_completion"), choices_(settings.choices) {}

  void begin(std::string&) override {
    const std::vector<std::string>& echoes = settings_.echoes;
    for (std::size_t index = 0; !echoes.empty() && index < choices_.size(); ++index) {
      choices_[index].text = echoes[index * echoes.size() / choices_.size()];
    }
  }

  void add(std::size_t index, const Completion& piece, const Segments&, std::string& out) override {
    Choice& choice = choices_[index];
    choice.text += piece.text;
    choice.finish_reason = reason_of(piece);
    if (settings_.logprobs) {
      add_logprobs(piece, choice);
    }
    if (settings_.streams && (!choice.text.empty() || !choice.finish_reason.empty())) {
      emit_choice(whole_choice(index), out);
      choice = {.offset = choice.offset};
    }
  }

 private:
  /// What has not yet been sent.
  struct Choice {
    std::string text;
    std::string tokens, logprobs, likeliest, offsets;
    std::string_view finish_reason;
    std::int64_t offset = 0;
  };

  void add_logprobs(const Completion& piece, Choice& choice) const {
    const TokenBytes spellings(settings_.tokenizer);
    for (std::size_t index = 0; index < piece.logprobs.size(); ++index) {
      if (settings_.tokenizer.is_special(piece.tokens[index])) {
        continue;
      }
      const std::string bytes = spellings.of(piece.tokens[index]);
      append_element(choice.tokens, json_string(bytes));
      append_element(choice.logprobs, JsonWriter().number(finite(piece.logprobs[index])).text());
      append_element(choice.offsets, std::to_string(choice.offset));
      choice.offset += characters_in(bytes);
      // The chosen token is always listed. Of tokens that are spelled alike, the likeliest counts.
      Object top;
      std::set<std::string> listed;
      const auto list = [&](const std::string& token, float logprob) {
        if (listed.insert(json_string(token)).second) {
          top.number(token, finite(logprob));
        }
      };
      for (const TokenLogprob& entry : likeliest(piece, index)) {
        list(spellings.of(entry.token), entry.logprob);
      }
      list(bytes, piece.logprobs[index]);
      append_element(choice.likeliest, top.text());
    }
  }

  Object whole_choice(std::size_t index) const override {
    const Choice& choice = choices_[index];
    Object whole = start_choice(index, choice.finish_reason).string("text", choice.text);
    if (!settings_.logprobs) {
      return whole.null("logprobs");
    }
    return whole.object("logprobs", Object()
                                        .list("tokens", choice.tokens)
                                        .list("token_logprobs", choice.logprobs)
                                        .list("top_logprobs", choice.likeliest)
                                        .list("text_offset", choice.offsets));
  }

  std::vector<Choice> choices_;
};

}  // namespace

std::string logprob_entries(const Completion& piece, const Tokenizer& tokenizer) {
  if (piece.logprobs.empty()) {
    return {};
  }
  const TokenBytes spellings(tokenizer);
  std::string entries;
  for (std::size_t index = 0; index < piece.logprobs.size(); ++index) {
    if (tokenizer.is_special(piece.tokens[index])) {
      continue;
    }
    std::string others;
    for (const TokenLogprob& other : likeliest(piece, index)) {
      append_element(others, logprob_entry(other, spellings).text());
    }
    append_element(entries, logprob_entry({piece.tokens[index], piece.logprobs[index]}, spellings)
                                .list("top_logprobs", others)
                                .text());
  }
  return entries;
}

std::unique_ptr<AnswerWriter> write_chat(const AnswerSettings& settings) {
  return std::make_unique<ChatWriter>(settings);
}

std::unique_ptr<AnswerWriter> write_completion(const AnswerSettings& settings) {
  return std::make_unique<CompletionWriter>(settings);
}

}  // namespace treadle::server
