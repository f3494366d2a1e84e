// Bringing a model's tensors to a device, from a checkpoint or from random numbers.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "engine/models/description.h"
#include "engine/quantization/module_tensors.h"
#include "engine/quantization/quantization.h"
#include "treadle/quantized.h"

namespace treadle::engine {

using Matrix = std::variant<Tensor, QuantizedWeight>;

/// The type in which a tensor meets activations: f32 activations take any as it is stored.
constexpr DType weight_type(DType stored, DType activations) {
  return activations == DType::f32 ? stored : activations;
}

/// The type of the largest unquantised weight.
DType main_type(const StoredTensors& stored);

/// The tensors are ready once finish() has returned, and outlive this.
class Weights {
 public:
  using Parts = std::span<const LinearDescription::Part>;

  static std::unique_ptr<Weights> from_checkpoint(StoredTensors tensors,
                                                  std::vector<Spelling> spellings, Device device,
                                                  DType activations,
                                                  Quantization quantization = {});
  /// Has every tensor that is asked for: ones for a norm, and small normal values for the rest.
  static std::unique_ptr<Weights> random(Device device, DType stored, DType activations,
                                         Quantization quantization = {});

  virtual ~Weights() = default;

  Device device() const { return stream_.device(); }
  DType activations() const { return activations_; }
  /// The option of that name, for the calls of every part that is then made with these weights.
  bool batch_invariant() const { return batch_invariant_; }
  void set_batch_invariant(bool is_wanted) { batch_invariant_ = is_wanted; }
  /// Of all that has been loaded.
  std::int64_t bytes() const { return bytes_; }
  /// Of those, the ones used where they are mapped. The system still counts their memory as free.
  std::int64_t mapped_bytes() const { return mapped_bytes_; }

  /// Sets the fields of `info` that describe weights, by what has been loaded.
  void describe(ModelInfo& info) const;

  /// Whether a checkpoint holds this module's weight, in any spelling. Random weights hold none.
  bool contains(const std::string& module) const;
  bool is_quantized(const std::string& module) const { return scheme_of(module) != nullptr; }
  /// MatmulOptions::round_activations for products with this weight.
  bool rounds_activations(const Matrix& weight) const {
    return quantization_.rounds_activations(std::holds_alternative<QuantizedWeight>(weight));
  }
  bool rounds_activations(const std::string& module) const {
    return quantization_.rounds_activations(is_quantized(module));
  }
  /// Whether load() would use the tensor where it is mapped, without a copy.
  bool can_use_in_place(const std::string& name, const Dims& shape) const;

  /// A tensor that is asked for twice is loaded once.
  Tensor load(const std::string& name, const Dims& shape);
  /// One tensor with the rows of each part's `name` + `suffix` in turn. The parts are whole
  /// tensors.
  Tensor load_stacked(Parts parts, const char* suffix, const Dims& row_shape);
  /// A part's weight, quantised or not. One that is asked for twice is loaded once.
  Matrix load_matrix(const LinearDescription::Part& part, std::int64_t columns);
  /// The same, for rows that are looked up.
  Matrix load_table(const TableDescription& table, std::int64_t columns);
  /// The rows of quantised parts in turn, in as few weights as their formats allow.
  std::vector<QuantizedWeight> load_quantized(Parts parts, std::int64_t columns);
  /// A part's weight, quantised or not, as a tensor of the activations' type.
  Tensor load_widened(const LinearDescription::Part& part, std::int64_t columns);
  /// The weights of ExpertsDescription::matrices().
  ExpertWeights load_experts(const LinearDescription& experts);
  /// The elements of a small tensor, for one that must be changed or keep its precision.
  std::vector<float> read(const std::string& name, const Dims& shape);
  /// A loaded tensor times `factor`, as a new one of f32.
  Tensor scale(const Tensor& tensor, float factor);
  /// Equal values share one tensor.
  Tensor load_values(const std::vector<float>& values);
  /// The elements of a module's small tensor of any shape, or none if it has no such tensor.
  std::vector<float> read_values(const std::string& module, const std::string& tensor);

  /// For a model that is bound by reading its weights: speeds up those that are mapped.
  void prepare_for_streaming() const;
  void finish() { stream_.synchronize(); }

 protected:
  Weights(Device device, DType activations, Quantization quantization)
      : stream_(device), activations_(activations), quantization_(std::move(quantization)) {}

  /// A module's tensors, which may be none. Nothing unless they come from a checkpoint.
  virtual std::optional<ModuleTensors> find_module(const std::string& module) const = 0;
  /// The name under which a tensor is stored, which is what the functions below take.
  virtual std::optional<std::string> find(const std::string& name) const = 0;
  /// Fails unless the tensor is there, with that shape and a floating type.
  virtual DType stored_type(const std::string& name, const Dims& shape) const = 0;
  /// The tensor where it lies, or nothing if the device cannot use it there as `dtype`.
  virtual Tensor in_place(const std::string& name, const Dims& shape, DType dtype) const = 0;
  /// Fills a contiguous tensor with one axis, which is on the device or on the CPU.
  virtual void write(const std::string& name, const Tensor& target) = 0;

  Stream& stream() { return stream_; }
  Stream& stream_for(const Tensor& tensor) {
    return tensor.device() == device() ? stream_ : host_stream_;
  }

 private:
  std::string stored_name(const std::string& name) const { return find(name).value_or(name); }
  std::string stored_module(const std::string& module) const;
  /// Null unless the module is quantised.
  const Scheme* scheme_of(const std::string& module) const;
  /// The type that holds every part's `name` + `suffix` exactly.
  DType common_type(Parts parts, const char* suffix, const Dims& row_shape) const;
  Tensor stack(Parts parts, const char* suffix, const Dims& row_shape, DType dtype, Device place);
  /// A passing copy of unquantised weights: several whole tensors, or any one part.
  Tensor stage(Parts parts, std::int64_t columns, Device place);
  /// These three serve load_quantized(): for GGUF's blocks, for other weights that are stored
  /// quantised, and for the rest.
  std::vector<QuantizedWeight> unpack_blocks(Parts parts, std::int64_t columns);
  std::vector<QuantizedWeight> unpack(Parts parts, std::int64_t columns);
  std::vector<QuantizedWeight> convert(Parts parts, std::int64_t columns);
  std::vector<QuantizedWeight> unpack_or_convert(Parts parts, std::int64_t columns);
  QuantizedWeight stack_quantized(Parts experts, std::int64_t columns);

  Stream stream_;
  Stream host_stream_{Device::open("cpu")};
  DType activations_;
  Quantization quantization_;
  bool batch_invariant_ = false;
  std::set<WeightFormat> formats_;
  /// The bytes of each table that no product shares, by its stored name.
  std::map<std::string, std::int64_t> table_bytes_;
  /// By stored name and first row.
  std::map<std::pair<std::string, std::int64_t>, QuantizedWeight> quantized_;
  std::int64_t bytes_ = 0;
  std::int64_t expert_bytes_ = 0;
  std::int64_t mapped_bytes_ = 0;
  std::vector<Tensor> mapped_;
  std::map<std::string, Tensor> loaded_;
  std::map<std::vector<float>, Tensor> uploaded_;
};

}  // namespace treadle::engine
