#include "treadle/model.h"

#include <unistd.h>

#include <new>
#include <utility>

#include "core/fail.h"
#include "engine/embedding/embedder.h"
#include "engine/generation/generator.h"
#include "engine/loader.h"
#include "engine/template/prompt.h"
#include "text/utf8.h"

namespace treadle {
namespace {

std::string_view purpose(ModelKind kind) {
  switch (kind) {
    case ModelKind::generator:
      return "generate";
    case ModelKind::embedder:
      return "embed";
    default:
      return "rerank";
  }
}

/// Keeps an object from ever being destroyed.
void abandon(std::shared_ptr<void> object) {
  new (std::nothrow) std::shared_ptr(std::move(object));
}

/// Empty if any is not text.
std::string joined_contents(std::span<const Message> messages) {
  std::string text;
  for (const Message& message : messages) {
    text += message.content;
  }
  return valid_utf8_size(text) == text.size() ? text : "";
}

std::string joined_contents(const Json& messages) {
  std::string text;
  for (const Json& message : messages.elements()) {
    if (const auto content = message.find("content"); content && content->is_string()) {
      text += content->as_string();
    }
  }
  return text;
}

engine::Request& checked(const std::shared_ptr<engine::Request>& request) {
  if (!request) {
    fail_invalid("this Generation has been moved from");
  }
  return *request;
}

}  // namespace

std::string_view to_string(FinishReason reason) {
  switch (reason) {
    case FinishReason::stop:
      return "stop";
    case FinishReason::length:
      return "length";
    case FinishReason::cancelled:
      return "cancelled";
    default:
      return "none";
  }
}

Generation::Generation(std::shared_ptr<void> model, std::shared_ptr<engine::Request> request)
    : model_(std::move(model)), request_(std::move(request)) {}

Generation::Generation(Generation&&) noexcept = default;

Generation& Generation::operator=(Generation&& other) noexcept {
  Generation replaced(std::move(other));
  std::swap(model_, replaced.model_);
  std::swap(request_, replaced.request_);
  return *this;
}

Generation::~Generation() {
  cancel();
  if (request_ && request_->is_inherited()) {
    abandon(std::move(request_));
  }
}

Completion Generation::read(std::chrono::milliseconds timeout) {
  return checked(request_).read(timeout);
}

bool Generation::wait(std::chrono::milliseconds timeout) {
  return checked(request_).wait(timeout);
}

Completion Generation::result() {
  return checked(request_).result();
}

void Generation::cancel() {
  if (request_) {
    request_->cancel();
  }
}

void Generation::on_ready(std::function<void()> callback) {
  checked(request_).on_ready(std::move(callback));
}

struct Model::Impl : engine::LoadedModel {
  explicit Impl(engine::LoadedModel parts) : engine::LoadedModel(std::move(parts)) {}

  ~Impl() {
    if (::getpid() != process) {
      // Stopping the generator would wait for a thread that a forked process does not have.
      abandon(std::move(generator));
    }
  }

  engine::Generator& running_generator() const {
    expect(ModelKind::generator);
    if (::getpid() != process) {
      fail_invalid(
          "{} was loaded before this process was forked, and its thread did not come along; load "
          "it after the fork",
          name);
    }
    return *generator;
  }

  void expect(ModelKind kind) const {
    if (info.kind != kind) {
      fail_invalid("{} cannot {}: it is a {} model, made to {}", name, purpose(kind),
                   info.architecture, purpose(info.kind));
    }
  }

  const Tokenizer& required_tokenizer() const {
    if (!tokenizer) {
      fail_invalid("{} has no tokenizer.json, so it takes token ids but no text", name);
    }
    return *tokenizer;
  }

  template <typename Messages>
  engine::RenderedChat render(const Messages& messages, const ChatOptions& options) const {
    expect(ModelKind::generator);
    if (!chat_template) {
      fail_invalid("{} has no chat template, so it can only continue plain text", name);
    }
    if constexpr (std::is_same_v<Messages, Json>) {
      engine::refuse_media(messages);
    }
    return chat_template->render(messages, options);
  }

  template <typename Messages>
  std::vector<std::int32_t> encode(const Messages& messages, const ChatOptions& options) const {
    expect(ModelKind::generator);
    const Tokenizer& encoder = required_tokenizer();
    engine::RenderedChat chat;
    try {
      chat = render(messages, options);
    } catch (const Error&) {
      // Messages far beyond the context pass the template's limits first, which is no help to know.
      engine::refuse_early(encoder, joined_contents(messages), options, limit_note(options));
      throw;
    }
    return engine::encode_chat(encoder, chat, options, limit_note(options));
  }

  std::string limit_note(const ChatOptions& options) const {
    return options.max_prompt_tokens == info.max_context ? generator->context_note() : "";
  }

  const pid_t process = ::getpid();
};

Model::Model(std::shared_ptr<Impl> impl) : impl_(std::move(impl)) {}

Model::Model(const std::string& name, const ModelOptions& options)
    : Model(std::make_shared<Impl>(engine::load_model(name, options))) {}

Model Model::with_random_weights(std::string_view config_json, const ModelOptions& options) {
  return Model(std::make_shared<Impl>(engine::make_random_model(config_json, options)));
}

ModelInfo Model::inspect(const std::string& name, const ModelOptions& options) {
  return engine::inspect_model(name, options);
}

const ModelInfo& Model::info() const {
  return impl_->info;
}

Device Model::device() const {
  return impl_->device;
}

const Tokenizer& Model::tokenizer() const {
  return impl_->required_tokenizer();
}

ModelStats Model::stats() const {
  return impl_->generator ? impl_->running_generator().stats() : ModelStats();
}

void Model::warm_up() {
  if (impl_->generator) {
    impl_->running_generator().warm_up();
  } else {
    impl_->embedder->warm_up();
  }
}

std::vector<std::int32_t> Model::encode_chat(std::span<const Message> messages,
                                             const ChatOptions& options) const {
  return impl_->encode(messages, options);
}

std::vector<std::int32_t> Model::encode_chat_json(std::string_view messages_json,
                                                  const ChatOptions& options) const {
  return impl_->encode(Json::parse(messages_json, "messages"), options);
}

std::string Model::render_chat(std::span<const Message> messages,
                               const ChatOptions& options) const {
  return impl_->render(messages, options).text;
}

std::string Model::render_chat_json(std::string_view messages_json,
                                    const ChatOptions& options) const {
  return impl_->render(Json::parse(messages_json, "messages"), options).text;
}

std::vector<std::int32_t> Model::encode_prompt(std::string_view text,
                                               const ChatOptions& options) const {
  impl_->expect(ModelKind::generator);
  if (!impl_->chat_template) {
    return engine::encode_plain(tokenizer(), text, options, impl_->limit_note(options));
  }
  const Message message{"user", std::string(text)};
  return encode_chat({&message, 1}, options);
}

Generation Model::submit(std::span<const std::int32_t> prompt, const GenerateOptions& options) {
  return {impl_, impl_->running_generator().submit(prompt, options)};
}

std::vector<Generation> Model::submit_all(std::span<const std::int32_t> prompt,
                                          const GenerateOptions& options) {
  std::vector<Generation> generations;
  for (auto& request : impl_->running_generator().submit_all(prompt, options)) {
    generations.push_back({impl_, std::move(request)});
  }
  return generations;
}

Completion Model::generate(std::string_view prompt, const GenerateOptions& options) {
  return submit(encode_prompt(prompt, {.max_prompt_tokens = info().max_context}), options).result();
}

std::vector<float> Model::logits(std::span<const std::int32_t> ids, const LogitsOptions& options) {
  return impl_->running_generator().logits(ids, options);
}

Embeddings Model::embed(std::span<const std::string_view> texts, const EmbedOptions& options) {
  impl_->expect(ModelKind::embedder);
  return impl_->embedder->run(std::nullopt, texts, options);
}

Scores Model::rerank(std::string_view query, std::span<const std::string_view> texts,
                     const RerankOptions& options) {
  impl_->expect(ModelKind::reranker);
  Embeddings rows = impl_->embedder->run(query, texts,
                                         {.on_progress = options.on_progress,
                                          .prompt_name = options.prompt_name,
                                          .prompt = options.prompt});
  return {std::move(rows.values), std::move(rows.truncated)};
}

}  // namespace treadle
