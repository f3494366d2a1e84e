// The engine: Hugging Face checkpoints that generate, embed and rerank on Treadle's kernels.
//
// Failures throw Error. A callback may throw to abandon the call that it was given to: the
// exception passes through, and the model stays usable.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "treadle/device.h"
#include "treadle/dtype.h"
#include "treadle/export.h"
#include "treadle/pooling.h"
#include "treadle/quantized.h"
#include "treadle/tokenizer.h"

namespace treadle {

namespace engine {
class Request;
}

/// A size of 0 leaves the choice to the engine.
struct ModelOptions {
  /// What Device::open takes.
  std::string device = "auto";
  /// Of activations. If not given: f32 on the CPU; on a GPU the checkpoint's 16-bit type, or f16
  /// for an f32 checkpoint.
  std::optional<DType> dtype{};
  /// For a hub name: a branch, tag or commit.
  std::string revision{};
  /// The most tokens in one sequence, if fewer than the model allows.
  std::int64_t max_context = 0;
  /// The tokens that the K/V cache holds; by default, from free memory.
  std::int64_t cache_tokens = 0;
  /// The most sequences, and the most tokens, in one step.
  std::int64_t max_batch = 0;
  std::int64_t max_step_tokens = 0;
  /// Whether a request may take the K/V of a prefix that an earlier one computed.
  bool reuse_prefixes = true;
  /// Called at least once a second while a file is fetched; `total_bytes` is 0 while waiting.
  std::function<void(std::string_view file, std::uint64_t done_bytes, std::uint64_t total_bytes)>
      on_download{};
  /// Quantises the layers' matrices of an unquantised checkpoint as they load. Embeddings and heads
  /// stay as they are.
  std::optional<WeightFormat> quantize{};
  /// With `quantize`: see QuantizeOptions::group_size.
  std::int64_t quantize_group_size = 0;
  /// See MatmulOptions::round_activations. If not given: on for quantised weights, off for others.
  std::optional<bool> round_activations{};
  /// Of the K/V cache: `dtype`, or 16 bits if that is f32, or e4m3, with the checkpoint's scales if
  /// it has them. If not given: `dtype`, but f16 for a GGUF file on the CPU.
  std::optional<DType> cache_dtype{};
  /// Gives a request's logits, or a text's embedding, the same bits whatever runs beside it, and
  /// however its tokens were computed. See docs/invariance.md.
  bool batch_invariant = false;
  /// Where a generator gets drafts, which are guesses at its next tokens that one step verifies:
  /// "lookup" for each request's own text, or the name of a small model with the same vocabulary.
  /// With Model::with_random_weights(), that may be a config.json's text too.
  std::string draft{};
  /// The most drafts for one sequence in one step, up to 63.
  std::int64_t max_drafts = 0;
};

/// Which of submit() and generate(), embed() and rerank() a model serves.
enum class ModelKind { generator, embedder, reranker };

struct ModelInfo {
  ModelKind kind = ModelKind::generator;
  std::string architecture{};  ///< The config's model_type.
  DType dtype = DType::f32;    ///< Of activations.
  std::int64_t layers = 0;
  std::int64_t hidden_size = 0;
  std::int64_t mlp_size = 0;
  std::int64_t heads = 0;
  std::int64_t kv_heads = 0;
  std::int64_t head_dim = 0;
  std::int64_t vocabulary_size = 0;  ///< The length of a row of logits.
  std::int64_t embedding_size = 0;   ///< The length of an embedding; 0 for other kinds.
  /// The most tokens in a sequence: what the model, the options and the cache all allow.
  std::int64_t max_context = 0;
  std::int64_t parameters = 0;
  std::int64_t weight_bytes = 0;  ///< On the device.
  std::int64_t cache_bytes_per_token = 0;
  bool has_chat_template = false;
  /// The WeightFormat of the quantised weights, as in "int4" or "int4+int8". Empty if there are
  /// none.
  std::string quantization{};
  /// Of `weight_bytes`, those that every step reads: all but the tables that are only looked up,
  /// and the experts that one token does not pass.
  std::int64_t weight_bytes_per_step = 0;
  DType cache_dtype = DType::f32;  ///< Of a generator's K/V cache.
  /// For a mixture: a layer's experts, how many of them a token passes, and the part of
  /// `weight_bytes` that all layers' have. Shared experts do not count. `mlp_size` is one's width.
  std::int64_t experts = 0;
  std::int64_t active_experts = 0;
  std::int64_t expert_bytes = 0;
};

/// A generator's load at one moment, and its totals so far.
struct ModelStats {
  std::int64_t running_requests = 0;
  std::int64_t waiting_requests = 0;
  std::int64_t cache_tokens = 0;
  std::int64_t free_cache_tokens = 0;  ///< In pages that no request holds.
  std::int64_t steps = 0;
  std::int64_t preemptions = 0;
  std::int64_t recorded_graphs = 0;  ///< Does not grow after warm_up().
  std::int64_t drafted_tokens = 0;   ///< As in Completion.
  std::int64_t accepted_tokens = 0;
};

struct Message {
  std::string role{};
  std::string content{};
};

struct ChatOptions {
  /// Whether to end with the opening of the assistant's turn.
  bool add_generation_prompt = true;
  /// Whether a special token's spelling inside a message counts as that token, instead of as text.
  bool allow_special_tokens = false;
  /// Empty, or a JSON object of more variables for the template: tools, enable_thinking...
  std::string variables_json{};
  /// Whether the prompt ends inside the last message, for the model to go on with. It overrides
  /// `add_generation_prompt`.
  bool continue_final_message = false;
  /// If not 0, a prompt of more tokens is refused, without being tokenised to its end.
  std::int64_t max_prompt_tokens = 0;
  /// Told of each setting that the template ignores, such as tools. If not given, the warning goes
  /// to standard error.
  std::function<void(std::string_view warning)> on_warning{};
};

/// A sampling setting that is not given comes from the checkpoint's generation_config.json. If that
/// does not sample, the temperature is 0, or 1 with a filter. SampleOptions defines the filters and
/// the penalties.
struct GenerateOptions {
  /// The most new tokens. A full context ends a request too.
  std::int64_t max_tokens = 1024;
  /// 0 takes the likeliest token.
  std::optional<float> temperature{};
  std::optional<std::int64_t> top_k{};
  std::optional<float> top_p{};
  std::optional<float> min_p{};
  /// Fixes the request's random numbers, whatever runs beside it.
  std::optional<std::uint64_t> seed{};
  /// The text ends before the first of these to appear. One may spell out a special token.
  std::vector<std::string> stop{};
  /// Whether to fill Completion::logprobs.
  bool logprobs = false;
  /// Whether to go on past the model's end tokens.
  bool ignore_end_tokens = false;
  /// Above 0. More than 1 discourages the tokens of the prompt and of the output so far.
  std::optional<float> repetition_penalty{};
  /// Taken from the logit of each token in the output so far: once, and once for each time.
  float presence_penalty = 0;
  float frequency_penalty = 0;
  /// Added to the logits of these token ids. Minus infinity bans a token.
  std::map<std::int32_t, float> logit_bias{};
  /// How many of the likeliest tokens to list at each position, up to 20. Implies `logprobs`.
  std::int64_t top_logprobs = 0;
  /// How many completions to make, up to 1024. More than one need Model::submit_all().
  std::int64_t n = 1;
  /// These end the request as the model's end tokens do, even with `ignore_end_tokens`.
  std::vector<std::int32_t> stop_token_ids{};
  /// At most one of these four constrains the text; docs/constraints.md defines them. It is JSON
  /// that obeys a schema ("{}" for any), matches a regular expression, is one of some strings, or
  /// is a structure made of such parts. It is whole if the finish reason is `stop`.
  std::optional<std::string> json_schema{};
  std::optional<std::string> regex{};
  std::optional<std::vector<std::string>> choices{};
  std::optional<std::string> structure_json{};
  /// Whether the text spells out special tokens, apart from one that ends the request.
  bool keep_special_tokens = false;
};

enum class FinishReason {
  none,    ///< Still running.
  stop,    ///< An end token, a stop token or a stop string.
  length,  ///< GenerateOptions::max_tokens, or a full context.
  cancelled,
};

/// The enumerator's name.
TREADLE_API std::string_view to_string(FinishReason reason);

struct TokenLogprob {
  std::int32_t token = 0;
  float logprob = 0;
};

/// A request's output, or a piece of it.
struct Completion {
  /// Valid UTF-8, without special tokens or the stop string. It continues the prompt's text, so it
  /// may start with a space.
  std::string text{};
  /// Every token that was chosen, up to the end token or the last of a stop string.
  std::vector<std::int32_t> tokens{};
  /// If asked for: each token's natural log-probability, before penalties, temperature and filters.
  std::vector<float> logprobs{};
  FinishReason finish_reason = FinishReason::none;
  std::int64_t prompt_tokens = 0;
  /// Those of the prompt's tokens whose K/V came from the cache.
  std::int64_t cached_tokens = 0;
  /// From submission to the first token, and from there to the latest.
  double prefill_seconds = 0;
  double decode_seconds = 0;
  /// If asked for: at each token's position, the likeliest tokens, likeliest first.
  std::vector<std::vector<TokenLogprob>> top_logprobs{};
  /// The drafts that have been verified for the request so far, and those that became its tokens.
  std::int64_t drafted_tokens = 0;
  std::int64_t accepted_tokens = 0;
};

/// A request that runs in the background, and keeps its model alive. Destroying it cancels it.
/// Thread-safe. If the request fails, read() and result() throw its error. In a forked process they
/// throw unless it had ended before the fork.
class TREADLE_API Generation {
 public:
  Generation(Generation&&) noexcept;
  Generation& operator=(Generation&&) noexcept;
  ~Generation();

  /// The text, tokens and log-probabilities that came since the last read(). Waits up to `timeout`
  /// for some, and gives none if there are none. The last piece has a finish reason.
  Completion read(std::chrono::milliseconds timeout = std::chrono::milliseconds::max());
  /// Waits up to `timeout` for the end, and says whether it has come.
  bool wait(std::chrono::milliseconds timeout);
  /// Waits for the end, and gives the whole output, whatever read() has given.
  Completion result();
  /// Ends the request soon, keeping its output so far. Does not wait.
  void cancel();
  /// For an event loop: calls `callback` once, as soon as read() would not wait. That is at once,
  /// or later on the thread that serves every request; so it should only wake the reader, and must
  /// not own or wait for the model. It replaces a callback that has not yet been called.
  void on_ready(std::function<void()> callback);

 private:
  friend class Model;
  Generation(std::shared_ptr<void> model, std::shared_ptr<engine::Request> request);

  std::shared_ptr<void> model_;
  std::shared_ptr<engine::Request> request_;
};

struct LogitsOptions {
  /// Called on the calling thread, about twenty times a second while it waits, with the number of
  /// rows done.
  std::function<void(std::size_t done)> on_progress{};
};

/// What is not given comes from the model's sentence-transformers files.
struct EmbedOptions {
  std::optional<Pooling> pooling{};
  std::optional<bool> normalize{};
  /// Called on the calling thread after each batch, with the number of texts done; and twenty times
  /// a second while the call waits for another thread's batch. It must not use the model.
  std::function<void(std::size_t done)> on_progress{};
  /// One of the model's named prompts, such as "query", to put before each text.
  std::optional<std::string> prompt_name{};
  /// Or the prompt itself; empty for none. With neither, the model's default prompt is used.
  std::optional<std::string> prompt{};
};

struct Embeddings {
  /// One row of ModelInfo::embedding_size for each text.
  std::vector<float> values{};
  /// The indices of the texts that were cut to ModelInfo::max_context.
  std::vector<std::size_t> truncated{};
};

struct RerankOptions {
  /// As in EmbedOptions. The prompt goes before the query.
  std::function<void(std::size_t done)> on_progress{};
  std::optional<std::string> prompt_name{};
  std::optional<std::string> prompt{};
};

struct Scores {
  /// One for each text, as sentence-transformers' CrossEncoder gives it: higher is more relevant.
  std::vector<float> values{};
  /// The indices of the texts that, with the query, were cut to ModelInfo::max_context.
  std::vector<std::size_t> truncated{};
};

/// A loaded model. Copies share it, and any number of threads may use it at once: their generations
/// are batched together. A call that the model's kind does not serve is an invalid argument.
class TREADLE_API Model {
 public:
  /// Loads a folder, a GGUF file, or a hub name such as "HuggingFaceTB/SmolLM2-135M-Instruct". A
  /// hub name with a type, as in "OWNER/REPO:Q4_K_M", chooses a GGUF file.
  explicit Model(const std::string& name, const ModelOptions& options = {});
  /// For measuring speed: a generator of the shape in a config.json's text, with weights made on
  /// the device. It has no tokenizer, so its completions have tokens but no text.
  static Model with_random_weights(std::string_view config_json, const ModelOptions& options = {});
  /// Describes a model from its configuration, without fetching or loading its weights.
  static ModelInfo inspect(const std::string& name, const ModelOptions& options = {});

  const ModelInfo& info() const;
  Device device() const;
  const Tokenizer& tokenizer() const;
  ModelStats stats() const;

  /// Compiles and records every shape of step, on several threads, so that no request has to wait
  /// for that. Without it each shape is prepared at its first use.
  void warm_up();

  /// The prompt for a conversation, by the checkpoint's chat template.
  std::vector<std::int32_t> encode_chat(std::span<const Message> messages,
                                        const ChatOptions& options = {}) const;
  /// The same for a JSON list of objects, each with a role and whatever else the template reads.
  std::vector<std::int32_t> encode_chat_json(std::string_view messages_json,
                                             const ChatOptions& options = {}) const;
  /// The text that those two tokenise.
  std::string render_chat(std::span<const Message> messages, const ChatOptions& options = {}) const;
  std::string render_chat_json(std::string_view messages_json,
                               const ChatOptions& options = {}) const;
  /// `text` as one user message; or as it is, if the model has no chat template.
  std::vector<std::int32_t> encode_prompt(std::string_view text,
                                          const ChatOptions& options = {}) const;

  /// Checks and queues a request, and returns at once.
  Generation submit(std::span<const std::int32_t> prompt, const GenerateOptions& options = {});
  /// The same for GenerateOptions::n completions, which share the prompt's prefill and pages.
  /// Completion i draws its tokens as a request with the seed `seed + i` would.
  std::vector<Generation> submit_all(std::span<const std::int32_t> prompt,
                                     const GenerateOptions& options = {});
  /// submit(encode_prompt(prompt), options).result().
  Completion generate(std::string_view prompt, const GenerateOptions& options = {});
  /// A generator's logits after each of `ids`: ids.size() rows of ModelInfo::vocabulary_size.
  std::vector<float> logits(std::span<const std::int32_t> ids, const LogitsOptions& options = {});

  /// If one text is the cause of an error, the message starts with its index, as in "text 3: ".
  Embeddings embed(std::span<const std::string_view> texts, const EmbedOptions& options = {});
  Scores rerank(std::string_view query, std::span<const std::string_view> texts,
                const RerankOptions& options = {});

 private:
  struct Impl;
  explicit Model(std::shared_ptr<Impl> impl);

  std::shared_ptr<Impl> impl_;
};

}  // namespace treadle
