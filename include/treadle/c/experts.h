/* Mixtures of experts: see treadle/experts.h, and treadle/treadle.h for the conventions. */
#ifndef TREADLE_C_EXPERTS_H
#define TREADLE_C_EXPERTS_H

#include "treadle/c/quantized.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef int32_t treadle_scoring;
enum { TREADLE_SCORING_SOFTMAX = 0, TREADLE_SCORING_SIGMOID = 1 };

typedef struct treadle_route_options {
  size_t size;
  treadle_scoring scoring;
  int32_t renormalize;
  float scale;
  const treadle_tensor* selection_bias;
  int64_t groups;
  int64_t top_groups;
} treadle_route_options;
#define TREADLE_ROUTE_OPTIONS \
  {sizeof(treadle_route_options), TREADLE_SCORING_SOFTMAX, 1, 1.0F, NULL, 1, 0}

TREADLE_API treadle_status treadle_route(const treadle_tensor* logits, int64_t top_k,
                                         const treadle_tensor* ids, const treadle_tensor* weights,
                                         treadle_stream* stream,
                                         const treadle_route_options* options);

/* A copy of `count` weights [n, k] as one of [count, n, k]. */
TREADLE_API treadle_status
treadle_quantized_weight_stack(const treadle_quantized_weight* const* matrices, size_t count,
                               treadle_stream* stream, treadle_quantized_weight** weight);

/* A matrix for each expert. It shares the memory of what it was made from, and keeps that alive. */

typedef struct treadle_expert_weights treadle_expert_weights;

TREADLE_API treadle_status treadle_expert_weights_create(const treadle_tensor* stacked,
                                                         treadle_expert_weights** weights);
TREADLE_API treadle_status treadle_expert_weights_from_quantized(
    const treadle_quantized_weight* stacked, treadle_expert_weights** weights);
TREADLE_API treadle_status treadle_expert_weights_from_list(const treadle_tensor* const* matrices,
                                                            size_t count,
                                                            treadle_expert_weights** weights);
TREADLE_API void treadle_expert_weights_free(treadle_expert_weights* weights);

typedef struct treadle_experts_options {
  size_t size;
  int32_t accumulate;
  treadle_activation activation;
  float limit;
  float swish_beta;
  float up_offset;
  int32_t round_activations;
  int32_t constant_weights;
  const treadle_tensor* gate_bias;
  const treadle_tensor* up_bias;
  const treadle_tensor* down_bias;
  const treadle_expert_weights* shared_gate;
  const treadle_expert_weights* shared_up;
  const treadle_expert_weights* shared_down;
  const treadle_tensor* shared_logits;
  int64_t batch_invariant;
} treadle_experts_options;
/* clang-format off */
#define TREADLE_EXPERTS_OPTIONS \
  {sizeof(treadle_experts_options), 0, TREADLE_ACTIVATION_SILU, 0.0F, 1.0F, 0.0F, 0, 0, \
   NULL, NULL, NULL, NULL, NULL, NULL, NULL, 0}
/* clang-format on */

TREADLE_API treadle_status treadle_experts(
    const treadle_tensor* x, const treadle_expert_weights* gate, const treadle_expert_weights* up,
    const treadle_expert_weights* down, const treadle_tensor* ids, const treadle_tensor* weights,
    const treadle_tensor* out, treadle_stream* stream, const treadle_experts_options* options);

typedef struct treadle_grouped_linear_options {
  size_t size;
  int32_t round_activations;
  int32_t constant_weights;
  const treadle_tensor* bias;
  int64_t batch_invariant;
} treadle_grouped_linear_options;
#define TREADLE_GROUPED_LINEAR_OPTIONS {sizeof(treadle_grouped_linear_options), 0, 0, NULL, 0}

TREADLE_API treadle_status treadle_grouped_linear(const treadle_tensor* x,
                                                  const treadle_expert_weights* weight,
                                                  const treadle_tensor* starts,
                                                  const treadle_tensor* out, treadle_stream* stream,
                                                  const treadle_grouped_linear_options* options);

/* Their plans */

TREADLE_API treadle_status treadle_route_plan_create(const treadle_tensor* logits, int64_t top_k,
                                                     const treadle_tensor* ids,
                                                     const treadle_tensor* weights,
                                                     const treadle_route_options* options,
                                                     treadle_plan** plan);
TREADLE_API treadle_status treadle_route_plan_run(
    const treadle_plan* plan, const treadle_tensor* logits, int64_t top_k,
    const treadle_tensor* ids, const treadle_tensor* weights, treadle_stream* stream,
    const treadle_route_options* options, const treadle_tensor* workspace);

TREADLE_API treadle_status treadle_experts_plan_create(
    const treadle_tensor* x, const treadle_expert_weights* gate, const treadle_expert_weights* up,
    const treadle_expert_weights* down, const treadle_tensor* ids, const treadle_tensor* weights,
    const treadle_tensor* out, const treadle_experts_options* options, treadle_plan** plan);
TREADLE_API treadle_status treadle_experts_plan_run(
    const treadle_plan* plan, const treadle_tensor* x, const treadle_expert_weights* gate,
    const treadle_expert_weights* up, const treadle_expert_weights* down, const treadle_tensor* ids,
    const treadle_tensor* weights, const treadle_tensor* out, treadle_stream* stream,
    const treadle_experts_options* options, const treadle_tensor* workspace);

TREADLE_API treadle_status treadle_grouped_linear_plan_create(
    const treadle_tensor* x, const treadle_expert_weights* weight, const treadle_tensor* starts,
    const treadle_tensor* out, const treadle_grouped_linear_options* options, treadle_plan** plan);
TREADLE_API treadle_status treadle_grouped_linear_plan_run(
    const treadle_plan* plan, const treadle_tensor* x, const treadle_expert_weights* weight,
    const treadle_tensor* starts, const treadle_tensor* out, treadle_stream* stream,
    const treadle_grouped_linear_options* options, const treadle_tensor* workspace);

#ifdef __cplusplus
}
#endif

#endif
