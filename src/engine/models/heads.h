// What turns the backbone's last states into results: logits, or an embedding or score.
//
// Heads are immutable, so several threads may record their calls at once.
#pragma once

#include <cstdint>
#include <vector>

#include "engine/models/description.h"
#include "engine/models/linear.h"
#include "treadle/pooling.h"

namespace treadle::engine {

/// For generation: a row of logits for each token.
class LogitsHead {
 public:
  LogitsHead(const ModelDescription& model, Weights& weights);

  std::int64_t vocabulary() const { return unembedding_.rows(); }
  /// `logits` is f32, [tokens, vocabulary].
  void run(const LinearInput& states, const Tensor& logits, Stream& stream) const;

 private:
  Linear unembedding_;
  float cap_;
};

/// For embedding and reranking: pools each sequence into a row, and passes that through products.
class PoolingHead {
 public:
  explicit PoolingHead(std::int64_t hidden, bool skips_prefixes = false,
                       bool batch_invariant = false)
      : hidden_(hidden), skips_prefixes_(skips_prefixes), batch_invariant_(batch_invariant) {}

  void add_layer(const DenseDescription& dense, Weights& weights);
  /// Whether each sequence has two entries in `starts`: where it starts, and where its pooling
  /// does.
  bool skips_prefixes() const { return skips_prefixes_; }
  /// Of the result.
  std::int64_t width() const { return layers_.empty() ? hidden_ : layers_.back().linear.rows(); }

  /// The memory that run() works in: f32 matrices for the pooled rows and each product's result.
  std::vector<Tensor> make_state(std::int64_t max_sequences, Device device) const;
  /// Gives an f32 row for each sequence that `starts` bounds.
  Tensor run(const LinearInput& states, const Tensor& starts, Pooling pooling,
             const std::vector<Tensor>& state, Stream& stream) const;

 private:
  struct Layer {
    Linear linear;
    Activation activation;
    Norm norm;
  };

  std::int64_t parts() const { return skips_prefixes_ ? 2 : 1; }

  std::int64_t hidden_;
  bool skips_prefixes_;
  bool batch_invariant_;
  std::vector<Layer> layers_;
};

}  // namespace treadle::engine
