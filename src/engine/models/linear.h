// Norms, tables and products with their weights on a device. Only these know how a weight is held.
#pragma once

#include <cstdint>
#include <vector>

#include "engine/models/description.h"
#include "engine/models/weights.h"

namespace treadle::engine {

struct Norm {
  Norm(const NormDescription& description, Weights& weights);

  /// Whether there is a norm to run.
  explicit operator bool() const { return kind != NormKind::none; }
  /// `out` may be `x`.
  Tensor run(const Tensor& x, const Tensor& out, Stream& stream) const;

  NormKind kind;
  Tensor weight;
  Tensor bias;
  float epsilon;
  bool batch_invariant;
};

/// Rows that may have a norm still to be applied, so that a product can apply it in its own kernel.
struct LinearInput {
  /// The rows after their norm.
  Tensor resolve(Stream& stream) const { return norm ? norm->run(rows, scratch, stream) : rows; }

  Tensor rows;
  const Norm* norm = nullptr;
  /// With a norm: where its result goes if it runs on its own.
  Tensor scratch;
  /// Whether `rows` is the storage of experimental::RoundedRows: see Linear::run_gated().
  bool is_rounded = false;
};

/// Rows that are looked up by id.
class Table {
 public:
  Table(const TableDescription& description, std::int64_t width, Weights& weights)
      : rows_(weights.load_table(description, width)) {}

  void gather(const Tensor& ids, Stream& stream, const GatherOptions& options) const;

 private:
  Matrix rows_;
};

class Linear {
 public:
  /// The parts become one product, unless that would copy weights that can be used where they are.
  /// Quantised parts become one as far as their formats agree.
  Linear(const LinearDescription& description, Weights& weights);
  /// For a gate or its `up` without biases, of which `partner` is the other. One kernel reads both,
  /// and takes two quantised weights or none: so if only one is quantised, both take the
  /// activations' type.
  Linear(const LinearDescription& description, const LinearDescription& partner, Weights& weights);

  /// The width of the result.
  std::int64_t rows() const { return rows_; }

  /// out = activation(x @ weight^T + bias).
  void run(const LinearInput& x, const Tensor& out, Stream& stream,
           Activation activation = Activation::none) const;
  /// sum += x @ weight^T + bias.
  void add_to(const LinearInput& x, const Tensor& sum, Stream& stream) const;
  /// out = activation(x @ gate^T) * (x @ weight^T). See FeedForwardDescription::gate. The result
  /// is for `next` alone: where it would round `out`, it may get it rounded.
  LinearInput run_gated(const LinearInput& x, const Linear& gate, const Tensor& out,
                        const Linear& next, Stream& stream, Activation activation) const;

 private:
  struct Product {
    Matrix weight;
    Tensor bias;
    bool rounds_activations = false;
  };

  /// The weight, if there is only one, which is quantised and lets activations be rounded.
  const QuantizedWeight* rounding_weight() const;
  /// out = activation(x @ weight^T + bias + beta * out).
  void multiply(const LinearInput& x, const Tensor& out, Activation activation, float beta,
                Stream& stream) const;

  std::int64_t rows_;
  float scale_ = 1.0F;
  bool batch_invariant_;
  std::vector<Product> products_;
};

}  // namespace treadle::engine
