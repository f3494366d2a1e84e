/* Models: see model.h, and treadle/treadle.h for the conventions. Text is UTF-8. Any number of
 * threads may use one model at once. */
#ifndef TREADLE_C_MODEL_H
#define TREADLE_C_MODEL_H

#include "treadle/c/operations.h"
#include "treadle/c/quantized.h"
#include "treadle/c/tokenizer.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Loading */

typedef struct treadle_model treadle_model;

/* Null, and a size of 0, leave the choice to the engine. */
typedef struct treadle_model_options {
  size_t size;
  treadle_dtype dtype;
  const char* device;
  const char* revision;
  int64_t max_context;
  int64_t cache_tokens;
  int64_t max_batch;
  int64_t max_step_tokens;
  int32_t reuse_prefixes;
  /* Called at least once a second while a file is fetched. */
  treadle_status (*on_download)(const char* file, uint64_t done_bytes, uint64_t total_bytes,
                                void* user_data);
  void* user_data;
  treadle_weight_format quantize;
  int64_t quantize_group_size;
  /* 1 or 0; or -1 for on with quantised weights, and off with others. */
  int64_t round_activations;
  /* A treadle_dtype. */
  int64_t cache_dtype;
  int64_t batch_invariant;
  /* Null for no drafts, "lookup", or the name of a small model with the same vocabulary. */
  const char* draft;
  int64_t max_drafts;
} treadle_model_options;
/* clang-format off */
#define TREADLE_MODEL_OPTIONS \
  {sizeof(treadle_model_options), TREADLE_DTYPE_AUTO, NULL, NULL, 0, 0, 0, 0, 1, NULL, NULL, \
   TREADLE_WEIGHT_NONE, 0, -1, TREADLE_DTYPE_AUTO, 0, NULL, 0}
/* clang-format on */

/* Loads a folder, a GGUF file or a hub name. */
TREADLE_API treadle_status treadle_model_load(const char* name,
                                              const treadle_model_options* options,
                                              treadle_model** model);
/* For measuring speed: a generator of the shape in a config.json's text, with no tokenizer. */
TREADLE_API treadle_status treadle_model_with_random_weights(const char* config_json,
                                                             const treadle_model_options* options,
                                                             treadle_model** model);
TREADLE_API void treadle_model_free(treadle_model* model);
/* Prepares every shape of step, so that no request has to wait for that. */
TREADLE_API treadle_status treadle_model_warm_up(treadle_model* model);

/* What a model is, and is doing */

typedef int32_t treadle_model_kind;
enum { TREADLE_MODEL_GENERATOR = 0, TREADLE_MODEL_EMBEDDER = 1, TREADLE_MODEL_RERANKER = 2 };

typedef struct treadle_model_info {
  size_t size;
  treadle_model_kind kind;
  char architecture[64];
  treadle_dtype dtype;
  int32_t has_chat_template;
  int64_t layers;
  int64_t hidden_size;
  int64_t mlp_size;
  int64_t heads;
  int64_t kv_heads;
  int64_t head_dim;
  int64_t vocabulary_size;
  int64_t embedding_size;
  int64_t max_context;
  int64_t parameters;
  int64_t weight_bytes;
  int64_t cache_bytes_per_token;
  char quantization[64];
  int64_t weight_bytes_per_step;
  /* A treadle_dtype. */
  int64_t cache_dtype;
  int64_t experts;
  int64_t active_experts;
  int64_t expert_bytes;
} treadle_model_info;
/* clang-format off */
#define TREADLE_MODEL_INFO \
  {sizeof(treadle_model_info), TREADLE_MODEL_GENERATOR, "", TREADLE_F32, 0, 0, 0, 0, 0, 0, 0, \
   0, 0, 0, 0, 0, 0, "", 0, TREADLE_F32, 0, 0, 0}
/* clang-format on */

TREADLE_API treadle_status treadle_model_get_info(const treadle_model* model,
                                                  treadle_model_info* info);
/* The same from a model's configuration, without fetching or loading its weights. */
TREADLE_API treadle_status treadle_model_inspect(const char* name,
                                                 const treadle_model_options* options,
                                                 treadle_model_info* info);
/* The length of an embedding; 0 unless the model is an embedder. */
TREADLE_API size_t treadle_model_embedding_size(const treadle_model* model);
/* New handles, which may outlive the model. */
TREADLE_API treadle_status treadle_model_device(const treadle_model* model,
                                                treadle_device** device);
TREADLE_API treadle_status treadle_model_tokenizer(const treadle_model* model,
                                                   treadle_tokenizer** tokenizer);

typedef struct treadle_model_stats {
  size_t size;
  int64_t running_requests;
  int64_t waiting_requests;
  int64_t cache_tokens;
  int64_t free_cache_tokens;
  int64_t steps;
  int64_t preemptions;
  int64_t recorded_graphs;
  int64_t drafted_tokens;
  int64_t accepted_tokens;
} treadle_model_stats;
#define TREADLE_MODEL_STATS {sizeof(treadle_model_stats), 0, 0, 0, 0, 0, 0, 0, 0, 0}

TREADLE_API treadle_status treadle_model_get_stats(const treadle_model* model,
                                                   treadle_model_stats* stats);

/* Chats */

typedef struct treadle_message {
  const char* role;
  const char* content;
} treadle_message;

typedef struct treadle_chat_options {
  size_t size;
  int32_t add_generation_prompt;
  int32_t continue_final_message;
  int32_t allow_special_tokens;
  /* Null, or a JSON object of more variables for the template: tools, enable_thinking... */
  const char* variables_json;
  int64_t max_prompt_tokens;
  /* Told of each setting that the template ignores. If null, the warning goes to standard error. */
  void (*on_warning)(const char* warning, void* user_data);
  void* user_data;
} treadle_chat_options;
#define TREADLE_CHAT_OPTIONS {sizeof(treadle_chat_options), 1, 0, 0, NULL, 0, NULL, NULL}

/* The prompt for a conversation, by the model's chat template. The JSON is a list of objects, each
 * with a role and whatever else the template reads. */
TREADLE_API treadle_status treadle_encode_chat(const treadle_model* model,
                                               const treadle_message* messages, size_t count,
                                               const treadle_chat_options* options,
                                               treadle_encoding** prompt);
TREADLE_API treadle_status treadle_encode_chat_json(const treadle_model* model,
                                                    const char* messages_json,
                                                    const treadle_chat_options* options,
                                                    treadle_encoding** prompt);
/* `text` as one user message; or as it is, if the model has no chat template. */
TREADLE_API treadle_status treadle_encode_prompt(const treadle_model* model, const char* text,
                                                 const treadle_chat_options* options,
                                                 treadle_encoding** prompt);
/* The text that the first two tokenise. */
TREADLE_API treadle_status treadle_render_chat(const treadle_model* model,
                                               const treadle_message* messages, size_t count,
                                               const treadle_chat_options* options,
                                               treadle_text** text);
TREADLE_API treadle_status treadle_render_chat_json(const treadle_model* model,
                                                    const char* messages_json,
                                                    const treadle_chat_options* options,
                                                    treadle_text** text);

/* Completions: a request's output, or a piece of it. What they give lasts as long as they do, and
 * `bytes` and `count` may be null. */

typedef struct treadle_completion treadle_completion;

typedef struct treadle_token_logprob {
  int32_t token;
  float logprob;
} treadle_token_logprob;

TREADLE_API const char* treadle_completion_text(const treadle_completion* completion,
                                                size_t* bytes);
TREADLE_API const int32_t* treadle_completion_tokens(const treadle_completion* completion,
                                                     size_t* count);
/* If asked for, one for each token. */
TREADLE_API const float* treadle_completion_logprobs(const treadle_completion* completion,
                                                     size_t* count);
/* If asked for, the likeliest tokens at the completion's token number `position`, likeliest first.
 */
TREADLE_API const treadle_token_logprob* treadle_completion_top_logprobs(
    const treadle_completion* completion, size_t position, size_t* count);
/* "stop", "length" or "cancelled"; "none" for a piece that is not the last. */
TREADLE_API const char* treadle_completion_finish_reason(const treadle_completion* completion);
/* These give 0 for a null completion. */
TREADLE_API int64_t treadle_completion_prompt_tokens(const treadle_completion* completion);
TREADLE_API int64_t treadle_completion_cached_tokens(const treadle_completion* completion);
TREADLE_API int64_t treadle_completion_drafted_tokens(const treadle_completion* completion);
TREADLE_API int64_t treadle_completion_accepted_tokens(const treadle_completion* completion);
TREADLE_API double treadle_completion_prefill_seconds(const treadle_completion* completion);
TREADLE_API double treadle_completion_decode_seconds(const treadle_completion* completion);
TREADLE_API void treadle_completion_free(treadle_completion* completion);

/* Generating */

typedef int32_t treadle_prompt_format;
enum {
  TREADLE_PROMPT_MESSAGE = 0,  /* One user message, in the chat template if there is one. */
  TREADLE_PROMPT_RAW = 1,      /* Text to be continued. */
  TREADLE_PROMPT_CHAT_JSON = 2 /* A JSON list of objects, each with a role and content. */
};

/* NaN, and a top_k of -1, take the checkpoint's setting. */
typedef struct treadle_generate_options {
  size_t size;
  treadle_prompt_format prompt_format;
  float temperature;
  float top_p;
  float min_p;
  int64_t top_k;
  int64_t max_tokens;
  const uint64_t* seed;
  size_t stop_count;
  const char* const* stop;
  /* Called on the calling thread with each new piece of text. Anything but 0 cancels. */
  int32_t (*on_text)(const char* text, size_t bytes, void* user_data);
  void* user_data;
  /* For a prompt that goes through the chat template. */
  const treadle_chat_options* chat;
  int32_t logprobs;
  int32_t ignore_end_tokens;
  float repetition_penalty;
  float presence_penalty;
  float frequency_penalty;
  int64_t top_logprobs;
  int64_t n;
  /* If a token is listed twice, its last value counts. */
  size_t logit_bias_count;
  const int32_t* logit_bias_tokens;
  const float* logit_bias_values;
  size_t stop_token_count;
  const int32_t* stop_token_ids;
  /* At most one of these four constrains the text; the others are null. */
  const char* json_schema;
  const char* regex;
  const char* structure_json;
  const char* const* choices;
  size_t choice_count;
  int64_t keep_special_tokens;
} treadle_generate_options;
/* clang-format off */
#define TREADLE_GENERATE_OPTIONS \
  {sizeof(treadle_generate_options), TREADLE_PROMPT_MESSAGE, NAN, NAN, NAN, -1, 1024, NULL, 0, \
   NULL, NULL, NULL, NULL, 0, 0, NAN, 0.0F, 0.0F, 0, 1, 0, NULL, NULL, 0, NULL, NULL, NULL, \
   NULL, NULL, 0, 0}
/* clang-format on */

/* Wait for the end. `completion` may be null. */
TREADLE_API treadle_status treadle_generate(treadle_model* model, const char* prompt,
                                            const treadle_generate_options* options,
                                            treadle_completion** completion);
TREADLE_API treadle_status treadle_generate_from_ids(treadle_model* model, const int32_t* prompt,
                                                     size_t count,
                                                     const treadle_generate_options* options,
                                                     treadle_completion** completion);

/* A request that runs in the background, and keeps its model alive. Thread-safe. */
typedef struct treadle_generation treadle_generation;

/* Queues a request, and returns at once. Read its text from the generation, not through `on_text`.
 */
TREADLE_API treadle_status treadle_submit(treadle_model* model, const int32_t* prompt, size_t count,
                                          const treadle_generate_options* options,
                                          treadle_generation** generation);
/* The same for the options' `n` completions. `generations` has room for `capacity` handles. */
TREADLE_API treadle_status treadle_submit_all(treadle_model* model, const int32_t* prompt,
                                              size_t count, const treadle_generate_options* options,
                                              treadle_generation** generations, size_t capacity);
/* What came since the last read, which may be nothing. It waits so many milliseconds for some, and
 * without limit if they are negative. */
TREADLE_API treadle_status treadle_generation_read(treadle_generation* generation,
                                                   int64_t milliseconds,
                                                   treadle_completion** piece);
/* Waits likewise for the end, and says whether it has come. */
TREADLE_API treadle_status treadle_generation_wait(treadle_generation* generation,
                                                   int64_t milliseconds, int32_t* finished);
/* Waits for the end, and gives the whole output. */
TREADLE_API treadle_status treadle_generation_result(treadle_generation* generation,
                                                     treadle_completion** completion);
/* For an event loop: calls `callback` once, as soon as a read would not wait. That may be on the
 * model's thread, and just after the generation is freed, so it should only wake the reader. */
TREADLE_API treadle_status treadle_generation_on_ready(treadle_generation* generation,
                                                       void (*callback)(void* user_data),
                                                       void* user_data);
/* Ends the request soon, keeping its output so far. */
TREADLE_API treadle_status treadle_generation_cancel(treadle_generation* generation);
/* Cancels it too. */
TREADLE_API void treadle_generation_free(treadle_generation* generation);

/* Logits, embeddings and scores, written to the caller's arrays */

/* Called on the calling thread with the number of rows or texts done. It must not use the model. */
typedef treadle_status (*treadle_progress_callback)(size_t done, void* user_data);

typedef struct treadle_logits_options {
  size_t size;
  treadle_progress_callback on_progress;
  void* user_data;
} treadle_logits_options;
#define TREADLE_LOGITS_OPTIONS {sizeof(treadle_logits_options), NULL, NULL}

/* Writes the vocabulary's logits after each of `ids` to `values`, which holds `capacity` floats. */
TREADLE_API treadle_status treadle_logits(treadle_model* model, const int32_t* ids, size_t count,
                                          float* values, size_t capacity,
                                          const treadle_logits_options* options);

/* -1 and null take the model's setting. */
typedef struct treadle_embed_options {
  size_t size;
  treadle_pooling pooling;
  int32_t normalize;
  const char* prompt_name;
  const char* prompt;
  treadle_progress_callback on_progress;
  void* user_data;
} treadle_embed_options;
#define TREADLE_EMBED_OPTIONS \
  {sizeof(treadle_embed_options), TREADLE_POOLING_AUTO, -1, NULL, NULL, NULL, NULL}

/* Writes an embedding for each text to `values`, which holds `capacity` floats. `truncated` is
 * null, or receives for each text whether it was cut to the model's limit. */
TREADLE_API treadle_status treadle_embed(treadle_model* model, const char* const* texts,
                                         size_t count, float* values, size_t capacity,
                                         uint8_t* truncated);
TREADLE_API treadle_status treadle_embed_with_options(treadle_model* model,
                                                      const char* const* texts, size_t count,
                                                      float* values, size_t capacity,
                                                      uint8_t* truncated,
                                                      const treadle_embed_options* options);

typedef struct treadle_rerank_options {
  size_t size;
  const char* prompt_name;
  const char* prompt;
  treadle_progress_callback on_progress;
  void* user_data;
} treadle_rerank_options;
#define TREADLE_RERANK_OPTIONS {sizeof(treadle_rerank_options), NULL, NULL, NULL, NULL}

/* Writes `count` scores; higher is more relevant. */
TREADLE_API treadle_status treadle_rerank(treadle_model* model, const char* query,
                                          const char* const* texts, size_t count, float* scores,
                                          uint8_t* truncated);
TREADLE_API treadle_status treadle_rerank_with_options(treadle_model* model, const char* query,
                                                       const char* const* texts, size_t count,
                                                       float* scores, uint8_t* truncated,
                                                       const treadle_rerank_options* options);

#ifdef __cplusplus
}
#endif

#endif
