// treadle bench: prefill and decode speed, through the same calls that any user of Model makes.
#include <algorithm>
#include <chrono>
#include <cmath>
#include <filesystem>
#include <fstream>
#include <functional>

#include "commands.h"
#include "console.h"
#include "core/fail.h"
#include "json.h"
#include "loading.h"
#include "streaming_read.h"

namespace treadle::cli {
namespace {

/// What their published configs say, less the defaults.
constexpr std::pair<std::string_view, std::string_view> kOtherShapes[] = {
    {"qwen3-30b-a3b", R"(
        {"model_type": "qwen3_moe", "dtype": "bfloat16", "num_hidden_layers": 48,
        "hidden_size": 2048, "num_attention_heads": 32, "num_key_value_heads": 4,
        "head_dim": 128, "num_experts": 128, "num_experts_per_tok": 8,
        "moe_intermediate_size": 768, "norm_topk_prob": true, "vocab_size": 151936,
        "max_position_embeddings": 40960, "rope_theta": 1000000.0})"},
    {"gpt-oss-20b", R"(
        {"model_type": "gpt_oss", "dtype": "bfloat16", "num_hidden_layers": 24,
        "hidden_size": 2880, "num_attention_heads": 64, "intermediate_size": 2880,
        "num_local_experts": 32, "vocab_size": 201088,
        "quantization_config": {"quant_method": "mxfp4"}})"},
    {"qwen3.5-9b", R"(
        {"model_type": "qwen3_5_text", "dtype": "bfloat16", "num_hidden_layers": 32,
        "hidden_size": 4096, "intermediate_size": 12288, "max_position_embeddings": 262144,
        "rope_theta": 10000000.0})"},
    {"gemma-4-31b", R"(
        {"model_type": "gemma4_text", "dtype": "bfloat16", "num_hidden_layers": 60,
        "hidden_size": 5376, "intermediate_size": 21504, "num_attention_heads": 32,
        "num_key_value_heads": 16, "num_global_key_value_heads": 4,
        "attention_k_eq_v": true, "sliding_window": 1024, "hidden_size_per_layer_input": 0,
        "final_logit_softcapping": 30})"},
};

/// The config.json of a named shape, or nothing.
std::optional<std::string> named_config(const std::string& name) {
  constexpr auto kFormat =
      R"({{"model_type": "llama", "torch_dtype": "bfloat16", "num_hidden_layers": {},
           "hidden_size": {}, "intermediate_size": {}, "num_attention_heads": 32,
           "num_key_value_heads": 8, "vocab_size": 128256, "tie_word_embeddings": {},
           "max_position_embeddings": 131072, "rms_norm_eps": 1e-5, "rope_theta": 500000}})";
  if (name == "llama-3.1-8b") {
    return fmt::format(kFormat, 32, 4096, 14336, false);
  }
  if (name == "llama-3.2-1b") {
    return fmt::format(kFormat, 16, 2048, 8192, true);
  }
  for (const auto& [known, config] : kOtherShapes) {
    if (name == known) {
      return std::string(config);
    }
  }
  return std::nullopt;
}

/// How many of a layer's experts so many tokens choose between them, on average, if all experts are
/// equally likely. They are with random weights; a trained model's tokens choose somewhat fewer.
double distinct_experts(const ModelInfo& info, std::int64_t tokens) {
  const auto experts = static_cast<double>(info.experts);
  const double unchosen = 1 - static_cast<double>(info.active_experts) / experts;
  return experts * (1 - std::pow(unchosen, static_cast<double>(tokens)));
}

std::int64_t weight_bytes_of_step(const ModelInfo& info, std::int64_t tokens) {
  if (info.experts == 0) {
    return info.weight_bytes_per_step;
  }
  const double further = distinct_experts(info, tokens) - static_cast<double>(info.active_experts);
  return info.weight_bytes_per_step + std::llround(further / static_cast<double>(info.experts) *
                                                   static_cast<double>(info.expert_bytes));
}

bool is_gguf_file(const std::string& path) {
  std::string start(4, '\0');
  std::ifstream(path, std::ios::binary).read(start.data(), std::ssize(start));
  return start == "GGUF" || path.ends_with(".gguf");
}

Model load(const BenchArguments& arguments) {
  ModelArguments model = arguments.model;
  const std::int64_t batch = *std::max_element(arguments.batches.begin(), arguments.batches.end());
  // No device's default is smaller than this.
  if (model.options.max_batch == 0 && batch > 64) {
    model.options.max_batch = batch;
  }
  std::optional<std::string> config;
  std::error_code absent;
  if (std::filesystem::is_regular_file(model.name, absent) && !is_gguf_file(model.name)) {
    config = LineReader({.path = model.name}).read_all();
  } else if (!std::filesystem::is_directory(model.name, absent)) {
    config = named_config(model.name);
  }
  if (config) {
    model.options.draft = named_config(model.options.draft).value_or(model.options.draft);
  }
  return config ? Model::with_random_weights(*config, prepare_options(model.options))
                : load_model(model, ModelKind::generator);
}

double median(std::vector<double> values) {
  std::sort(values.begin(), values.end());
  return (values[(values.size() - 1) / 2] + values[values.size() / 2]) / 2;
}

class Bench {
 public:
  explicit Bench(const BenchArguments& arguments)
      : arguments_(arguments), model_(load(arguments)) {}

  void run() {
    const ModelInfo& info = model_.info();
    const DeviceInfo& device = model_.device().info();
    JsonObject json;
    json.add("model", arguments_.model.name);
    json.add("device", device.name).add("hardware", device.description);
    json.add("dtype", to_string(info.dtype)).add("parameters", info.parameters);
    json.add("quantization", info.quantization).add("weight_bytes", info.weight_bytes);
    say(fmt::format("{} in {}{} on {} ({}), median of {}", arguments_.model.name,
                    to_string(info.dtype),
                    info.quantization.empty() ? "" : " with " + info.quantization + " weights",
                    device.name, device.description, arguments_.repeats));

    std::vector<std::int64_t> prefills = arguments_.prefills;
    if (prefills.empty()) {
      prefills = {std::min<std::int64_t>(2048, info.max_context - 1)};
    }
    for (const std::int64_t batch : arguments_.batches) {
      if (batch > 0) {
        report_decode(batch);
      }
    }
    for (const std::int64_t tokens : prefills) {
      if (tokens > 0) {
        report_prefill(tokens);
      }
    }
    if (arguments_.json) {
      print(json.add("results", results_).line());
    }
  }

 private:
  void say(const std::string& line) const {
    if (arguments_.json) {
      note(line);
    } else {
      print(line + '\n');
    }
  }

  /// Each prompt is new, so that none is served from the cache.
  Generation start(std::int64_t prompt_tokens, std::int64_t new_tokens) {
    const auto vocabulary = static_cast<std::uint64_t>(model_.info().vocabulary_size);
    std::vector<std::int32_t> prompt(prompt_tokens);
    for (std::int32_t& id : prompt) {
      random_state_ = random_state_ * 6364136223846793005U + 1442695040888963407U;
      id = static_cast<std::int32_t>((random_state_ >> 33) % vocabulary);
    }
    return model_.submit(prompt, {.max_tokens = new_tokens,
                                  .temperature = arguments_.temperature,
                                  .ignore_end_tokens = true});
  }

  [[noreturn]] void fail_too_large(std::int64_t batch, std::int64_t context,
                                   std::int64_t steps) const {
    fail_invalid(
        "{} sequences of {} + {} tokens cannot run together: the context holds {} tokens and the "
        "cache {}, and --max-batch and --max-step-tokens must be no less than --batch",
        batch, context, steps, model_.info().max_context, model_.stats().cache_tokens);
  }

  /// The seconds for one step. Sequences join the batch one after another, so the last one is
  /// timed, and the others run until it ends.
  double time_decode(std::int64_t batch, std::int64_t context, std::int64_t steps) {
    const std::int64_t preemptions = model_.stats().preemptions;
    std::vector<Generation> others;
    while (std::ssize(others) + 1 < batch) {
      others.push_back(start(context, model_.info().max_context));
    }
    Generation last = start(context, steps + 1);
    // Otherwise the last would wait for the others to fill their whole contexts.
    while (!last.wait(std::chrono::milliseconds(50))) {
      if (model_.stats().preemptions != preemptions) {
        fail_too_large(batch, context, steps);
      }
    }
    const Completion completion = last.result();
    bool was_full = std::ssize(completion.tokens) == steps + 1;
    for (Generation& other : others) {
      other.cancel();
    }
    for (Generation& other : others) {
      was_full = other.result().finish_reason == FinishReason::cancelled && was_full;
    }
    if (!was_full || model_.stats().preemptions != preemptions) {
      fail_too_large(batch, context, steps);
    }
    return completion.decode_seconds / static_cast<double>(steps);
  }

  /// Adds the runs to the latest result, and gives their median.
  double measure(std::int64_t tokens, const std::function<double()>& seconds) {
    std::vector<double> runs(arguments_.repeats);
    std::ranges::generate(runs, seconds);
    const double middle = median(runs);
    JsonObject& json = results_.back();
    json.add("runs_seconds", runs).add("seconds", middle);
    json.add("tokens_per_second", static_cast<double>(tokens) / middle);
    return middle;
  }

  void report_decode(std::int64_t batch) {
    const std::int64_t context =
        arguments_.context.value_or(std::min<std::int64_t>(1024, model_.info().max_context / 2));
    const ModelOptions& options = arguments_.model.options;
    const auto is_below_batch = [&](std::int64_t size) { return size > 0 && size < batch; };
    if (is_below_batch(options.max_batch) || is_below_batch(options.max_step_tokens) ||
        context + arguments_.decode >= model_.info().max_context ||
        batch * (context + arguments_.decode) > model_.stats().cache_tokens) {
      fail_too_large(batch, context, arguments_.decode);
    }
    const std::int64_t weight_bytes = weight_bytes_of_step(model_.info(), batch);
    std::optional<StreamingRead> streaming;
    if (model_.device().info().kind == DeviceKind::cpu && batch == 1) {
      streaming.emplace(model_.device(), std::clamp<std::int64_t>(weight_bytes, 1 << 20, 1 << 30));
    }
    // An untimed run prepares the decode step's shapes. The prompts' shapes are not timed.
    time_decode(batch, std::min<std::int64_t>(context, 16), 4);

    JsonObject& json = results_.emplace_back();
    json.add("kind", "decode").add("batch", batch);
    json.add("context", context).add("steps", arguments_.decode);
    std::vector<double> read_rates;
    const double seconds = measure(batch, [&] {
      if (streaming) {
        read_rates.push_back(streaming->bytes_per_second());
      }
      return time_decode(batch, context, arguments_.decode);
    });
    const double weight_rate = static_cast<double>(weight_bytes) / seconds;
    json.add("weight_bytes_per_second", weight_rate);
    std::string line = fmt::format(
        "decode   batch {:<4} context {:<6} {:10.1f} tokens/s {:9.3f} ms a step, weights at {:.1f} "
        "GB/s",
        batch, context, static_cast<double>(batch) / seconds, 1e3 * seconds, weight_rate / 1e9);
    if (const ModelInfo& info = model_.info(); info.experts > 0) {
      json.add("distinct_experts", distinct_experts(info, batch));
      line += fmt::format(", {:.1f} of {} experts if evenly chosen", distinct_experts(info, batch),
                          info.experts);
    }
    if (streaming) {
      const double read_rate = median(read_rates);
      json.add("streaming_read_bytes_per_second", read_rate);
      line += fmt::format(", {:.0f}% of a streaming read at {:.1f}", 100 * weight_rate / read_rate,
                          read_rate / 1e9);
    }
    say(line);
  }

  void report_prefill(std::int64_t tokens) {
    const auto time_prefill = [&] { return start(tokens, 1).result().prefill_seconds; };
    // Steps alternate between two sets of graphs.
    time_prefill();
    time_prefill();
    results_.emplace_back().add("kind", "prefill").add("tokens", tokens);
    const double seconds = measure(tokens, time_prefill);
    say(fmt::format("prefill  {:<25} {:10.1f} tokens/s {:9.3f} ms",
                    fmt::format("{} tokens", tokens), static_cast<double>(tokens) / seconds,
                    1e3 * seconds));
  }

  const BenchArguments& arguments_;
  Model model_;
  std::vector<JsonObject> results_;
  std::uint64_t random_state_ = 1;
};

}  // namespace

int run_bench(const BenchArguments& arguments) {
  Bench(arguments).run();
  return 0;
}

}  // namespace treadle::cli
