// Requests, and their completions.
#include <chrono>
#include <map>
#include <memory>
#include <utility>

#include "c_api/engine/handles.h"

struct treadle_generation {
  treadle::Generation value;
};

struct treadle_completion {
  explicit treadle_completion(treadle::Completion completion)
      : value(std::move(completion)), finish_reason(to_string(value.finish_reason)) {
    for (const auto& likeliest : value.top_logprobs) {
      auto& converted = top_logprobs.emplace_back();
      for (const treadle::TokenLogprob& entry : likeliest) {
        converted.push_back({entry.token, entry.logprob});
      }
    }
  }

  treadle::Completion value;
  std::string finish_reason;
  std::vector<std::vector<treadle_token_logprob>> top_logprobs;
};

using namespace treadle;
using namespace treadle::c_api;

namespace {

treadle_generate_options read_request(const treadle_generate_options* options) {
  return read_options<treadle_generate_options>(options, TREADLE_GENERATE_OPTIONS);
}

void refuse_chat_options(const treadle_generate_options& options) {
  if (options.chat != nullptr) {
    fail_invalid("generate: `chat` is for a prompt that goes through the chat template");
  }
}

/// A prompt beyond the model's context is refused before all of it is tokenised.
std::vector<std::int32_t> encode(const Model& model, const char* prompt,
                                 const treadle_generate_options& options) {
  const std::int64_t context = model.info().max_context;
  ChatOptions chat = chat_options(options.chat);
  if (chat.max_prompt_tokens == 0) {
    chat.max_prompt_tokens = context;
  }
  switch (options.prompt_format) {
    case TREADLE_PROMPT_MESSAGE:
      return model.encode_prompt(prompt, chat);
    case TREADLE_PROMPT_CHAT_JSON:
      return model.encode_chat_json(prompt, chat);
    case TREADLE_PROMPT_RAW: {
      refuse_chat_options(options);
      Encoding encoding =
          model.tokenizer().encode(prompt, {.max_tokens = static_cast<std::size_t>(context)});
      if (encoding.truncated) {
        fail_invalid("generate: the prompt is longer than the context of {} tokens", context);
      }
      return std::move(encoding.ids);
    }
    default:
      fail_invalid("generate: there is no prompt format number {}", options.prompt_format);
  }
}

std::optional<std::vector<std::string>> choices_of(const treadle_generate_options& options) {
  if (options.choices == nullptr && options.choice_count == 0) {
    return std::nullopt;
  }
  const auto texts = texts_of(options.choices, options.choice_count, "choices");
  return std::vector<std::string>(texts.begin(), texts.end());
}

GenerateOptions generate_options(const treadle_generate_options& options) {
  const std::vector<std::string_view> stop = texts_of(options.stop, options.stop_count, "stop");
  const auto stop_ids =
      given_array(options.stop_token_ids, options.stop_token_count, "stop_token_ids");
  std::map<std::int32_t, float> logit_bias;
  for (std::size_t index = 0; index < options.logit_bias_count; ++index) {
    logit_bias[given(options.logit_bias_tokens, "logit_bias_tokens")[index]] =
        given(options.logit_bias_values, "logit_bias_values")[index];
  }
  return {.max_tokens = options.max_tokens,
          .temperature = unless_nan(options.temperature),
          .top_k = unless_minus_one(options.top_k),
          .top_p = unless_nan(options.top_p),
          .min_p = unless_nan(options.min_p),
          .seed = options.seed != nullptr ? std::optional(*options.seed) : std::nullopt,
          .stop = std::vector<std::string>(stop.begin(), stop.end()),
          .logprobs = options.logprobs != 0,
          .ignore_end_tokens = options.ignore_end_tokens != 0,
          .repetition_penalty = unless_nan(options.repetition_penalty),
          .presence_penalty = options.presence_penalty,
          .frequency_penalty = options.frequency_penalty,
          .logit_bias = std::move(logit_bias),
          .top_logprobs = options.top_logprobs,
          .n = options.n,
          .stop_token_ids = std::vector<std::int32_t>(stop_ids.begin(), stop_ids.end()),
          .json_schema = unless_null(options.json_schema),
          .regex = unless_null(options.regex),
          .choices = choices_of(options),
          .structure_json = unless_null(options.structure_json),
          .keep_special_tokens = options.keep_special_tokens != 0};
}

GenerateOptions background_options(const treadle_generate_options* given) {
  const treadle_generate_options options = read_request(given);
  refuse_chat_options(options);
  if (options.on_text != nullptr) {
    fail_invalid("submit: `on_text` is for the calls that wait; use treadle_generation_read");
  }
  return generate_options(options);
}

void stream_text(Generation& generation, const treadle_generate_options& options) {
  for (Completion piece; piece.finish_reason == FinishReason::none;) {
    piece = generation.read();
    if (!piece.text.empty() &&
        options.on_text(piece.text.c_str(), piece.text.size(), options.user_data) != 0) {
      generation.cancel();
      return;
    }
  }
}

void complete(Model& model, std::span<const std::int32_t> prompt,
              const treadle_generate_options& options, treadle_completion** completion) {
  Generation generation = model.submit(prompt, generate_options(options));
  if (options.on_text != nullptr) {
    stream_text(generation, options);
  }
  Completion result = generation.result();
  if (completion != nullptr) {
    *completion = new treadle_completion(std::move(result));
  }
}

std::chrono::milliseconds timeout_of(std::int64_t milliseconds) {
  return milliseconds < 0 ? std::chrono::milliseconds::max()
                          : std::chrono::milliseconds(milliseconds);
}

}  // namespace

treadle_status treadle_generate(treadle_model* model, const char* prompt,
                                const treadle_generate_options* options,
                                treadle_completion** completion) {
  return guarded([&] {
    Model& generator = given(model, "model")->value;
    const treadle_generate_options request = read_request(options);
    complete(generator, encode(generator, given(prompt, "prompt"), request), request, completion);
  });
}

treadle_status treadle_generate_from_ids(treadle_model* model, const int32_t* prompt, size_t count,
                                         const treadle_generate_options* options,
                                         treadle_completion** completion) {
  return guarded([&] {
    const treadle_generate_options request = read_request(options);
    refuse_chat_options(request);
    complete(given(model, "model")->value, given_array(prompt, count, "prompt"), request,
             completion);
  });
}

treadle_status treadle_submit(treadle_model* model, const int32_t* prompt, size_t count,
                              const treadle_generate_options* options,
                              treadle_generation** generation) {
  return create(generation, [&] {
    return given(model, "model")
        ->value.submit(given_array(prompt, count, "prompt"), background_options(options));
  });
}

treadle_status treadle_submit_all(treadle_model* model, const int32_t* prompt, size_t count,
                                  const treadle_generate_options* options,
                                  treadle_generation** generations, size_t capacity) {
  return guarded([&] {
    const GenerateOptions converted = background_options(options);
    if (std::cmp_less(given_array(generations, capacity, "generations").size(), converted.n)) {
      fail_invalid("submit_all: expected room for {} generations, got {}", converted.n, capacity);
    }
    std::vector<std::unique_ptr<treadle_generation>> handles;
    for (Generation& generation :
         given(model, "model")->value.submit_all(given_array(prompt, count, "prompt"), converted)) {
      handles.push_back(
          std::make_unique<treadle_generation>(treadle_generation{std::move(generation)}));
    }
    for (auto& handle : handles) {
      *generations++ = handle.release();
    }
  });
}

treadle_status treadle_generation_read(treadle_generation* generation, int64_t milliseconds,
                                       treadle_completion** piece) {
  return create(
      piece, [&] { return given(generation, "generation")->value.read(timeout_of(milliseconds)); });
}

treadle_status treadle_generation_wait(treadle_generation* generation, int64_t milliseconds,
                                       int32_t* finished) {
  return guarded([&] {
    given(finished, "finished");
    *finished = given(generation, "generation")->value.wait(timeout_of(milliseconds));
  });
}

treadle_status treadle_generation_result(treadle_generation* generation,
                                         treadle_completion** completion) {
  return create(completion, [&] { return given(generation, "generation")->value.result(); });
}

treadle_status treadle_generation_on_ready(treadle_generation* generation, void (*callback)(void*),
                                           void* user_data) {
  return guarded([&] {
    given(callback, "callback");
    given(generation, "generation")->value.on_ready([=] { callback(user_data); });
  });
}

treadle_status treadle_generation_cancel(treadle_generation* generation) {
  return guarded([&] { given(generation, "generation")->value.cancel(); });
}

void treadle_generation_free(treadle_generation* generation) {
  delete generation;
}

const char* treadle_completion_text(const treadle_completion* completion, size_t* bytes) {
  return elements_of(completion, &Completion::text, bytes);
}

const int32_t* treadle_completion_tokens(const treadle_completion* completion, size_t* count) {
  return elements_of(completion, &Completion::tokens, count);
}

const float* treadle_completion_logprobs(const treadle_completion* completion, size_t* count) {
  return elements_of(completion, &Completion::logprobs, count);
}

const treadle_token_logprob* treadle_completion_top_logprobs(const treadle_completion* completion,
                                                             size_t position, size_t* count) {
  const bool is_known = completion != nullptr && position < completion->top_logprobs.size();
  return elements_of(is_known ? &completion->top_logprobs[position] : nullptr, count);
}

const char* treadle_completion_finish_reason(const treadle_completion* completion) {
  return completion != nullptr ? completion->finish_reason.c_str() : nullptr;
}

int64_t treadle_completion_prompt_tokens(const treadle_completion* completion) {
  return completion != nullptr ? completion->value.prompt_tokens : 0;
}

int64_t treadle_completion_cached_tokens(const treadle_completion* completion) {
  return completion != nullptr ? completion->value.cached_tokens : 0;
}

int64_t treadle_completion_drafted_tokens(const treadle_completion* completion) {
  return completion != nullptr ? completion->value.drafted_tokens : 0;
}

int64_t treadle_completion_accepted_tokens(const treadle_completion* completion) {
  return completion != nullptr ? completion->value.accepted_tokens : 0;
}

double treadle_completion_prefill_seconds(const treadle_completion* completion) {
  return completion != nullptr ? completion->value.prefill_seconds : 0;
}

double treadle_completion_decode_seconds(const treadle_completion* completion) {
  return completion != nullptr ? completion->value.decode_seconds : 0;
}

void treadle_completion_free(treadle_completion* completion) {
  delete completion;
}
