// The operations around attention and the matrix products.
#include "c_api/kernels/handles.h"

using namespace treadle;
using namespace treadle::c_api;

namespace {

NormOptions norm_options(const treadle_tensor* out, const treadle_norm_options* given) {
  const auto options = read_options<treadle_norm_options>(given, TREADLE_NORM_OPTIONS);
  return {.out = required(out, "out"),
          .bias = optional(options.bias),
          .residual = optional(options.residual),
          .sum = optional(options.sum),
          .epsilon = options.epsilon,
          .batch_invariant = options.batch_invariant != 0};
}

PoolOptions pool_options(const treadle_tensor* out, const treadle_pool_options* given) {
  const auto options = read_options<treadle_pool_options>(given, TREADLE_POOL_OPTIONS);
  return {.out = required(out, "out"),
          .pooling = pooling_of(options.pooling),
          .normalize = options.normalize != 0,
          .batch_invariant = options.batch_invariant != 0};
}

SampleOptions sample_options(const treadle_tensor* out, const treadle_sample_options* given) {
  const auto options = read_options<treadle_sample_options>(given, TREADLE_SAMPLE_OPTIONS);
  return {.out = required(out, "out"),
          .logprobs = optional(options.logprobs),
          .temperature = optional(options.temperature),
          .top_k = optional(options.top_k),
          .top_p = optional(options.top_p),
          .min_p = optional(options.min_p),
          .seeds = optional(options.seeds),
          .steps = optional(options.steps),
          .history = optional(options.history),
          .history_starts = optional(options.history_starts),
          .prompt_lengths = optional(options.prompt_lengths),
          .latest = optional(options.latest),
          .repetition_penalty = optional(options.repetition_penalty),
          .presence_penalty = optional(options.presence_penalty),
          .frequency_penalty = optional(options.frequency_penalty),
          .bias_tokens = optional(options.bias_tokens),
          .bias_values = optional(options.bias_values),
          .bias_starts = optional(options.bias_starts),
          .top_tokens = optional(options.top_tokens),
          .top_logprobs = optional(options.top_logprobs),
          .batch_invariant = options.batch_invariant != 0};
}

}  // namespace

GatherOptions treadle::c_api::gather_options(const treadle_tensor* out,
                                             const treadle_gather_options* given) {
  const auto options = read_options<treadle_gather_options>(given, TREADLE_GATHER_OPTIONS);
  return {.out = required(out, "out"), .accumulate = options.accumulate != 0};
}

treadle_status treadle_rms_norm(const treadle_tensor* x, const treadle_tensor* weight,
                                const treadle_tensor* out, treadle_stream* stream,
                                const treadle_norm_options* options) {
  return guarded([&] {
    rms_norm(required(x, "x"), required(weight, "weight"), stream_of(stream),
             norm_options(out, options));
  });
}

treadle_status treadle_layer_norm(const treadle_tensor* x, const treadle_tensor* weight,
                                  const treadle_tensor* out, treadle_stream* stream,
                                  const treadle_norm_options* options) {
  return guarded([&] {
    layer_norm(required(x, "x"), required(weight, "weight"), stream_of(stream),
               norm_options(out, options));
  });
}

treadle_status treadle_gather(const treadle_tensor* table, const treadle_tensor* ids,
                              const treadle_tensor* out, treadle_stream* stream,
                              const treadle_gather_options* options) {
  return guarded([&] {
    gather(required(table, "table"), required(ids, "ids"), stream_of(stream),
           gather_options(out, options));
  });
}

treadle_status treadle_pool(const treadle_tensor* x, const treadle_tensor* starts,
                            const treadle_tensor* out, treadle_stream* stream,
                            const treadle_pool_options* options) {
  return guarded([&] {
    pool(required(x, "x"), required(starts, "starts"), stream_of(stream),
         pool_options(out, options));
  });
}

treadle_status treadle_sample(const treadle_tensor* logits, const treadle_tensor* out,
                              treadle_stream* stream, const treadle_sample_options* options) {
  return guarded(
      [&] { sample(required(logits, "logits"), stream_of(stream), sample_options(out, options)); });
}

treadle_status treadle_append_kv(const treadle_tensor* k, const treadle_tensor* v,
                                 const treadle_tensor* k_pages, const treadle_tensor* v_pages,
                                 const treadle_tensor* slots, treadle_stream* stream,
                                 const treadle_append_options* options) {
  return guarded([&] {
    const auto read = read_options<treadle_append_options>(options, TREADLE_APPEND_OPTIONS);
    AppendOptions converted{.q = optional(read.q),
                            .positions = optional(read.positions),
                            .frequencies = optional(read.frequencies),
                            .rotary_scale = read.rotary_scale,
                            .q_norm = optional(read.q_norm),
                            .k_norm = optional(read.k_norm),
                            .epsilon = read.epsilon,
                            .rotary_dim = unless_minus_one(read.rotary_dim),
                            .interleaved = read.interleaved != 0};
    convert_scales(read, converted);
    append_kv(required(k, "k"), optional(v), required(k_pages, "k_pages"), optional(v_pages),
              required(slots, "slots"), stream_of(stream), converted);
  });
}

treadle_status treadle_rotate(const treadle_tensor* x, const treadle_tensor* positions,
                              const treadle_tensor* frequencies, const treadle_tensor* out,
                              treadle_stream* stream, const treadle_rotate_options* options) {
  return guarded([&] {
    const auto read = read_options<treadle_rotate_options>(options, TREADLE_ROTATE_OPTIONS);
    rotate(required(x, "x"), required(positions, "positions"), required(frequencies, "frequencies"),
           stream_of(stream),
           {.out = required(out, "out"),
            .rotary_dim = unless_minus_one(read.rotary_dim),
            .interleaved = read.interleaved != 0,
            .rotary_scale = read.rotary_scale});
  });
}

treadle_status treadle_gated_delta_rule(const treadle_tensor* q, const treadle_tensor* k,
                                        const treadle_tensor* v, const treadle_tensor* log_decay,
                                        const treadle_tensor* beta, const treadle_tensor* state,
                                        const treadle_tensor* out, treadle_stream* stream,
                                        const treadle_delta_rule_options* options) {
  return guarded([&] {
    const auto read = read_options<treadle_delta_rule_options>(options, TREADLE_DELTA_RULE_OPTIONS);
    gated_delta_rule(required(q, "q"), required(k, "k"), required(v, "v"),
                     required(log_decay, "log_decay"), required(beta, "beta"),
                     required(state, "state"), stream_of(stream),
                     {.out = required(out, "out"),
                      .starts = optional(read.starts),
                      .slots = optional(read.slots),
                      .batch_invariant = read.batch_invariant != 0});
  });
}

treadle_status treadle_causal_conv1d(const treadle_tensor* x, const treadle_tensor* weight,
                                     const treadle_tensor* state, const treadle_tensor* out,
                                     treadle_stream* stream,
                                     const treadle_convolution_options* options) {
  return guarded([&] {
    const auto read =
        read_options<treadle_convolution_options>(options, TREADLE_CONVOLUTION_OPTIONS);
    causal_conv1d(required(x, "x"), required(weight, "weight"), required(state, "state"),
                  stream_of(stream),
                  {.out = required(out, "out"),
                   .starts = optional(read.starts),
                   .slots = optional(read.slots),
                   .bias = optional(read.bias),
                   .activation = static_cast<Activation>(read.activation)});
  });
}
