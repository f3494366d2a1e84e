#include "engine/models/heads.h"

#include "treadle/experimental.h"
#include "treadle/layers.h"

namespace treadle::engine {
namespace {

LinearDescription stored_unembedding(const ModelDescription& model, const Weights& weights) {
  LinearDescription unembedding = *model.unembedding;
  std::string& name = unembedding.parts.front().name;
  if (model.tied_embeddings && !weights.contains(name)) {
    name = model.input.tokens.name;
  }
  return unembedding;
}

}  // namespace

LogitsHead::LogitsHead(const ModelDescription& model, Weights& weights)
    : unembedding_(stored_unembedding(model, weights), weights), cap_(model.logit_cap) {}

void LogitsHead::run(const LinearInput& states, const Tensor& logits, Stream& stream) const {
  unembedding_.run(states, logits, stream);
  if (cap_ != 0) {
    experimental::elementwise(
        logits, logits, stream,
        {.input_scale = 1 / cap_, .function = experimental::Function::tanh, .scale = cap_});
  }
}

void PoolingHead::add_layer(const DenseDescription& dense, Weights& weights) {
  layers_.push_back({Linear(dense.linear, weights), dense.activation, Norm(dense.norm, weights)});
}

std::vector<Tensor> PoolingHead::make_state(std::int64_t max_sequences, Device device) const {
  std::vector<Tensor> state{Tensor::empty({parts() * max_sequences, hidden_}, DType::f32, device)};
  for (const Layer& layer : layers_) {
    state.push_back(Tensor::empty({max_sequences, layer.linear.rows()}, DType::f32, device));
  }
  return state;
}

Tensor PoolingHead::run(const LinearInput& states, const Tensor& starts, Pooling pooling,
                        const std::vector<Tensor>& state, Stream& stream) const {
  // A prefix is pooled as a sequence of its own, and its row is dropped.
  const std::int64_t pooled = starts.size(0) - 1;
  Tensor rows = pool(states.resolve(stream), starts, stream,
                     {.out = state[0].slice(0, 0, pooled),
                      .pooling = pooling,
                      .batch_invariant = batch_invariant_})
                    .slice(0, parts() - 1, pooled, parts());
  for (std::size_t index = 0; index < layers_.size(); ++index) {
    const Tensor out = state[index + 1].slice(0, 0, rows.size(0));
    layers_[index].linear.run({rows}, out, stream, layers_[index].activation);
    rows = layers_[index].norm ? layers_[index].norm.run(out, out, stream) : out;
  }
  return rows;
}

}  // namespace treadle::engine
