// Which of a model's matrices are quantised, and how: known before any weight is fetched.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>

#include "engine/models/description.h"
#include "engine/quantization/methods.h"
#include "treadle/model.h"

namespace treadle::engine {

class Quantization {
 public:
  /// None.
  Quantization() = default;
  /// By the checkpoint's rule, which may be null, or else by ModelOptions::quantize.
  Quantization(const ModelDescription& model, const SchemeRule& stored,
               const ModelOptions& options);

  bool empty() const { return schemes_.empty(); }
  /// Null if the module cannot be quantised.
  const Scheme* find(const std::string& module) const;
  /// Whether products with quantised weights, or with the others, may round their activations.
  bool rounds_activations(bool is_quantized) const {
    return round_activations_.value_or(is_quantized);
  }

  /// Sets the fields of `info` that describe weights, as far as the config can tell. Unquantised
  /// weights are taken to have the type `dense`.
  void predict(const ModelDescription& model, DType dense, ModelInfo& info) const;

 private:
  const Scheme* find_expected(const std::string& module) const;

  std::map<std::string, Scheme> schemes_;
  std::optional<bool> round_activations_;
};

/// Of the experts that one token does not pass.
std::int64_t idle_expert_bytes(const ModelInfo& info);

/// As ModelInfo::quantization lists them.
std::string join_formats(const std::set<WeightFormat>& formats);

}  // namespace treadle::engine
