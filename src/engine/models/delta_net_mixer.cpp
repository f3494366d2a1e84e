// The gated delta net: a short convolution, then a recurrence, then a gated norm.
#include <cmath>

#include "engine/models/mixer.h"
#include "treadle/experimental.h"
#include "treadle/recurrent.h"

namespace treadle::engine {
namespace {

using experimental::elementwise;
using experimental::Function;

class DeltaNet final : public Mixer {
 public:
  DeltaNet(const DeltaNetDescription& net, Weights& weights)
      : net_(net),
        batch_invariant_(weights.batch_invariant()),
        repeats_keys_(net.value_heads > net.key_heads && net.takes_keys_in_turn),
        norm_(net.norm, weights),
        taps_(weights.load(net.name + ".conv1d.weight", {net.channels(), 1, net.taps}).squeeze(1)),
        step_biases_(weights.load_values(weights.read(net.name + ".dt_bias", {net.value_heads}))) {
    std::vector<float> rates = weights.read(net.name + ".A_log", {net.value_heads});
    for (float& rate : rates) {
      rate = -std::exp(rate);
    }
    rates_ = weights.load_values(rates);
  }

  ScratchWidths scratch_widths() const override {
    return {.spare = ScratchWidths::of(net_.by_key_head ? net_.channels() : 0, net_.channels(),
                                       net_.value_width(),
                                       repeats_keys_ ? 2 * net_.value_heads * net_.key_dim : 0),
            .f32 = ScratchWidths::of(net_.value_heads, net_.value_heads)};
  }

  void run(const MixerCall& call) const override {
    Stream& stream = call.stream;
    const CacheInputs& cache = *call.inputs.cache;
    Scratch scratch(call.state.spare, call.tokens());
    const Parts parts = net_.by_key_head ? gather_parts(call, scratch) : find_parts(call);

    Scratch wide(call.state.spare_f32, call.tokens());
    const Tensor beta = wide.take(net_.value_heads);
    const Tensor log_decay = wide.take(net_.value_heads);
    elementwise(parts.b, by_key_head(beta), stream, {.function = Function::sigmoid});
    elementwise(parts.a, by_key_head(log_decay), stream,
                {.shift = step_biases_.reshape({net_.key_heads, -1}),
                 .function = Function::softplus,
                 .factor = rates_.reshape({net_.key_heads, -1})});

    Columns convolved(causal_conv1d(parts.qkv, taps_, call.pages->recent, stream,
                                    {.out = scratch.take(net_.channels()),
                                     .starts = cache.starts,
                                     .slots = cache.state_slots,
                                     .activation = net_.activation}));
    const Tensor both = convolved.take(2 * net_.key_width());
    Columns queries_and_keys(repeats_keys_ ? repeat_heads(both, scratch, stream) : both);
    const std::int64_t heads = repeats_keys_ ? net_.value_heads : net_.key_heads;
    const Tensor q = queries_and_keys.take(heads, net_.key_dim);
    const Tensor k = queries_and_keys.take(heads, net_.key_dim);
    const Tensor v = convolved.take(net_.value_heads, net_.value_dim);
    const Tensor mixed = gated_delta_rule(q, k, v, log_decay, beta, call.pages->recurrent, stream,
                                          {.out = scratch.take(net_.value_heads, net_.value_dim),
                                           .starts = cache.starts,
                                           .slots = cache.state_slots,
                                           .batch_invariant = batch_invariant_});
    norm_.run(mixed, mixed, stream);
    elementwise(parts.z, by_key_head(call.out), stream,
                {.function = Function::silu, .factor = by_key_head(mixed)});
  }

 private:
  /// Of the first product's result. All but the first are by_key_head().
  struct Parts {
    Tensor qkv;
    Tensor z;
    Tensor b;
    Tensor a;
  };

  /// [tokens, key_heads, the rest]: a view that both orders of the product's columns allow.
  Tensor by_key_head(const Tensor& rows) const {
    return rows.reshape({rows.size(0), net_.key_heads, -1});
  }

  /// Gives each value head a query and a key of its own.
  Tensor repeat_heads(const Tensor& queries_and_keys, Scratch& scratch, Stream& stream) const {
    const std::int64_t tokens = queries_and_keys.size(0);
    Tensor repeated = scratch.take(2 * net_.value_heads * net_.key_dim);
    copy(queries_and_keys.reshape({tokens, 2, 1, -1}),
         repeated.reshape({tokens, 2, -1, net_.key_width()}), stream);
    return repeated;
  }

  Parts find_parts(const MixerCall& call) const {
    Columns columns(call.projected);
    return {.qkv = columns.take(net_.channels()),
            .z = by_key_head(columns.take(net_.value_width())),
            .b = by_key_head(columns.take(net_.value_heads)),
            .a = by_key_head(columns.take(net_.value_heads))};
  }

  Parts gather_parts(const MixerCall& call, Scratch& scratch) const {
    const std::int64_t tokens = call.tokens();
    const std::int64_t members = net_.value_heads / net_.key_heads;
    Columns columns(call.projected);
    Columns wide(by_key_head(columns.take(net_.channels() + net_.value_width())));
    Columns narrow(by_key_head(columns.take(2 * net_.value_heads)));
    const Tensor qkv = scratch.take(net_.channels());
    Columns targets(qkv);
    copy(wide.take(2 * net_.key_dim).reshape({tokens, net_.key_heads, 2, -1}).transpose(1, 2),
         targets.take(2 * net_.key_width()).reshape({tokens, 2, net_.key_heads, -1}), call.stream);
    copy(wide.take(members * net_.value_dim), by_key_head(targets.take(net_.value_width())),
         call.stream);
    return {.qkv = qkv,
            .z = wide.take(members * net_.value_dim),
            .b = narrow.take(members),
            .a = narrow.take(members)};
  }

  DeltaNetDescription net_;
  bool batch_invariant_;
  bool repeats_keys_;
  Norm norm_;
  Tensor taps_;
  /// log_decay = rates * softplus(a + step_biases).
  Tensor step_biases_;
  Tensor rates_;
};

}  // namespace

std::shared_ptr<const Mixer> load_delta_net(const DeltaNetDescription& net, Weights& weights) {
  return std::make_shared<DeltaNet>(net, weights);
}

}  // namespace treadle::engine
