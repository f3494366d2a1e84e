#include "engine/models/stored_layouts.h"

#include <fmt/ranges.h>

#include <bit>
#include <cstring>
#include <set>

#include "core/fail.h"
#include "core/half.h"

namespace treadle::engine {
namespace {

using Stack = ExpertsDescription::Stack;

/// From what follows a stack's name in one of its tensors, to that tensor's name in a module.
std::string module_suffix(std::string_view suffix) {
  constexpr std::pair<std::string_view, std::string_view> kSuffixes[] = {
      {"", ".weight"},
      {"_blocks", ".weight_packed"},
      {"_scale", ".weight_scale"},
      {"_scale_inv", ".weight_scale_inv"},
      {"_scales", ".weight_scale"}};
  for (const auto& [stacked, own] : kSuffixes) {
    if (suffix == stacked) {
      return std::string(own);
    }
  }
  return fmt::format(".{}", suffix.substr(1));
}

void transpose(StoredTensor& matrix) {
  if (matrix.shape.size() == 2) {
    std::swap(matrix.shape[0], matrix.shape[1]);
    matrix.strides = {.row = 1, .column = matrix.shape[0]};
  }
}

/// Narrows a tensor of a gate and an `up` to the first or the second.
void keep_half(StoredTensor& tensor, int half, bool interleaved) {
  const std::int64_t rows = tensor.shape.front();
  const auto element_bytes = static_cast<std::int64_t>(stored_type_size(tensor.type));
  const std::int64_t half_bytes = std::ssize(tensor.bytes) / 2;
  tensor.shape.front() = rows / 2;
  if (!tensor.strides && !interleaved) {
    tensor.bytes = tensor.bytes.subspan(half * half_bytes, half_bytes);
    return;
  }
  StoredStrides strides =
      tensor.strides.value_or(StoredStrides{std::ssize(tensor.bytes) / rows / element_bytes, 1});
  const std::int64_t first_row = half * (interleaved ? 1 : rows / 2);
  tensor.bytes = tensor.bytes.subspan(first_row * strides.row * element_bytes);
  strides.row *= interleaved ? 2 : 1;
  tensor.strides = strides;
}

/// Whether a gate and an `up` have rows of their own in one expert's tensor, or share one value.
bool has_halves(const StoredTensor& tensor, const Stack& stack, std::int64_t width) {
  constexpr std::int64_t kBlockRows = 128;
  const std::int64_t rows = tensor.shape.empty() ? 1 : tensor.shape.front();
  const bool has_whole_blocks =
      !stack.interleaved && width % kBlockRows == 0 && rows == 2 * width / kBlockRows;
  if (rows != 1 && rows != 2 * width && !has_whole_blocks) {
    fail_invalid(
        "the tensor {} has the shape [{}] for each expert, which is not that of a gate and an up "
        "of {} rows each",
        tensor.name, fmt::join(tensor.shape, ", "), width);
  }
  return rows > 1;
}

/// `ending` is what follows the stack's name in the tensor's.
void unstack(const StoredTensor& stacked, std::string_view ending, const Stack& stack,
             const ExpertsDescription& experts, std::vector<StoredTensor>& tensors) {
  const std::string suffix = module_suffix(ending);
  if (stacked.bytes.empty() || stacked.shape.empty() || stacked.shape.front() != experts.count) {
    fail_invalid("the tensor {} has the shape [{}], but config.json calls for {} experts",
                 stacked.name, fmt::join(stacked.shape, ", "), experts.count);
  }
  const std::int64_t bytes = std::ssize(stacked.bytes) / experts.count;
  for (std::int64_t expert = 0; expert < experts.count; ++expert) {
    StoredTensor whole = stacked;
    whole.shape.erase(whole.shape.begin());
    whole.bytes = stacked.bytes.subspan(expert * bytes, bytes);
    // MLX saves such a stack as a module, with a weight that is not transposed.
    if (stack.transposed && ending.empty()) {
      transpose(whole);
    } else if (whole.shape.size() == 3 && suffix == ".weight_packed") {
      whole.shape = {whole.shape[0], whole.shape[1] * whole.shape[2]};
    }
    for (int role = 0; role < stack.roles; ++role) {
      StoredTensor& tensor = tensors.emplace_back(whole);
      if (stack.roles == 2 && has_halves(whole, stack, experts.width)) {
        keep_half(tensor, role, stack.interleaved);
      }
      const ExpertsDescription::Name& name = experts.names[stack.first + role];
      tensor.name = fmt::format("{}{}{}{}", name.before, expert, name.after, suffix);
    }
  }
}

/// In F32, where adding 1 again is all but exact.
StoredTensor less_one(StoredTensor tensor) {
  const std::size_t size = stored_type_size(tensor.type);
  const auto values = std::make_shared<std::vector<float>>(tensor.bytes.size() / size);
  for (std::size_t index = 0; index < values->size(); ++index) {
    std::uint32_t bits = 0;
    std::memcpy(&bits, tensor.bytes.data() + index * size, size);
    const auto half = static_cast<std::uint16_t>(bits);
    (*values)[index] = (tensor.type == StoredType::f32   ? std::bit_cast<float>(bits)
                        : tensor.type == StoredType::f16 ? f16_to_float(half)
                                                         : bf16_to_float(half)) -
                       1;
  }
  tensor.type = StoredType::f32;
  tensor.bytes = std::as_bytes(std::span(*values));
  tensor.owner = values;
  tensor.mapping = nullptr;
  return tensor;
}

class Views {
 public:
  Views(const StoredTensors& stored, const std::vector<Spelling>& spellings)
      : stored_(stored), spellings_(spellings) {}

  void add_experts(const ExpertsDescription& experts) {
    for (const Stack& stack : experts.stacks) {
      for (const std::string& name : spell(stack.name, spellings_)) {
        for (const StoredTensor& tensor : stored_.starting_with(name)) {
          if (replaced_.insert(&tensor).second) {
            unstack(tensor, tensor.name.substr(name.size()), stack, experts, views_);
          }
        }
      }
    }
  }

  void add_transposed(const LinearDescription& linear) {
    if (StoredTensor* weight = replace(find_weight(linear.parts.front().name))) {
      transpose(*weight);
    }
  }

  /// Whether the convolution has its taps on the middle axis, as MLX saves it.
  bool add_convolution(const DeltaNetDescription& net) {
    const StoredTensor* weight = find_weight(net.name + ".conv1d");
    if (weight == nullptr || net.taps == 1 ||
        weight->shape != std::vector<std::int64_t>{net.channels(), net.taps, 1}) {
      return false;
    }
    if (StoredTensor* view = replace(weight)) {
      std::swap(view->shape[1], view->shape[2]);
    }
    return true;
  }

  /// For a norm that multiplies by 1 + weight, and has that sum stored.
  void add_summed_norm(const std::optional<NormDescription>& norm) {
    if (StoredTensor* weight = norm ? replace(find_weight(norm->name)) : nullptr) {
      *weight = less_one(*weight);
    }
  }

  StoredTensors finish() && {
    for (const StoredTensor& tensor : stored_.tensors()) {
      if (!replaced_.contains(&tensor)) {
        views_.push_back(tensor);
      }
    }
    return {stored_.origin(), std::move(views_)};
  }

 private:
  /// Null unless it is unquantised.
  const StoredTensor* find_weight(const std::string& module) const {
    for (const std::string& name : spell(module + ".weight", spellings_)) {
      if (const StoredTensor* tensor = stored_.find(name)) {
        return is_floating(tensor->type) ? tensor : nullptr;
      }
    }
    return nullptr;
  }

  /// Gives a copy that takes the tensor's place, unless there is none or that has happened.
  StoredTensor* replace(const StoredTensor* tensor) {
    return tensor != nullptr && replaced_.insert(tensor).second ? &views_.emplace_back(*tensor)
                                                                : nullptr;
  }

  const StoredTensors& stored_;
  const std::vector<Spelling>& spellings_;
  std::set<const StoredTensor*> replaced_;
  std::vector<StoredTensor> views_;
};

}  // namespace

StoredTensors as_described(const StoredTensors& stored, const ModelDescription& model) {
  Views views(stored, model.spellings);
  bool is_mlx_hybrid = false;
  for (const LayerDescription& layer : model.layers) {
    if (layer.mixer.delta_net) {
      is_mlx_hybrid |= views.add_convolution(*layer.mixer.delta_net);
    }
    if (layer.experts) {
      views.add_experts(*layer.experts);
    }
    for (const LinearDescription* linear : layer.products()) {
      if (linear->transposed) {
        views.add_transposed(*linear);
      }
    }
  }
  // MLX also adds 1 to such a model's norms, and only the convolution's shape tells of that.
  if (is_mlx_hybrid) {
    views.add_summed_norm(model.final_norm);
    for (const LayerDescription& layer : model.layers) {
      views.add_summed_norm(layer.mixer_norm);
      views.add_summed_norm(layer.mixer.q_norm);
      views.add_summed_norm(layer.mixer.k_norm);
      views.add_summed_norm(layer.feed_forward_norm);
    }
  }
  return std::move(views).finish();
}

}  // namespace treadle::engine
