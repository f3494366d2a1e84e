/* The operations on tensors, and their plans. treadle/treadle.h has the conventions. */
#ifndef TREADLE_C_OPERATIONS_H
#define TREADLE_C_OPERATIONS_H

#include <math.h>

#include "treadle/c/runtime.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Matrix products: see matmul.h */

typedef int32_t treadle_activation;
enum {
  TREADLE_ACTIVATION_NONE = 0,
  TREADLE_ACTIVATION_RELU = 1,
  TREADLE_ACTIVATION_GELU = 2,
  TREADLE_ACTIVATION_GELU_TANH = 3,
  TREADLE_ACTIVATION_SILU = 4,
  TREADLE_ACTIVATION_TANH = 5
};

typedef struct treadle_matmul_options {
  size_t size;
  treadle_activation activation;
  float alpha;
  float beta;
  int32_t tf32;
  int32_t constant_weights;
  const treadle_tensor* bias;
  int64_t round_activations;
  int64_t batch_invariant;
} treadle_matmul_options;
#define TREADLE_MATMUL_OPTIONS \
  {sizeof(treadle_matmul_options), TREADLE_ACTIVATION_NONE, 1.0F, 0.0F, 0, 0, NULL, 0, 0}

TREADLE_API treadle_status treadle_matmul(const treadle_tensor* a, const treadle_tensor* b,
                                          const treadle_tensor* out, treadle_stream* stream,
                                          const treadle_matmul_options* options);
TREADLE_API treadle_status treadle_linear(const treadle_tensor* x, const treadle_tensor* weight,
                                          const treadle_tensor* out, treadle_stream* stream,
                                          const treadle_matmul_options* options);
TREADLE_API treadle_status treadle_gated_linear(const treadle_tensor* x, const treadle_tensor* gate,
                                                const treadle_tensor* up, const treadle_tensor* out,
                                                treadle_stream* stream,
                                                const treadle_matmul_options* options);

/* Attention: see attention.h. A scale of NaN is head_dim^-0.5; a window or bound of -1 is none. */

typedef struct treadle_attention_options {
  size_t size;
  int32_t causal;
  float scale;
  float softcap;
  int64_t window_left;
  int64_t window_right;
  int64_t max_q_len;
  int64_t max_kv_len;
  const treadle_tensor* lse;
  const treadle_tensor* mask;
  const treadle_tensor* q_starts;
  const treadle_tensor* kv_starts;
  const treadle_tensor* sinks;
  const treadle_tensor* alibi_slopes;
  const treadle_tensor* relative_bias;
  int64_t batch_invariant;
} treadle_attention_options;
/* clang-format off */
#define TREADLE_ATTENTION_OPTIONS \
  {sizeof(treadle_attention_options), 0, NAN, 0.0F, -1, -1, -1, -1, NULL, NULL, NULL, NULL, \
   NULL, NULL, NULL, 0}
/* clang-format on */

/* Dense, or packed if the options have starts. */
TREADLE_API treadle_status treadle_attention(const treadle_tensor* q, const treadle_tensor* k,
                                             const treadle_tensor* v, const treadle_tensor* out,
                                             treadle_stream* stream,
                                             const treadle_attention_options* options);

/* Either `k_pages` and `v_pages`, or `pool_count` pools and a `pool_index`. */
typedef struct treadle_paged_kv {
  size_t size;
  const treadle_tensor* k_pages;
  const treadle_tensor* v_pages;
  const treadle_tensor* page_table;
  const treadle_tensor* kv_lens;
  size_t pool_count;
  const treadle_tensor* const* k_pools;
  const treadle_tensor* const* v_pools;
  const treadle_tensor* pool_index;
} treadle_paged_kv;
#define TREADLE_PAGED_KV {sizeof(treadle_paged_kv), NULL, NULL, NULL, NULL, 0, NULL, NULL, NULL}

/* Causal by default. */
typedef struct treadle_paged_attention_options {
  size_t size;
  int32_t causal;
  float scale;
  float softcap;
  int64_t window_left;
  int64_t window_right;
  int64_t max_q_len;
  int64_t max_kv_len;
  const treadle_tensor* lse;
  const treadle_tensor* q_starts;
  const treadle_tensor* sinks;
  const treadle_tensor* alibi_slopes;
  const treadle_tensor* relative_bias;
  /* For e4m3 pools: a number, or in its place one for each K/V head. */
  float k_scale;
  float v_scale;
  const treadle_tensor* k_scales;
  const treadle_tensor* v_scales;
  const treadle_tensor* tree_mask;
  int64_t shared_prefixes;
  int64_t batch_invariant;
} treadle_paged_attention_options;
/* clang-format off */
#define TREADLE_PAGED_ATTENTION_OPTIONS \
  {sizeof(treadle_paged_attention_options), 1, NAN, 0.0F, -1, -1, -1, -1, NULL, NULL, NULL, \
   NULL, NULL, 1.0F, 1.0F, NULL, NULL, NULL, 0, 0}
/* clang-format on */

TREADLE_API treadle_status treadle_paged_attention(const treadle_tensor* q,
                                                   const treadle_paged_kv* kv,
                                                   const treadle_tensor* out,
                                                   treadle_stream* stream,
                                                   const treadle_paged_attention_options* options);

typedef struct treadle_encoder_attention_options {
  size_t size;
  double theta;
  double ntk_factor;
  float scale;
  int64_t max_len;
  size_t frequency_count;
  const float* frequencies; /* In host memory. */
  const treadle_tensor* lse;
  const treadle_tensor* starts;
  int32_t rotary_dim; /* -1 for the whole head. */
  int32_t interleaved;
  const treadle_tensor* sinks;
  const treadle_tensor* alibi_slopes;
  const treadle_tensor* relative_bias;
  int64_t batch_invariant;
} treadle_encoder_attention_options;
/* clang-format off */
#define TREADLE_ENCODER_ATTENTION_OPTIONS \
  {sizeof(treadle_encoder_attention_options), 10000.0, 1.0, NAN, -1, 0, NULL, NULL, NULL, -1, \
   0, NULL, NULL, NULL, 0}
/* clang-format on */

TREADLE_API treadle_status
treadle_encoder_attention(const treadle_tensor* qkv, const treadle_tensor* out,
                          treadle_stream* stream, const treadle_encoder_attention_options* options);

/* Merges `count` parts. `lse` may be null. */
TREADLE_API treadle_status treadle_merge_attention(const treadle_tensor* const* outs,
                                                   const treadle_tensor* const* lses, size_t count,
                                                   const treadle_tensor* out,
                                                   const treadle_tensor* lse,
                                                   treadle_stream* stream);

/* Mixers with a state: see recurrent.h */

typedef struct treadle_delta_rule_options {
  size_t size;
  const treadle_tensor* starts;
  const treadle_tensor* slots;
  int64_t batch_invariant;
} treadle_delta_rule_options;
#define TREADLE_DELTA_RULE_OPTIONS {sizeof(treadle_delta_rule_options), NULL, NULL, 0}

TREADLE_API treadle_status treadle_gated_delta_rule(
    const treadle_tensor* q, const treadle_tensor* k, const treadle_tensor* v,
    const treadle_tensor* log_decay, const treadle_tensor* beta, const treadle_tensor* state,
    const treadle_tensor* out, treadle_stream* stream, const treadle_delta_rule_options* options);

typedef struct treadle_convolution_options {
  size_t size;
  treadle_activation activation;
  const treadle_tensor* starts;
  const treadle_tensor* slots;
  const treadle_tensor* bias;
} treadle_convolution_options;
#define TREADLE_CONVOLUTION_OPTIONS \
  {sizeof(treadle_convolution_options), TREADLE_ACTIVATION_NONE, NULL, NULL, NULL}

TREADLE_API treadle_status treadle_causal_conv1d(const treadle_tensor* x,
                                                 const treadle_tensor* weight,
                                                 const treadle_tensor* state,
                                                 const treadle_tensor* out, treadle_stream* stream,
                                                 const treadle_convolution_options* options);

/* The other operations of a layer: see layers.h. A rotary_dim of -1 is the whole head. */

typedef struct treadle_rotate_options {
  size_t size;
  int64_t rotary_dim;
  int32_t interleaved;
  float rotary_scale;
} treadle_rotate_options;
#define TREADLE_ROTATE_OPTIONS {sizeof(treadle_rotate_options), -1, 0, 1.0F}

TREADLE_API treadle_status treadle_rotate(const treadle_tensor* x, const treadle_tensor* positions,
                                          const treadle_tensor* frequencies,
                                          const treadle_tensor* out, treadle_stream* stream,
                                          const treadle_rotate_options* options);

typedef struct treadle_append_options {
  size_t size;
  float rotary_scale;
  float epsilon;
  const treadle_tensor* q;
  const treadle_tensor* positions;
  const treadle_tensor* frequencies;
  const treadle_tensor* q_norm;
  const treadle_tensor* k_norm;
  int32_t rotary_dim;
  int32_t interleaved;
  /* For e4m3 pools: a number, or in its place one for each K/V head. */
  float k_scale;
  float v_scale;
  const treadle_tensor* k_scales;
  const treadle_tensor* v_scales;
} treadle_append_options;
/* clang-format off */
#define TREADLE_APPEND_OPTIONS \
  {sizeof(treadle_append_options), 1.0F, 1e-6F, NULL, NULL, NULL, NULL, NULL, -1, 0, 1.0F, \
   1.0F, NULL, NULL}
/* clang-format on */

/* `v` and `v_pages` may both be null. */
TREADLE_API treadle_status treadle_append_kv(const treadle_tensor* k, const treadle_tensor* v,
                                             const treadle_tensor* k_pages,
                                             const treadle_tensor* v_pages,
                                             const treadle_tensor* slots, treadle_stream* stream,
                                             const treadle_append_options* options);

typedef struct treadle_norm_options {
  size_t size;
  float epsilon;
  const treadle_tensor* bias;
  const treadle_tensor* residual;
  const treadle_tensor* sum;
  int64_t batch_invariant;
} treadle_norm_options;
#define TREADLE_NORM_OPTIONS {sizeof(treadle_norm_options), 1e-5F, NULL, NULL, NULL, 0}

TREADLE_API treadle_status treadle_rms_norm(const treadle_tensor* x, const treadle_tensor* weight,
                                            const treadle_tensor* out, treadle_stream* stream,
                                            const treadle_norm_options* options);
TREADLE_API treadle_status treadle_layer_norm(const treadle_tensor* x, const treadle_tensor* weight,
                                              const treadle_tensor* out, treadle_stream* stream,
                                              const treadle_norm_options* options);

typedef struct treadle_gather_options {
  size_t size;
  int64_t accumulate;
} treadle_gather_options;
#define TREADLE_GATHER_OPTIONS {sizeof(treadle_gather_options), 0}

TREADLE_API treadle_status treadle_gather(const treadle_tensor* table, const treadle_tensor* ids,
                                          const treadle_tensor* out, treadle_stream* stream,
                                          const treadle_gather_options* options);

typedef int32_t treadle_pooling;
enum {
  TREADLE_POOLING_AUTO = -1, /* For treadle_embed_options alone. */
  TREADLE_POOLING_MEAN = 0,
  TREADLE_POOLING_FIRST = 1,
  TREADLE_POOLING_LAST = 2,
  TREADLE_POOLING_MAX = 3
};

typedef struct treadle_pool_options {
  size_t size;
  treadle_pooling pooling;
  int32_t normalize;
  int64_t batch_invariant;
} treadle_pool_options;
#define TREADLE_POOL_OPTIONS {sizeof(treadle_pool_options), TREADLE_POOLING_MEAN, 0, 0}

TREADLE_API treadle_status treadle_pool(const treadle_tensor* x, const treadle_tensor* starts,
                                        const treadle_tensor* out, treadle_stream* stream,
                                        const treadle_pool_options* options);

typedef struct treadle_sample_options {
  size_t size;
  const treadle_tensor* logprobs;
  const treadle_tensor* temperature;
  const treadle_tensor* top_k;
  const treadle_tensor* top_p;
  const treadle_tensor* min_p;
  const treadle_tensor* seeds;
  const treadle_tensor* steps;
  const treadle_tensor* history;
  const treadle_tensor* history_starts;
  const treadle_tensor* prompt_lengths;
  const treadle_tensor* latest;
  const treadle_tensor* repetition_penalty;
  const treadle_tensor* presence_penalty;
  const treadle_tensor* frequency_penalty;
  const treadle_tensor* bias_tokens;
  const treadle_tensor* bias_values;
  const treadle_tensor* bias_starts;
  const treadle_tensor* top_tokens;
  const treadle_tensor* top_logprobs;
  int64_t batch_invariant;
} treadle_sample_options;
/* clang-format off */
#define TREADLE_SAMPLE_OPTIONS \
  {sizeof(treadle_sample_options), NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, \
   NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 0}
/* clang-format on */

TREADLE_API treadle_status treadle_sample(const treadle_tensor* logits, const treadle_tensor* out,
                                          treadle_stream* stream,
                                          const treadle_sample_options* options);

/* Plans: see plan.h. A plan is made from the arguments of a call, and then runs any call with the
 * same options, dtypes, shapes and strides. `workspace` is null for the stream's own, or a
 * contiguous tensor of at least the plan's bytes, which starts where its memory does. */

typedef struct treadle_plan treadle_plan;

TREADLE_API treadle_status treadle_matmul_plan_create(const treadle_tensor* a,
                                                      const treadle_tensor* b,
                                                      const treadle_tensor* out,
                                                      const treadle_matmul_options* options,
                                                      treadle_plan** plan);
TREADLE_API treadle_status treadle_matmul_plan_run(const treadle_plan* plan,
                                                   const treadle_tensor* a, const treadle_tensor* b,
                                                   const treadle_tensor* out,
                                                   treadle_stream* stream,
                                                   const treadle_matmul_options* options,
                                                   const treadle_tensor* workspace);

TREADLE_API treadle_status treadle_gated_linear_plan_create(
    const treadle_tensor* x, const treadle_tensor* gate, const treadle_tensor* up,
    const treadle_tensor* out, const treadle_matmul_options* options, treadle_plan** plan);
TREADLE_API treadle_status treadle_gated_linear_plan_run(
    const treadle_plan* plan, const treadle_tensor* x, const treadle_tensor* gate,
    const treadle_tensor* up, const treadle_tensor* out, treadle_stream* stream,
    const treadle_matmul_options* options, const treadle_tensor* workspace);

TREADLE_API treadle_status treadle_attention_plan_create(
    const treadle_tensor* q, const treadle_tensor* k, const treadle_tensor* v,
    const treadle_tensor* out, const treadle_attention_options* options, treadle_plan** plan);
TREADLE_API treadle_status treadle_attention_plan_run(
    const treadle_plan* plan, const treadle_tensor* q, const treadle_tensor* k,
    const treadle_tensor* v, const treadle_tensor* out, treadle_stream* stream,
    const treadle_attention_options* options, const treadle_tensor* workspace);

TREADLE_API treadle_status treadle_paged_attention_plan_create(
    const treadle_tensor* q, const treadle_paged_kv* kv, const treadle_tensor* out,
    const treadle_paged_attention_options* options, treadle_plan** plan);
TREADLE_API treadle_status treadle_paged_attention_plan_run(
    const treadle_plan* plan, const treadle_tensor* q, const treadle_paged_kv* kv,
    const treadle_tensor* out, treadle_stream* stream,
    const treadle_paged_attention_options* options, const treadle_tensor* workspace);

TREADLE_API treadle_status treadle_encoder_attention_plan_create(
    const treadle_tensor* qkv, const treadle_tensor* out,
    const treadle_encoder_attention_options* options, treadle_plan** plan);
TREADLE_API treadle_status treadle_encoder_attention_plan_run(
    const treadle_plan* plan, const treadle_tensor* qkv, const treadle_tensor* out,
    treadle_stream* stream, const treadle_encoder_attention_options* options,
    const treadle_tensor* workspace);

/* 0 for a null plan. */
TREADLE_API int64_t treadle_plan_workspace_bytes(const treadle_plan* plan);
TREADLE_API treadle_status treadle_plan_launches(const treadle_plan* plan,
                                                 treadle_launch_callback on_launch,
                                                 void* user_data);
TREADLE_API void treadle_plan_free(treadle_plan* plan);

#ifdef __cplusplus
}
#endif

#endif
