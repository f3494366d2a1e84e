#include "engine/models/linear.h"

#include <algorithm>

#include "treadle/experimental.h"
#include "treadle/layers.h"
#include "treadle/matmul.h"

namespace treadle::engine {
namespace {

bool has_fusable_norm(const LinearInput& x) {
  return x.norm != nullptr && x.norm->kind == NormKind::rms;
}

bool can_stack(const LinearDescription& linear) {
  const auto is_whole = [](const auto& part) { return part.rows == part.stored_rows; };
  return linear.parts.size() > 1 && std::ranges::all_of(linear.parts, is_whole);
}

bool can_use_in_place(const LinearDescription& linear, const Weights& weights) {
  const LinearDescription::Part& first = linear.parts.front();
  return weights.can_use_in_place(first.name + ".weight", {first.rows, linear.columns});
}

}  // namespace

Norm::Norm(const NormDescription& description, Weights& weights)
    : kind(description.kind),
      epsilon(description.epsilon),
      batch_invariant(weights.batch_invariant()) {
  if (kind == NormKind::none) {
    return;
  }
  const Dims shape{description.width};
  if (description.name.empty()) {
    weight = weights.load_values(std::vector<float>(description.width, 1.0F));
  } else if (description.weight_offset != 0) {
    std::vector<float> values = weights.read(description.name + ".weight", shape);
    for (float& value : values) {
      value += description.weight_offset;
    }
    weight = weights.load_values(values);
  } else {
    weight = weights.load(description.name + ".weight", shape);
  }
  if (description.bias) {
    bias = weights.load(description.name + ".bias", shape);
  }
}

Tensor Norm::run(const Tensor& x, const Tensor& out, Stream& stream) const {
  const NormOptions options{
      .out = out, .bias = bias, .epsilon = epsilon, .batch_invariant = batch_invariant};
  return kind == NormKind::rms ? rms_norm(x, weight, stream, options)
                               : layer_norm(x, weight, stream, options);
}

void Table::gather(const Tensor& ids, Stream& stream, const GatherOptions& options) const {
  std::visit([&](const auto& rows) { treadle::gather(rows, ids, stream, options); }, rows_);
}

Linear::Linear(const LinearDescription& description, Weights& weights)
    : rows_(description.rows()),
      scale_(description.scale),
      batch_invariant_(weights.batch_invariant()) {
  const auto& parts = description.parts;
  const std::int64_t columns = description.columns;
  const bool has_bias = description.bias;
  const auto quantized = std::ranges::count_if(
      parts, [&](const auto& part) { return weights.is_quantized(part.name); });
  if (quantized == 0 && can_stack(description) && !can_use_in_place(description, weights)) {
    products_.push_back({weights.load_stacked(parts, ".weight", {columns}),
                         has_bias ? weights.load_stacked(parts, ".bias", {}) : Tensor()});
  } else if (quantized == std::ssize(parts) && can_stack(description)) {
    const Tensor bias = has_bias ? weights.load_stacked(parts, ".bias", {}) : Tensor();
    std::int64_t row = 0;
    for (const QuantizedWeight& weight : weights.load_quantized(parts, columns)) {
      const std::int64_t end = row + weight.shape()[0];
      products_.push_back({weight, has_bias ? bias.slice(0, row, end) : Tensor()});
      row = end;
    }
  } else {
    for (const LinearDescription::Part& part : parts) {
      products_.push_back({weights.load_matrix(part, columns),
                           has_bias ? weights.load(part.name + ".bias", {part.stored_rows})
                                          .slice(0, part.first_row, part.first_row + part.rows)
                                    : Tensor()});
    }
  }
  for (Product& product : products_) {
    product.rounds_activations = weights.rounds_activations(product.weight);
    if (product.bias && scale_ != 1.0F) {
      product.bias = weights.scale(product.bias, scale_);
    }
  }
}

Linear::Linear(const LinearDescription& description, const LinearDescription& partner,
               Weights& weights)
    : rows_(description.rows()), batch_invariant_(weights.batch_invariant()) {
  const LinearDescription::Part& part = description.parts.front();
  if (weights.is_quantized(part.name) != weights.is_quantized(partner.parts.front().name)) {
    products_.push_back({weights.load_widened(part, description.columns), {}});
  } else {
    products_.push_back({weights.load_matrix(part, description.columns), {}});
  }
  products_.front().rounds_activations = weights.rounds_activations(products_.front().weight);
}

void Linear::run(const LinearInput& x, const Tensor& out, Stream& stream,
                 Activation activation) const {
  multiply(x, out, activation, 0.0F, stream);
}

void Linear::add_to(const LinearInput& x, const Tensor& sum, Stream& stream) const {
  multiply(x, sum, Activation::none, 1.0F, stream);
}

const QuantizedWeight* Linear::rounding_weight() const {
  return products_.size() == 1 && products_.front().rounds_activations
             ? std::get_if<QuantizedWeight>(&products_.front().weight)
             : nullptr;
}

LinearInput Linear::run_gated(const LinearInput& x, const Linear& gate, const Tensor& out,
                              const Linear& next, Stream& stream, Activation activation) const {
  const MatmulOptions options{.out = out,
                              .activation = activation,
                              .constant_weights = true,
                              .round_activations = products_.front().rounds_activations,
                              .batch_invariant = batch_invariant_};
  // Whether rounded rows pass depends on how many there are.
  if (!batch_invariant_ && rounding_weight() != nullptr && next.rounding_weight() != nullptr &&
      experimental::passes_rounded_rows(x.rows, *gate.rounding_weight(), *rounding_weight(), out,
                                        *next.rounding_weight())) {
    const bool fuses_norm = has_fusable_norm(x);
    experimental::rounded_gated_linear(
        fuses_norm ? x.rows : x.resolve(stream),
        fuses_norm ? experimental::InputNorm{x.norm->weight, x.norm->epsilon}
                   : experimental::InputNorm{},
        *gate.rounding_weight(), *rounding_weight(), stream, options);
    return {.rows = out, .is_rounded = true};
  }
  const auto run_with = [&]<typename Weight>(const Weight& up_weight) {
    const auto& gate_weight = std::get<Weight>(gate.products_.front().weight);
    if (has_fusable_norm(x)) {
      experimental::normalized_gated_linear(x.rows, {x.norm->weight, x.norm->epsilon}, gate_weight,
                                            up_weight, stream, options);
    } else {
      gated_linear(x.resolve(stream), gate_weight, up_weight, stream, options);
    }
  };
  std::visit(run_with, products_.front().weight);
  return {out};
}

void Linear::multiply(const LinearInput& x, const Tensor& out, Activation activation, float beta,
                      Stream& stream) const {
  // Several products would each repeat a fused norm.
  const bool fuses_norm = has_fusable_norm(x) && products_.size() == 1;
  const Tensor input = fuses_norm ? x.rows : x.resolve(stream);
  std::int64_t column = 0;
  for (const Product& product : products_) {
    const auto run_with = [&](const auto& weight) {
      const std::int64_t end = column + weight.shape()[0];
      const MatmulOptions options{.out = out.slice(1, column, end),
                                  .bias = product.bias,
                                  .activation = activation,
                                  .alpha = scale_,
                                  .beta = beta,
                                  .constant_weights = true,
                                  .round_activations = product.rounds_activations,
                                  .batch_invariant = batch_invariant_};
      if (x.is_rounded) {
        experimental::linear({input}, *rounding_weight(), stream, options);
      } else if (fuses_norm) {
        experimental::normalized_linear(input, {x.norm->weight, x.norm->epsilon}, weight, stream,
                                        options);
      } else {
        linear(input, weight, stream, options);
      }
      column = end;
    };
    std::visit(run_with, product.weight);
  }
}

}  // namespace treadle::engine
