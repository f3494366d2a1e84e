// How one module of a model is quantised.
#pragma once

#include <cstdint>
#include <string>

#include "core/weight_formats.h"

namespace treadle::engine {

class ModuleTensors;
struct HostWeight;

enum class ModuleKind {
  layer,   ///< A product inside a layer.
  router,  ///< A product that weighs a layer's experts.
  head,    ///< A product after the last layer.
  table,   ///< Rows that are looked up.
};

/// A module whose weight is a matrix.
struct Module {
  std::string name;
  ModuleKind kind = ModuleKind::layer;
  std::int64_t rows = 0;
  std::int64_t columns = 0;
  /// Whether it is a matrix of an expert that a router chooses.
  bool is_routed = false;
  /// If so, the name of the module in which MLX stacks it with the other experts'.
  std::string stack{};
};

/// Reads a module's tensors into a weight, whose format, shape and group size are already set.
using Packing = void (*)(ModuleTensors& tensors, HostWeight& weight);

/// Whether the integer formats have groups of this size in rows of any length.
constexpr bool is_integer_group_size(std::int64_t size) {
  return size == 32 || size == 64 || size == 128 || size == kWholeRow;
}

struct Scheme {
  WeightFormat format = WeightFormat::int4;
  /// Or kWholeRow.
  std::int64_t group_size = traits_of(format).group_size;
  /// Null if the weight is stored unquantised, and is quantised as it loads.
  Packing packing = nullptr;
  GroupShift shift = GroupShift::none;
  /// Act-order: the checkpoint must give each column's group.
  bool reordered = false;
  /// False if the config leaves the module unquantised. That serves to predict the memory. The
  /// tensors have the last word, because the tools do not agree on how names match.
  bool expected = true;
  /// Whether the weight is one tensor of GGUF's blocks, which needs no `packing`.
  bool in_blocks = false;
};

}  // namespace treadle::engine
