#include "engine/models/weights.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <utility>

#include "core/fail.h"
#include "engine/checkpoint/stored_tensors.h"
#include "engine/support/huge_pages.h"
#include "treadle/experimental.h"

namespace treadle::engine {
namespace {

DType floating_type(const StoredTensor& tensor) {
  switch (tensor.type) {
    case StoredType::f32:
      return DType::f32;
    case StoredType::f16:
      return DType::f16;
    case StoredType::bf16:
      return DType::bf16;
    default:
      fail_unsupported(
          "the tensor {} is {}; without a config that says how it is quantised, a weight must be "
          "F32, F16 or BF16",
          tensor.name, stored_type_name(tensor.type));
  }
}

class CheckpointWeights final : public Weights {
 public:
  CheckpointWeights(StoredTensors tensors, std::vector<Spelling> spellings, Device device,
                    DType activations, Quantization quantization)
      : Weights(device, activations, std::move(quantization)),
        tensors_(std::move(tensors)),
        spellings_(std::move(spellings)) {}

 private:
  std::optional<ModuleTensors> find_module(const std::string& module) const override {
    for (const std::string& candidate : spell(module, spellings_)) {
      if (ModuleTensors tensors(tensors_, candidate); tensors.exists()) {
        return tensors;
      }
    }
    return ModuleTensors(tensors_, module);
  }

  std::optional<std::string> find(const std::string& name) const override {
    const std::vector<std::string> candidates = spell(name, spellings_);
    const auto found = std::ranges::find_if(
        candidates, [&](const std::string& each) { return tensors_.find(each) != nullptr; });
    return found == candidates.end() ? std::nullopt : std::optional(*found);
  }

  DType stored_type(const std::string& name, const Dims& shape) const override {
    const StoredTensor& tensor = tensors_.at(name);
    const DType dtype = floating_type(tensor);
    if (!std::equal(shape.begin(), shape.end(), tensor.shape.begin(), tensor.shape.end())) {
      std::string found;
      for (const std::int64_t size : tensor.shape) {
        found += fmt::format("{}{}", found.empty() ? "" : ", ", size);
      }
      fail_invalid("the tensor {} has the shape [{}], but config.json calls for {}", name, found,
                   to_string(shape));
    }
    return dtype;
  }

  Tensor in_place(const std::string& name, const Dims& shape, DType dtype) const override {
    const StoredTensor& stored = tensors_.at(name);
    if (!device().info().wraps_host_memory || floating_type(stored) != dtype ||
        stored.paired.rows > 0 || stored.strides) {
      return {};
    }
    const StoredTensor tensor = tensors_.load(name);
    // No operation writes to a weight.
    auto* address = const_cast<std::byte*>(tensor.bytes.data());
    return {Buffer::wrap(device(), address, std::ssize(tensor.bytes), tensor.owner), dtype, shape};
  }

  void write(const std::string& name, const Tensor& target) override {
    constexpr std::int64_t kPiece = 8 << 20;
    const StoredTensor tensor = tensors_.load(name);
    const DType stored = floating_type(tensor);
    Stream& stream = stream_for(target);
    for (std::int64_t start = 0; start < target.size(0); start += kPiece) {
      const Tensor piece = target.slice(0, start, std::min(start + kPiece, target.size(0)));
      const std::byte* source = tensor.bytes.data() + start * size_of(stored);
      if (stored == target.dtype()) {
        upload(source, piece, stream);
      } else {
        const Tensor unconverted = Tensor::empty(piece.shape(), stored, stream);
        upload(source, unconverted, stream);
        copy(unconverted, piece, stream);
      }
    }
    tensor.drop_pages();
  }

  StoredTensors tensors_;
  std::vector<Spelling> spellings_;
};

class RandomWeights final : public Weights {
 public:
  RandomWeights(Device device, DType stored, DType activations, Quantization quantization)
      : Weights(device, activations, std::move(quantization)), stored_(stored) {
    std::vector<float> values(kTile + kOffsets);
    for (std::size_t index = 0; index < values.size(); index += 2) {
      const float radius = kDeviation * std::sqrt(-2 * std::log(next_uniform()));
      const float angle = 2 * std::numbers::pi_v<float> * next_uniform();
      values[index] = radius * std::cos(angle);
      values[index + 1] = radius * std::sin(angle);
    }
    const auto copy_on = [&](Device place) {
      const Tensor wide = Tensor::empty({std::ssize(values)}, DType::f32, place);
      Tensor narrow = Tensor::empty(wide.shape(), weight_type(stored, activations), place);
      upload(values.data(), wide, stream_for(wide));
      copy(wide, narrow, stream_for(wide));
      return narrow;
    };
    values_ = copy_on(device);
    host_values_ = copy_on(Device::open("cpu"));
  }

 private:
  // An odd multiple of 8: copies stay aligned, and a matrix's rows do not repeat with the tile.
  static constexpr std::int64_t kTile = (1 << 20) + 8;
  static constexpr std::int64_t kOffsets = 1 << 18;
  static constexpr float kDeviation = 0.02F;

  /// In (0, 1].
  float next_uniform() {
    state_ = state_ * 6364136223846793005U + 1442695040888963407U;
    return static_cast<float>((state_ >> 40) + 1) * 0x1p-24F;
  }

  std::optional<ModuleTensors> find_module(const std::string& /*module*/) const override {
    return {};
  }

  std::optional<std::string> find(const std::string& /*name*/) const override { return {}; }

  DType stored_type(const std::string& /*name*/, const Dims& /*shape*/) const override {
    return stored_;
  }

  Tensor in_place(const std::string& /*name*/, const Dims& /*shape*/,
                  DType /*dtype*/) const override {
    return {};
  }

  void write(const std::string& name, const Tensor& target) override {
    Stream& stream = stream_for(target);
    if (name.ends_with("norm.weight")) {
      fill(target, 1.0, stream);
      return;
    }
    const std::int64_t offset = static_cast<std::int64_t>(next_uniform() * kOffsets) / 8 * 8;
    const Tensor tile =
        (target.device() == device() ? values_ : host_values_).slice(0, offset, offset + kTile);
    const std::int64_t tiles = target.size(0) / kTile;
    const std::int64_t rest = target.size(0) % kTile;
    if (tiles > 0) {
      copy(tile, target.slice(0, 0, tiles * kTile).reshape({tiles, kTile}), stream);
    }
    copy(tile.slice(0, 0, rest), target.slice(0, tiles * kTile, target.size(0)), stream);
  }

  DType stored_;
  std::uint64_t state_ = 1;
  Tensor values_;
  Tensor host_values_;
};

Dims with_rows(std::int64_t rows, const Dims& row_shape) {
  Dims shape{rows};
  for (const std::int64_t size : row_shape) {
    shape.push_back(size);
  }
  return shape;
}

}  // namespace

DType main_type(const StoredTensors& stored) {
  const auto tensors = stored.tensors();
  if (tensors.empty()) {
    fail_invalid("the checkpoint holds no tensor");
  }
  const auto is_smaller = [](const StoredTensor& left, const StoredTensor& right) {
    return left.bytes.size() < right.bytes.size();
  };
  // Old checkpoints hold integer tables of positions, which are no weights.
  const StoredTensor* largest = nullptr;
  for (const StoredTensor& tensor : tensors) {
    if (tensor.name.ends_with("weight") && is_floating(tensor.type) &&
        (largest == nullptr || is_smaller(*largest, tensor))) {
      largest = &tensor;
    }
  }
  return floating_type(largest != nullptr ? *largest : tensors.front());
}

std::unique_ptr<Weights> Weights::from_checkpoint(StoredTensors tensors,
                                                  std::vector<Spelling> spellings, Device device,
                                                  DType activations, Quantization quantization) {
  return std::make_unique<CheckpointWeights>(std::move(tensors), std::move(spellings), device,
                                             activations, std::move(quantization));
}

std::unique_ptr<Weights> Weights::random(Device device, DType stored, DType activations,
                                         Quantization quantization) {
  return std::make_unique<RandomWeights>(device, stored, activations, std::move(quantization));
}

void Weights::describe(ModelInfo& info) const {
  info.weight_bytes = bytes_;
  info.weight_bytes_per_step = bytes_;
  for (const auto& [name, bytes] : table_bytes_) {
    info.weight_bytes_per_step -= bytes;
  }
  info.expert_bytes = expert_bytes_;
  info.weight_bytes_per_step -= idle_expert_bytes(info);
  info.quantization = join_formats(formats_);
}

std::string Weights::stored_module(const std::string& module) const {
  const auto tensors = find_module(module);
  return tensors ? tensors->module() : module;
}

bool Weights::contains(const std::string& module) const {
  const auto tensors = find_module(module);
  return tensors && tensors->exists();
}

bool Weights::can_use_in_place(const std::string& name, const Dims& shape) const {
  const std::string stored = stored_name(name);
  return static_cast<bool>(
      in_place(stored, shape, weight_type(stored_type(stored, shape), activations_)));
}

Tensor Weights::load(const std::string& name, const Dims& shape) {
  const std::string stored = stored_name(name);
  const DType dtype = weight_type(stored_type(stored, shape), activations_);
  if (const auto known = loaded_.find(stored); known != loaded_.end()) {
    return known->second;
  }
  // A mapped norm or bias would bring back the pages around it, of matrices that have been copied.
  const bool is_isolated = shape.size() == 1 && !quantization_.empty();
  Tensor tensor = is_isolated ? Tensor() : in_place(stored, shape, dtype);
  if (tensor) {
    mapped_bytes_ += tensor.buffer().bytes();
    mapped_.push_back(tensor);
  } else {
    tensor = Tensor::empty(shape, dtype, device());
    write(stored, tensor.reshape({-1}));
  }
  bytes_ += tensor.element_count() * size_of(dtype);
  return loaded_[stored] = tensor;
}

DType Weights::common_type(Parts parts, const char* suffix, const Dims& row_shape) const {
  std::optional<DType> common;
  for (const auto& part : parts) {
    const DType stored =
        stored_type(stored_name(part.name + suffix), with_rows(part.stored_rows, row_shape));
    common = common.value_or(stored) == stored ? stored : DType::f32;
  }
  return *common;
}

Tensor Weights::stack(Parts parts, const char* suffix, const Dims& row_shape, DType dtype,
                      Device place) {
  std::int64_t rows = 0;
  for (const auto& part : parts) {
    rows += part.stored_rows;
  }
  Tensor tensor = Tensor::empty(with_rows(rows, row_shape), dtype, place);
  std::int64_t row = 0;
  for (const auto& part : parts) {
    write(stored_name(part.name + suffix),
          tensor.slice(0, row, row + part.stored_rows).reshape({-1}));
    row += part.stored_rows;
  }
  return tensor;
}

Tensor Weights::load_stacked(Parts parts, const char* suffix, const Dims& row_shape) {
  const DType dtype = weight_type(common_type(parts, suffix, row_shape), activations_);
  Tensor tensor = stack(parts, suffix, row_shape, dtype, device());
  bytes_ += tensor.element_count() * size_of(dtype);
  return tensor;
}

Matrix Weights::load_matrix(const LinearDescription::Part& part, std::int64_t columns) {
  const std::string stored = stored_module(part.name);
  table_bytes_.erase(stored);
  if (!is_quantized(part.name)) {
    return load(part.name + ".weight", {part.stored_rows, columns})
        .slice(0, part.first_row, part.first_row + part.rows);
  }
  QuantizedWeight& weight = quantized_[{stored, part.first_row}];
  if (!weight) {
    weight = load_quantized({&part, 1}, columns).front();
  }
  return weight;
}

Matrix Weights::load_table(const TableDescription& table, std::int64_t columns) {
  const std::int64_t before = bytes_;
  Matrix matrix = load_matrix({table.name, table.rows}, columns);
  table_bytes_[stored_module(table.name)] = bytes_ - before;
  return matrix;
}

ExpertWeights Weights::load_experts(const LinearDescription& experts) {
  const std::int64_t before = bytes_;
  const auto is_stored_quantized = [&](const auto& part) { return is_quantized(part.name); };
  const Dims shape{experts.parts.front().rows, experts.columns};
  const auto is_usable = [&](const auto& part) {
    return can_use_in_place(part.name + ".weight", shape);
  };
  ExpertWeights weights;
  if (std::ranges::any_of(experts.parts, is_stored_quantized)) {
    weights = stack_quantized(experts.parts, experts.columns);
  } else if (device().info().kind == DeviceKind::cpu &&
             std::ranges::all_of(experts.parts, is_usable)) {
    std::vector<Tensor> matrices;
    matrices.reserve(experts.parts.size());
    for (const auto& part : experts.parts) {
      matrices.push_back(load(part.name + ".weight", shape));
    }
    weights = std::move(matrices);
  } else {
    weights = load_stacked(experts.parts, ".weight", {shape[1]}).reshape({-1, shape[0], shape[1]});
  }
  expert_bytes_ += bytes_ - before;
  return weights;
}

std::vector<float> Weights::read(const std::string& name, const Dims& shape) {
  const std::string stored = stored_name(name);
  const DType dtype = weight_type(stored_type(stored, shape), activations_);
  const Tensor wide = Tensor::empty(shape, DType::f32, stream_).reshape({-1});
  write(stored, wide);
  std::vector<float> values(wide.size(0));
  download(wide, values.data(), stream_);
  bytes_ += wide.size(0) * size_of(dtype);
  return values;
}

Tensor Weights::scale(const Tensor& tensor, float factor) {
  Tensor scaled = Tensor::empty(tensor.shape(), DType::f32, device());
  experimental::elementwise(tensor, scaled, stream_, {.scale = factor});
  return scaled;
}

Tensor Weights::load_values(const std::vector<float>& values) {
  Tensor& tensor = uploaded_[values];
  if (!tensor) {
    tensor = Tensor::empty({std::ssize(values)}, DType::f32, device());
    upload(values.data(), tensor, stream_);
  }
  return tensor;
}

std::vector<float> Weights::read_values(const std::string& module, const std::string& tensor) {
  const std::optional<std::string> name = find(module + "." + tensor);
  if (!name) {
    return {};
  }
  const auto tensors = find_module(name->substr(0, name->size() - tensor.size() - 1));
  const StoredTensor& stored = *tensors.value().find(tensor);
  std::vector<float> values(stored.bytes.size() / size_of(floating_type(stored)));
  const Tensor wide = Tensor::empty({std::ssize(values)}, DType::f32, device());
  write(*name, wide);
  download(wide, values.data(), stream_);
  return values;
}

void Weights::prepare_for_streaming() const {
  constexpr std::chrono::milliseconds kLongestDelay{1000};
  std::vector<std::span<const std::byte>> ranges;
  ranges.reserve(mapped_.size());
  for (const Tensor& tensor : mapped_) {
    ranges.emplace_back(static_cast<const std::byte*>(tensor.host_data()), tensor.buffer().bytes());
  }
  prefer_huge_pages(std::move(ranges), kLongestDelay);
}

}  // namespace treadle::engine
