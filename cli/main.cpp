// The treadle command: its flags, and its exit status.
#include <fmt/format.h>

#include <CLI/CLI.hpp>
#include <charconv>
#include <fstream>
#include <limits>
#include <new>
#include <sstream>

#include "commands.h"
#include "console.h"
#include "loading.h"
#include "selftest/selftest.h"
#include "serve.h"
#include "signals.h"

namespace treadle::cli {
namespace {

constexpr int kFailure = 1;
constexpr int kWrongUsage = 2;
constexpr std::int64_t kMaxCount = std::numeric_limits<std::int32_t>::max();
constexpr float kMaxReal = 1e6F;

/// Decimal only: the parser's own conversions read 010 as 8, and let NaN through a range.
template <typename Integer>
Integer parse_integer(const std::string& flag, const std::string& text, Integer min, Integer max) {
  Integer value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc() || end != text.data() + text.size() || value < min || value > max) {
    throw CLI::ValidationError(
        flag, fmt::format("\"{}\" is not a whole number from {} to {}", text, min, max));
  }
  return value;
}

float parse_real(const std::string& flag, const std::string& text, float min, float max) {
  // The command never sets a locale.
  char* end = nullptr;
  const float value = std::strtof(text.c_str(), &end);
  const bool is_in_range = value >= min && value <= max;
  if (text.empty() || *end != '\0' || !is_in_range) {
    throw CLI::ValidationError(flag,
                               fmt::format("\"{}\" is not a number from {} to {}", text, min, max));
  }
  return value;
}

CLI::Option* add_value(CLI::App& command, const std::string& flag, const std::string& type,
                       const std::string& help,
                       const std::function<void(const std::string&)>& take) {
  return command.add_option_function<std::string>(flag, take, help)->type_name(type);
}

template <typename Target>
CLI::Option* add_count(CLI::App& command, const std::string& flag, Target& target, std::int64_t min,
                       const std::string& help) {
  return add_value(command, flag, "N", help, [=, &target](const std::string& text) {
    target = parse_integer(flag, text, min, kMaxCount);
  });
}

/// For a flag that may be repeated, and whose values may be joined by commas.
void add_list(CLI::App& command, const std::string& flag, const std::string& type,
              const std::string& help,
              const std::function<void(const std::vector<std::string>&)>& take) {
  command.add_option_function<std::vector<std::string>>(flag, take, help)
      ->type_name(type + ",...")
      ->delimiter(',')
      ->allow_extra_args(false);
}

template <typename Integer>
void add_counts(CLI::App& command, const std::string& flag, std::vector<Integer>& target,
                const std::string& help) {
  add_list(command, flag, "N", help, [=, &target](const std::vector<std::string>& texts) {
    target.clear();
    for (const std::string& text : texts) {
      target.push_back(parse_integer<Integer>(flag, text, 0, 1 << 24));
    }
  });
}

template <typename Target>
void add_real(CLI::App& command, const std::string& flag, Target& target, float min, float max,
              const std::string& help) {
  add_value(command, flag, "X", help,
            [=, &target](const std::string& text) { target = parse_real(flag, text, min, max); });
}

/// `take` gets the index of the name that was given.
void add_choice(CLI::App& command, const std::string& flag, const std::vector<std::string>& names,
                const std::string& help, const std::function<void(std::size_t)>& take) {
  const std::string all = CLI::detail::join(names, "|");
  add_value(command, flag, all, help, [=](const std::string& text) {
    const auto name = std::find(names.begin(), names.end(), text);
    if (name == names.end()) {
      throw CLI::ValidationError(flag, fmt::format("\"{}\" is not one of {}", text, all));
    }
    take(name - names.begin());
  });
}

void add_text(CLI::App& command, const std::string& flag, const std::string& type,
              std::optional<std::string>& target, const std::string& help) {
  add_value(command, flag, type, help, [&target](const std::string& text) { target = text; });
}

/// Takes each value as it is: a vector option would split "[a,b]" into two.
void add_texts(CLI::App& command, const std::string& flag, std::vector<std::string>& target,
               const std::string& help) {
  const auto take = [&target](const CLI::results_t& texts) {
    target = texts;
    return true;
  };
  CLI::Option* option = command.add_option(flag, take, help)->type_name("TEXT")->take_all();
  if (option->get_positional()) {
    // A positional takes values until it has its minimum, which take_all() then does not enforce.
    constexpr int kNoLimit = 1 << 28;
    option->expected(kNoLimit, kNoLimit)->option_text("...");
  }
}

void add_device(CLI::App& command, std::string& device) {
  add_value(command, "--device", "auto|cpu|cuda[:N]|metal",
            "Where to run; auto is a CUDA GPU if one can be used, or else the CPU",
            [&device](const std::string& text) {
              if (text.starts_with("cuda:")) {
                parse_integer("--device", text.substr(5), 0, 1023);
              } else if (text != "auto" && text != "cpu" && text != "cuda" && text != "metal") {
                throw CLI::ValidationError(
                    "--device", fmt::format("\"{}\" is not one of auto|cpu|cuda[:N]|metal", text));
              }
              device = text;
            });
}

void add_quantize(CLI::App& command, ModelOptions& options) {
  add_choice(
      command, "--quantize", weight_format_names(), "Quantise the layers' weights as they load",
      [&options](std::size_t index) { options.quantize = static_cast<WeightFormat>(index); });
  add_choice(command, "--quantize-group-size", {"32", "64", "128", "row"},
             "The int4 or int8 weights that share a scale (default 128)",
             [&options](std::size_t index) {
               const std::int64_t sizes[] = {32, 64, 128, kWholeRow};
               options.quantize_group_size = sizes[index];
             });
  command.add_flag_function(
      "--round-activations,!--no-round-activations",
      [&options](std::int64_t count) { options.round_activations = count > 0; },
      "Round the inputs of products where that is faster (default: with quantised weights)");
}

void add_model_options(CLI::App& command, ModelOptions& options) {
  add_device(command, options.device);
  add_choice(command, "--dtype", {"auto", "f32", "f16", "bf16"}, "The type of activations",
             [&options](std::size_t index) {
               const std::optional<DType> types[] = {{}, DType::f32, DType::f16, DType::bf16};
               options.dtype = types[index];
             });
  add_choice(command, "--cache-dtype", {"auto", "f32", "f16", "bf16", "fp8"},
             "The type of the K/V cache", [&options](std::size_t index) {
               const std::optional<DType> types[] = {
                   {}, DType::f32, DType::f16, DType::bf16, DType::e4m3};
               options.cache_dtype = types[index];
             });
  add_quantize(command, options);
  command.add_flag("--batch-invariant", options.batch_invariant,
                   "Give each request the same bits, whatever runs beside it");
  command.add_option("--revision", options.revision, "A branch, tag or commit on the hub");
  add_count(command, "--max-context", options.max_context, 1, "The most tokens in one sequence");
}

CLI::Option* add_model(CLI::App& command, ModelArguments& model) {
  CLI::Option* name = command.add_option(
      "MODEL", model.name,
      "A folder, a GGUF file, or a name on the hub: OWNER/REPO, or OWNER/REPO:Q4_K_M");
  add_model_options(command, model.options);
  return name;
}

void add_engine_sizes(CLI::App& command, ModelOptions& options) {
  add_count(command, "--cache-tokens", options.cache_tokens, 1,
            "The K/V cache's size (default: from free memory)");
  add_count(command, "--max-batch", options.max_batch, 1, "The most sequences in one step");
  add_count(command, "--max-step-tokens", options.max_step_tokens, 1,
            "The most tokens in one step");
  command
      .add_option("--draft", options.draft,
                  "Guess tokens ahead, from each request's own text or with a small model")
      ->type_name("lookup|MODEL");
  add_count(command, "--max-drafts", options.max_drafts, 1,
            "The most guesses for a sequence in one step");
}

void add_input(CLI::App& command, InputArguments& input) {
  add_text(command, "-i,--input", "FILE", input.path,
           "Lines of text, or JSON Lines; - is standard input");
  add_choice(command, "--input-format", {"auto", "text", "jsonl"},
             "auto goes by the file's name and first line",
             [&input](std::size_t index) { input.format = static_cast<InputFormat>(index); });
}

void add_penalties(CLI::App& command, GenerateOptions& options) {
  add_real(command, "--repetition-penalty", options.repetition_penalty, 1 / kMaxReal, kMaxReal,
           "Above 1 discourages the tokens so far (default: the checkpoint's)");
  add_real(command, "--presence-penalty", options.presence_penalty, -kMaxReal, kMaxReal,
           "Taken from the logit of each token in the answer so far");
  add_real(command, "--frequency-penalty", options.frequency_penalty, -kMaxReal, kMaxReal,
           "The same, for each time that it has come");
  const std::string flag = "--logit-bias";
  add_list(command, flag, "ID=X", "Add X to a token's logit; -inf bans the token",
           [=, &options](const std::vector<std::string>& entries) {
             for (const std::string& entry : entries) {
               const std::size_t sign = entry.find('=');
               if (sign == std::string::npos) {
                 throw CLI::ValidationError(flag, fmt::format("\"{}\" is not ID=X", entry));
               }
               options.logit_bias[parse_integer(flag, entry.substr(0, sign), 0, 1 << 24)] =
                   parse_real(flag, entry.substr(sign + 1), -std::numeric_limits<float>::infinity(),
                              kMaxReal);
             }
           });
}

void add_constraints(CLI::App& command, GenerateOptions& options) {
  add_value(command, "--json-schema", "FILE", "Answer in JSON that obeys this schema",
            [&options](const std::string& path) {
              std::ostringstream text;
              if (!(text << std::ifstream(path).rdbuf())) {
                throw CLI::ValidationError("--json-schema", path + " is empty or cannot be read");
              }
              options.json_schema = text.str();
            });
  add_text(command, "--regex", "PATTERN", options.regex, "Answer with a text that matches this");
  const auto choose = [&options](const CLI::results_t& texts) {
    options.choices = texts;
    return true;
  };
  command.add_option("--choice", choose, "Answer with one of these; may be repeated")
      ->type_name("TEXT")
      ->take_all()
      ->excludes("--json-schema", "--regex");
  command.get_option("--regex")->excludes("--json-schema");
}

void add_generation(CLI::App& command, GenerateArguments& arguments) {
  GenerateOptions& options = arguments.defaults.options;
  add_count(command, "-n,--max-tokens", options.max_tokens, 0,
            "The most new tokens (default 1024)");
  add_real(command, "--temperature", options.temperature, 0, kMaxReal,
           "0 takes the likeliest token (default: the checkpoint's)");
  add_count(command, "--top-k", options.top_k, 0, "Keep this many tokens; 0 keeps all");
  add_real(command, "--top-p", options.top_p, 0, 1,
           "Keep the likeliest tokens that hold this share");
  add_real(command, "--min-p", options.min_p, 0, 1,
           "Keep tokens this likely, relative to the best");
  add_penalties(command, options);
  add_constraints(command, options);
  add_value(command, "--seed", "N", "Makes sampling repeatable",
            [&options](const std::string& text) {
              options.seed = parse_integer<std::uint64_t>(
                  "--seed", text, 0, std::numeric_limits<std::uint64_t>::max());
            });
  add_texts(command, "--stop", options.stop, "End before this text; may be repeated");
  command.get_option("--stop")->check(
      [](const std::string& text) -> std::string { return text.empty() ? "is empty" : ""; });
  add_counts(command, "--stop-token-ids", options.stop_token_ids, "End at any of these tokens");
  add_text(command, "--system", "TEXT", arguments.system, "A system message");
  command
      .add_option("--template-variables", arguments.defaults.chat.variables_json,
                  R"(For the chat template, as in {"enable_thinking": false})")
      ->type_name("JSON");
  command.add_flag("--allow-special-tokens", arguments.defaults.chat.allow_special_tokens,
                   "Read special tokens in messages as tokens, not as text");
  add_engine_sizes(command, arguments.model.options);
}

void require_one(bool has_arguments, const InputArguments& input, const char* name) {
  if (has_arguments == input.path.has_value()) {
    throw CLI::ValidationError(
        fmt::format("give {} or --input FILE{}", name, has_arguments ? ", not both" : ""));
  }
}

/// Shows a list of positionals without the minimum that add_texts() gives it.
class HelpFormatter final : public CLI::Formatter {
  std::string make_option_usage(const CLI::Option* option) const override {
    return option->get_expected_min() > 1 ? fmt::format("[{}...]", option->get_name())
                                          : CLI::Formatter::make_option_usage(option);
  }
};

class CommandLine {
 public:
  CommandLine() {
    app_.formatter(std::make_shared<HelpFormatter>());
    // Otherwise newer parsers take -n and --n for one flag.
    app_.option_defaults()->configurable(false);
    app_.set_version_flag("--version", "treadle " TREADLE_VERSION);
    app_.require_subcommand(0, 1);
    add_generate();
    add_chat();
    add_embed();
    add_rerank();
    add_serve();
    add_perplexity();
    add_info();
    add_bench();
    add_selftest();
  }

  int run(int argument_count, char** arguments) {
    try {
      app_.parse(argument_count, arguments);
    } catch (const CLI::ParseError& error) {
      std::ostringstream help;
      std::ostringstream complaint;
      if (app_.exit(error, help, complaint) == 0) {
        print(help.str());
        return 0;
      }
      note(CLI::detail::trim_copy(complaint.str()));
      return kWrongUsage;
    }
    if (!action_) {
      note(app_.help());
      return kWrongUsage;
    }
    return action_();
  }

 private:
  /// `check` may throw a ValidationError.
  CLI::App& add_command(
      const char* name, const char* help, const std::function<int()>& action,
      const std::function<void()>& check = [] {}) {
    return *app_.add_subcommand(name, help)->callback([=, this] {
      check();
      action_ = action;
    });
  }

  void add_generate() {
    CLI::App& command = add_command(
        "generate", "Answer a prompt, or each line of a file",
        [this] { return run_generate(generate_); },
        [this] { require_one(generate_.prompt.has_value(), generate_.input, "a PROMPT"); });
    add_model(command, generate_.model)->required();
    add_text(command, "PROMPT", "TEXT", generate_.prompt, "The prompt; - is all of standard input");
    add_input(command, generate_.input);
    add_generation(command, generate_);
    GenerateRequest& defaults = generate_.defaults;
    add_text(command, "--answer-start", "TEXT", generate_.answer_start,
             "The first words of the answer, for the model to go on from");
    command.add_flag("--continue-final-message", defaults.chat.continue_final_message,
                     "Go on with the last of a line's messages, instead of answering it");
    command.add_flag("--raw", defaults.raw, "Skip the chat template")
        ->excludes("--system", "--answer-start");
    add_count(command, "--n", defaults.options.n, 1, "Completions for each prompt (default 1)");
    command.add_flag("--json", generate_.json, "Print one JSON object for each prompt");
    command.add_flag("--logprobs", defaults.options.logprobs, "Add each token's log-probability")
        ->needs("--json");
    add_count(command, "--top-logprobs", defaults.options.top_logprobs, 0,
              "Add this many of the likeliest tokens at each position")
        ->needs("--json");
    command.add_flag("--ignore-end-tokens", defaults.options.ignore_end_tokens,
                     "Go on past the model's end tokens");
  }

  void add_chat() {
    CLI::App& command =
        add_command("chat", "Talk with a model", [this] { return run_chat(generate_); });
    add_model(command, generate_.model)->required();
    add_generation(command, generate_);
  }

  CLI::App& add_text_command(const char* name, const char* help) {
    CLI::App& command = add_command(
        name, help, [this] { return run_embed(embed_); },
        [this] { require_one(!embed_.texts.empty(), embed_.input, "a TEXT"); });
    add_model(command, embed_.model)->required();
    add_texts(command, "TEXT", embed_.texts, "The texts");
    add_input(command, embed_.input);
    command.add_option("-o,--output", embed_.output, "NumPy's format for FILE.npy, or JSON Lines")
        ->type_name("FILE");
    add_text(command, "--prompt-name", "NAME", embed_.options.prompt_name,
             "One of the model's prompts to put before each text or the query");
    add_text(command, "--prompt", "TEXT", embed_.options.prompt,
             "Or the text to put there (default: the model's default prompt)");
    command.get_option("--prompt")->excludes("--prompt-name");
    return command;
  }

  void add_embed() {
    CLI::App& command = add_text_command("embed", "Turn texts into vectors");
    add_choice(command, "--pooling", {"mean", "first", "last", "max"}, "Default: the model's",
               [this](std::size_t index) { embed_.options.pooling = static_cast<Pooling>(index); });
    command.add_flag_function(
        "--normalize,!--no-normalize",
        [this](std::int64_t count) { embed_.options.normalize = count > 0; },
        "Scale each vector to length 1 (default: the model's)");
  }

  void add_rerank() {
    CLI::App& command = add_text_command("rerank", "Score texts against a query");
    add_text(command, "--query", "TEXT", embed_.query, "What the texts are scored against");
    command.get_option("--query")->required();
  }

  void add_serve() {
    CLI::App& command = add_command("serve", "Serve models over HTTP, with OpenAI's interface",
                                    [this] { return run_serve(serve_); });
    command.add_option("MODEL", serve_.names, "The models; requests name them in the same way")
        ->required();
    server::ServerOptions& options = serve_.server;
    command.add_option("--host", options.host, "The address to listen on (default 127.0.0.1)");
    add_value(command, "--port", "N", "0 takes any that is free (default 8000)",
              [&options](const std::string& text) {
                options.port = parse_integer("--port", text, 0, 65535);
              });
    command
        .add_option("--api-key", options.api_key, "Needed by requests (default TREADLE_API_KEY)")
        ->check(
            [](const std::string& key) -> std::string { return key.empty() ? "is empty" : ""; });
    add_list(command, "--allow-host", "NAME", "Names that the server is reached by; * for any",
             [&options](const std::vector<std::string>& names) { options.allowed_hosts = names; });
    add_list(command, "--allow-origin", "ORIGIN", "Sites whose pages may call it; * for any",
             [&options](const std::vector<std::string>& all) { options.allowed_origins = all; });
    add_count(command, "--max-body-bytes", options.max_body_bytes, 1, "Default: 16 MiB");
    add_count(command, "--max-connections", options.max_connections, 1, "Default: 8192");
    add_count(command, "--max-queue", options.max_queue, 1,
              "The most completions that run or wait (default 4096)");
    add_count(command, "--timeout", options.timeout_seconds, 1,
              "Seconds that a client may idle or stall (default 75)");
    add_model_options(command, serve_.options);
    add_engine_sizes(command, serve_.options);
  }

  void add_perplexity() {
    CLI::App& command = add_command("perplexity", "Measure how well a model predicts a text",
                                    [this] { return run_perplexity(perplexity_); });
    add_model(command, perplexity_.model)->required();
    command.add_option("-i,--input", perplexity_.input, "The text; - is standard input")
        ->type_name("FILE")
        ->required();
    add_texts(command, "--compare", perplexity_.others,
              "Another model, or a format to quantise this one to; may be repeated");
    command.get_option("--compare")->type_name("MODEL|FORMAT");
    add_count(command, "--window", perplexity_.window, 2, "Tokens in one pass (default 512)");
    add_count(command, "-n,--max-tokens", perplexity_.max_tokens, 1,
              "Read only this many tokens of the text");
    command.add_flag("--json", perplexity_.json, "Print one JSON object");
  }

  void add_info() {
    CLI::App& command = add_command("info", "List the devices, or describe a model",
                                    [this] { return run_info(info_, info_as_json_); });
    add_model(command, info_);
    command.add_flag("--json", info_as_json_, "Print one JSON object");
  }

  void add_bench() {
    CLI::App& command = add_command("bench", "Measure a decoder's prefill and decode speed",
                                    [this] { return run_bench(bench_); });
    add_model(command, bench_.model)
        ->required()
        ->description(
            "A model; or, for random weights, a config.json, llama-3.1-8b, llama-3.2-1b, "
            "qwen3-30b-a3b, gpt-oss-20b, qwen3.5-9b or gemma-4-31b");
    add_counts(command, "--batch", bench_.batches, "Decode's batch sizes; 0 for none (default 1)");
    add_count(command, "--context", bench_.context, 1, "Tokens before decode (default 1024)");
    add_count(command, "--decode", bench_.decode, 1, "Decode steps in a run (default 128)");
    add_counts(command, "--prefill", bench_.prefills, "Prompt sizes; 0 for none (default 2048)");
    add_count(command, "--repeats", bench_.repeats, 1, "Runs to take the median of (default 3)");
    add_real(command, "--temperature", bench_.temperature, 0, kMaxReal, "Of sampling (default 0)");
    add_engine_sizes(command, bench_.model.options);
    command.add_flag("--json", bench_.json, "Print one JSON object");
  }

  void add_selftest() {
    CLI::App& command =
        add_command("selftest", "Check a device against a float64 reference", [this] {
          return selftest::run(open_device(selftest_device_), selftest_).failed == 0 ? 0 : kFailure;
        });
    add_texts(command, "CASE", selftest_.filters, "Names or shell patterns; a leading ! excludes");
    add_device(command, selftest_device_);
    add_choice(command, "--size", {"small", "normal", "huge"}, "huge needs about 9 GB",
               [this](std::size_t index) { selftest_.size = static_cast<selftest::Size>(index); });
    command.add_option("--force", selftest_.force, "Kernel choices, as in family=portable");
    add_count(command, "-j,--jobs", selftest_.jobs, 1, "Cases that run at once");
    add_count(command, "--timeout", selftest_.timeout_seconds, 1, "Seconds that a case may take");
    command.add_flag("--list", selftest_.list, "Print the cases' names, and run nothing");
    command.add_flag("--verbose", selftest_.verbose, "Print each case, its kernels and its time");
  }

  CLI::App app_{"Runs Hugging Face checkpoints on Treadle's kernels.", "treadle"};
  std::function<int()> action_;
  GenerateArguments generate_;
  EmbedArguments embed_;
  ServeArguments serve_;
  PerplexityArguments perplexity_;
  ModelArguments info_;
  bool info_as_json_ = false;
  BenchArguments bench_;
  selftest::Options selftest_;
  std::string selftest_device_ = "auto";
};

}  // namespace
}  // namespace treadle::cli

int main(int argument_count, char** arguments) {
  using namespace treadle::cli;
  reserve_standard_streams();
  handle_signals();
  try {
    return CommandLine().run(argument_count, arguments);
  } catch (const std::bad_alloc&) {
    note("treadle: out of memory");
  } catch (const std::exception& error) {
    note(fmt::format("treadle: {}", error.what()));
  }
  return kFailure;
}
