// Matrix products, and their plans.
#include "c_api/kernels/plan.h"

using namespace treadle;
using namespace treadle::c_api;

MatmulOptions treadle::c_api::matmul_options(const treadle_tensor* out,
                                             const treadle_matmul_options* given) {
  static_assert(static_cast<int>(Activation::tanh) == TREADLE_ACTIVATION_TANH);
  const auto options = read_options<treadle_matmul_options>(given, TREADLE_MATMUL_OPTIONS);
  return {.out = required(out, "out"),
          .bias = optional(options.bias),
          .activation = static_cast<Activation>(options.activation),
          .alpha = options.alpha,
          .beta = options.beta,
          .tf32 = options.tf32 != 0,
          .constant_weights = options.constant_weights != 0,
          .round_activations = options.round_activations != 0,
          .batch_invariant = options.batch_invariant != 0};
}

treadle_status treadle_matmul(const treadle_tensor* a, const treadle_tensor* b,
                              const treadle_tensor* out, treadle_stream* stream,
                              const treadle_matmul_options* options) {
  return guarded([&] {
    matmul(required(a, "a"), required(b, "b"), stream_of(stream), matmul_options(out, options));
  });
}

treadle_status treadle_linear(const treadle_tensor* x, const treadle_tensor* weight,
                              const treadle_tensor* out, treadle_stream* stream,
                              const treadle_matmul_options* options) {
  return guarded([&] {
    linear(required(x, "x"), required(weight, "weight"), stream_of(stream),
           matmul_options(out, options));
  });
}

treadle_status treadle_gated_linear(const treadle_tensor* x, const treadle_tensor* gate,
                                    const treadle_tensor* up, const treadle_tensor* out,
                                    treadle_stream* stream, const treadle_matmul_options* options) {
  return guarded([&] {
    gated_linear(required(x, "x"), required(gate, "gate"), required(up, "up"), stream_of(stream),
                 matmul_options(out, options));
  });
}

treadle_status treadle_matmul_plan_create(const treadle_tensor* a, const treadle_tensor* b,
                                          const treadle_tensor* out,
                                          const treadle_matmul_options* options,
                                          treadle_plan** plan) {
  return create(plan, [&] {
    return MatmulPlan(required(a, "a"), required(b, "b"), matmul_options(out, options));
  });
}

treadle_status treadle_matmul_plan_run(const treadle_plan* plan, const treadle_tensor* a,
                                       const treadle_tensor* b, const treadle_tensor* out,
                                       treadle_stream* stream,
                                       const treadle_matmul_options* options,
                                       const treadle_tensor* workspace) {
  return guarded([&] {
    plan_of<MatmulPlan>(plan, "matmul")
        .run(required(a, "a"), required(b, "b"), stream_of(stream), matmul_options(out, options),
             workspace_for(*plan, workspace));
  });
}

treadle_status treadle_gated_linear_plan_create(const treadle_tensor* x, const treadle_tensor* gate,
                                                const treadle_tensor* up, const treadle_tensor* out,
                                                const treadle_matmul_options* options,
                                                treadle_plan** plan) {
  return create(plan, [&] {
    return GatedLinearPlan(required(x, "x"), required(gate, "gate"), required(up, "up"),
                           matmul_options(out, options));
  });
}

treadle_status treadle_gated_linear_plan_run(const treadle_plan* plan, const treadle_tensor* x,
                                             const treadle_tensor* gate, const treadle_tensor* up,
                                             const treadle_tensor* out, treadle_stream* stream,
                                             const treadle_matmul_options* options,
                                             const treadle_tensor* workspace) {
  return guarded([&] {
    plan_of<GatedLinearPlan>(plan, "gated_linear")
        .run(required(x, "x"), required(gate, "gate"), required(up, "up"), stream_of(stream),
             matmul_options(out, options), workspace_for(*plan, workspace));
  });
}
