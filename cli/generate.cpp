// treadle generate, and treadle chat.
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <deque>

#include "commands.h"
#include "console.h"
#include "core/fail.h"
#include "json.h"
#include "loading.h"
#include "signals.h"

namespace treadle::cli {
namespace {

using Ids = std::vector<std::int32_t>;

std::vector<Message> opening_messages(const GenerateArguments& arguments) {
  if (!arguments.system) {
    return {};
  }
  return {{"system", *arguments.system}};
}

/// The flags' settings, with warnings that go to `warnings` as coming from `place`.
GenerateRequest default_request(const Model& model, const GenerateArguments& arguments,
                                Warnings& warnings, std::string place = {}) {
  GenerateRequest request = arguments.defaults;
  request.chat.max_prompt_tokens = model.info().max_context;
  request.chat.on_warning = [&warnings, place = std::move(place)](std::string_view warning) {
    warnings.add(place, warning);
  };
  return request;
}

Ids encode(const Model& model, const GenerateArguments& arguments, const GenerateRequest& request) {
  if (!request.text || !(arguments.system || arguments.answer_start)) {
    return encode_request(model, request);
  }
  ChatOptions options = request.chat;
  std::vector<Message> messages = opening_messages(arguments);
  messages.push_back({"user", *request.text});
  if (arguments.answer_start) {
    messages.push_back({"assistant", *arguments.answer_start});
    options.continue_final_message = true;
  }
  return model.encode_chat(messages, options);
}

void describe(const Completion& completion, const GenerateOptions& options, JsonObject& json) {
  json.add("text", completion.text).add("tokens", completion.tokens);
  json.add("finish_reason", to_string(completion.finish_reason));
  json.add("prompt_tokens", completion.prompt_tokens);
  if (completion.drafted_tokens > 0) {
    json.add("drafted_tokens", completion.drafted_tokens);
    json.add("accepted_tokens", completion.accepted_tokens);
  }
  if (options.logprobs || options.top_logprobs > 0) {
    json.add("logprobs", completion.logprobs);
  }
  if (options.top_logprobs > 0) {
    std::vector<std::vector<JsonObject>> positions;
    for (const std::vector<TokenLogprob>& likeliest : completion.top_logprobs) {
      std::vector<JsonObject>& entries = positions.emplace_back();
      for (const auto [token, logprob] : likeliest) {
        entries.emplace_back().add("token", token).add("logprob", logprob);
      }
    }
    json.add("top_logprobs", positions);
  }
}

/// One line for a request, however many completions it has.
std::string to_json(const std::vector<Completion>& completions, const GenerateOptions& options,
                    std::string_view id_json) {
  JsonObject json;
  json.add_json("id", id_json);
  if (completions.size() == 1) {
    describe(completions[0], options, json);
    return json.line();
  }
  std::vector<JsonObject> choices;
  for (const Completion& completion : completions) {
    describe(completion, options, choices.emplace_back());
  }
  return json.add("choices", choices).line();
}

void report(const Model& model, const Completion& completion, const GenerateOptions& options) {
  const std::int64_t tokens = std::ssize(completion.tokens);
  if (completion.finish_reason == FinishReason::length) {
    note(tokens == options.max_tokens
             ? fmt::format("Stopped after {} tokens; --max-tokens allows more.", tokens)
             : fmt::format("Stopped at the context's {} tokens.", model.info().max_context));
  }
  if (tokens == 0) {
    return;
  }
  const double rate = tokens > 1 ? static_cast<double>(tokens - 1) / completion.decode_seconds
                                 : 1 / completion.prefill_seconds;
  note(fmt::format("{} tokens at {:.1f} tokens/s, after a prompt of {} in {:.2f} s, on {}", tokens,
                   rate, completion.prompt_tokens, completion.prefill_seconds,
                   model.device().info().name));
  if (completion.drafted_tokens > 0) {
    note(fmt::format("{} of {} drafts were accepted", completion.accepted_tokens,
                     completion.drafted_tokens));
  }
}

/// Prints the text as it comes, and a line end. An interrupt cancels the rest.
Completion stream(Generation& generation, const SoftInterrupt* interrupt = nullptr) {
  for (Completion piece; piece.finish_reason == FinishReason::none;) {
    if (interrupt != nullptr && interrupt->has_come()) {
      generation.cancel();
    }
    piece = generation.read(kPollTime);
    print(piece.text);
  }
  print("\n");
  return generation.result();
}

/// One prompt needs no more cache than a context for each of its completions.
Model load_for_one_prompt(const GenerateArguments& arguments) {
  constexpr std::int64_t kMaxBatch = 64;
  ModelArguments model = arguments.model;
  if (model.options.max_batch == 0) {
    model.options.max_batch = std::min(arguments.defaults.options.n, kMaxBatch);
  }
  return load_model(model, ModelKind::generator);
}

int generate_one(const GenerateArguments& arguments) {
  std::string prompt =
      *arguments.prompt == "-" ? LineReader({.path = "-"}).read_all() : *arguments.prompt;
  Model model = load_for_one_prompt(arguments);
  Warnings warnings;
  GenerateRequest request = default_request(model, arguments, warnings);
  request.text = std::move(prompt);
  std::vector<Completion> completions;
  for (Generation& generation :
       model.submit_all(encode(model, arguments, request), request.options)) {
    completions.push_back(arguments.json ? generation.result() : stream(generation));
    if (!arguments.json) {
      report(model, completions.back(), request.options);
    }
  }
  if (arguments.json) {
    print(to_json(completions, request.options, {}));
    for (const Completion& completion : completions) {
      report(model, completion, request.options);
    }
  }
  return 0;
}

/// Keeps a bounded window of an input's lines under way, and prints their results in order.
class FileRun {
 public:
  explicit FileRun(const GenerateArguments& arguments)
      : arguments_(arguments),
        reader_(arguments.input),
        model_(load_model(arguments.model, ModelKind::generator)) {}

  int run() {
    reader_.check_differs_from({});
    // A bad flag is one error, not one for each line.
    GenerateOptions no_tokens = arguments_.defaults.options;
    no_tokens.max_tokens = 0;
    model_.submit_all(Ids{0}, no_tokens);

    bool has_more = true;
    while (has_more || !window_.empty()) {
      const bool has_room =
          window_generations_ < kWindowGenerations && window_tokens_ < kWindowTokens;
      if (!window_.empty() && has_ended(window_.front(), {})) {
        finish_first();
      } else if (has_more && has_room && (window_.empty() || reader_.is_ready())) {
        const std::optional<Line> line = reader_.next();
        has_more = line.has_value();
        if (line) {
          start(*line);
        }
      } else {
        has_ended(window_.front(), kPollTime);
      }
      if (progress_.is_due()) {
        progress_.show(share_done_, summary());
      }
    }
    note(fmt::format("{}, on {}", summary(), model_.device().info().name));
    return failures_ == 0 ? 0 : 1;
  }

 private:
  static constexpr std::size_t kWindowGenerations = 2048;
  static constexpr std::int64_t kWindowTokens = 4 << 20;

  struct Job {
    /// A failed line takes a place in the window too.
    std::size_t places() const { return std::max<std::size_t>(generations.size(), 1); }

    std::int64_t line = 0;
    double share = 0;
    std::int64_t tokens = 0;
    GenerateOptions options;
    std::string id_json;
    std::vector<Generation> generations;
    std::string error;
  };

  static bool has_ended(Job& job, std::chrono::milliseconds timeout) {
    return std::ranges::all_of(job.generations,
                               [&](Generation& generation) { return generation.wait(timeout); });
  }

  void start(const Line& line) {
    Job job{.line = line.number, .share = reader_.share_read()};
    GenerateRequest request = default_request(model_, arguments_, warnings_, place(job));
    try {
      if (reader_.is_jsonl()) {
        read_request(line.text(), request);
      } else {
        request.text = line.text();
      }
      warnings_.add_ignored(place(job), request.ignored_fields);
      job.options = {.logprobs = request.options.logprobs,
                     .top_logprobs = request.options.top_logprobs};
      if (!arguments_.json && (job.options.logprobs || job.options.top_logprobs > 0)) {
        warnings_.add(place(job), "logprobs and top_logprobs are shown only with --json");
      }
      const Ids ids = encode(model_, arguments_, request);
      job.generations = model_.submit_all(ids, request.options);
      job.tokens = std::ssize(ids) * std::ssize(job.generations);
    } catch (const Error& error) {
      job.error = error.what();
    }
    job.id_json = std::move(request.id_json);
    window_generations_ += job.places();
    window_tokens_ += job.tokens;
    window_.push_back(std::move(job));
  }

  void finish_first() {
    Job job = std::move(window_.front());
    window_.pop_front();
    window_generations_ -= job.places();
    window_tokens_ -= job.tokens;
    share_done_ = job.share;
    ++lines_;
    std::vector<Completion> completions;
    std::string texts;
    try {
      for (Generation& generation : job.generations) {
        const Completion& completion = completions.emplace_back(generation.result());
        new_tokens_ += std::ssize(completion.tokens);
        texts += completion.text + '\n';
      }
    } catch (const Error& error) {
      job.error = error.what();
    }
    if (job.error.empty()) {
      print(arguments_.json ? to_json(completions, job.options, job.id_json) : texts);
      return;
    }
    ++failures_;
    note(fmt::format("treadle: {}: {}", place(job), job.error));
    print(arguments_.json ? failure_line(job.line, job.id_json, job.error) : "\n");
  }

  std::string place(const Job& job) const {
    return fmt::format("{}, line {}", reader_.name(), job.line);
  }

  std::string summary() const {
    const std::chrono::duration<double> time = std::chrono::steady_clock::now() - start_;
    return fmt::format("{} prompts{}, {} new tokens at {:.1f} tokens/s", lines_,
                       failures_ > 0 ? fmt::format(" ({} failed)", failures_) : "", new_tokens_,
                       static_cast<double>(new_tokens_) / time.count());
  }

  const GenerateArguments& arguments_;
  LineReader reader_;
  Model model_;
  std::deque<Job> window_;
  std::size_t window_generations_ = 0;
  std::int64_t window_tokens_ = 0;
  Warnings warnings_;

  Progress progress_;
  const std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
  double share_done_ = reader_.share_read();
  std::int64_t lines_ = 0;
  std::int64_t failures_ = 0;
  std::int64_t new_tokens_ = 0;
};

/// Streams the answer to the last message. Ctrl-C at a terminal ends the answer, not the chat.
std::string answer(Model& model, const GenerateRequest& settings,
                   const std::vector<Message>& messages, bool is_interactive) {
  Generation generation =
      model.submit(model.encode_chat(messages, settings.chat), settings.options);
  std::optional<SoftInterrupt> interrupt;
  const Completion completion = stream(generation, is_interactive ? &interrupt.emplace() : nullptr);
  report(model, completion, settings.options);
  return completion.text;
}

}  // namespace

int run_generate(const GenerateArguments& arguments) {
  return arguments.prompt ? generate_one(arguments) : FileRun(arguments).run();
}

int run_chat(const GenerateArguments& arguments) {
  Model model = load_for_one_prompt(arguments);
  if (!model.info().has_chat_template) {
    fail_invalid("{} has no chat template; `treadle generate` continues plain text with it",
                 arguments.model.name);
  }
  const bool is_interactive = is_terminal(STDIN_FILENO);
  if (is_interactive) {
    note("Ctrl-C stops an answer, /clear starts again, and /exit or Ctrl-D leaves.");
  }
  LineReader reader({.path = "-", .format = InputFormat::text});
  reader.check_differs_from({});
  Warnings warnings;
  const GenerateRequest settings = default_request(model, arguments, warnings);
  std::vector<Message> messages = opening_messages(arguments);
  int status = 0;
  while (true) {
    if (is_interactive) {
      std::fputs("> ", stderr);
    }
    const std::optional<Line> line = reader.next();
    if (!line || line->bytes == "/exit") {
      return status;
    }
    if (line->bytes == "/clear") {
      messages = opening_messages(arguments);
      continue;
    }
    try {
      std::vector<Message> longer = messages;
      longer.push_back({"user", line->text()});
      longer.push_back({"assistant", answer(model, settings, longer, is_interactive)});
      messages = std::move(longer);
    } catch (const Error& error) {
      if (error.code() != ErrorCode::invalid_argument) {
        throw;
      }
      note(fmt::format("treadle: line {}: {}. It is left out; /clear starts again.", line->number,
                       error.what()));
      status = is_interactive ? 0 : 1;
    }
  }
}

}  // namespace treadle::cli
