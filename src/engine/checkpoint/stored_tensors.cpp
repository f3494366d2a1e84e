#include "engine/checkpoint/stored_tensors.h"

#include <algorithm>
#include <cstring>
#include <map>
#include <numeric>
#include <set>

#include "core/fail.h"
#include "core/integers.h"
#include "engine/hub/model_source.h"
#include "engine/support/files.h"
#include "engine/support/parallel.h"
#include "engine/support/warning.h"

namespace treadle::engine {
namespace {

/// Tensor name to file name. The views point into the index.
using WeightMap = std::map<std::string_view, std::string_view>;

WeightMap read_weight_map(const Json& index) {
  const Json listing = index.at("weight_map");
  WeightMap weight_map;
  for (const Json& file : listing.members()) {
    if (!is_contained_path(file.as_string())) {
      file.reject(fmt::format("names {}, which is outside the model's folder", file.dump()));
    }
    weight_map[file.key()] = file.as_string();
  }
  if (weight_map.empty()) {
    listing.reject("is empty");
  }
  return weight_map;
}

std::vector<StoredTensor> map_shards(ModelSource& source, std::string_view folder,
                                     const std::set<std::string_view>& files,
                                     const WeightMap& weight_map) {
  std::vector<StoredTensor> tensors;
  for (const std::string_view file : files) {
    for (StoredTensor& tensor : map_safetensors(source.require(join_path(folder, file)))) {
      const auto listed = weight_map.find(tensor.name);
      if (listed == weight_map.end() || listed->second == file) {
        tensors.push_back(std::move(tensor));
      }
    }
  }
  return tensors;
}

[[noreturn]] void fail_without_weights(ModelSource& source, std::string_view folder) {
  for (const char* other : {"pytorch_model.bin", "pytorch_model.bin.index.json"}) {
    if (source.contains(join_path(folder, other))) {
      fail_unsupported(
          "{} has its weights as {}, a pickle, which is not read because it can run code; convert "
          "it to safetensors, for example with transformers' save_pretrained",
          source.name(), other);
    }
  }
  source.suggest_gguf_files("safetensors file");
  source.fail_missing(join_path(folder, "model.safetensors or model.safetensors.index.json"));
}

/// In each head, the stored row 2 * i + j goes to i + j * head_dim / 2.
void separate_pairs(const StoredTensor& tensor, std::byte* target) {
  const auto [rows, head_dim] = tensor.paired;
  for (std::int64_t row = 0; row < rows; ++row) {
    const std::int64_t row_bytes = std::ssize(tensor.bytes) / tensor.shape.front();
    const std::int64_t in_head = row % head_dim;
    const std::int64_t place = row - in_head + in_head / 2 + in_head % 2 * (head_dim / 2);
    std::copy_n(tensor.bytes.data() + row * row_bytes, row_bytes, target + place * row_bytes);
  }
}

template <std::size_t kSize>
void gather_elements(const StoredTensor& tensor, std::int64_t columns, std::byte* target) {
  // Squares keep both sides of a transposition in the cache.
  constexpr std::int64_t kSquare = 64;
  const std::int64_t rows = tensor.shape.front();
  const StoredStrides strides = *tensor.strides;
  const auto gather_band = [&](std::size_t band) {
    const auto top = static_cast<std::int64_t>(band) * kSquare;
    for (std::int64_t left = 0; left < columns; left += kSquare) {
      for (std::int64_t row = top; row < std::min(top + kSquare, rows); ++row) {
        for (std::int64_t column = left; column < std::min(left + kSquare, columns); ++column) {
          std::memcpy(target + (row * columns + column) * kSize,
                      &tensor.bytes[(row * strides.row + column * strides.column) * kSize], kSize);
        }
      }
    }
  };
  parallel_for(ceil_div(rows, kSquare), gather_band, ceil_div(1 << 14, columns + 1));
}

std::vector<std::byte> row_major_bytes(const StoredTensor& tensor) {
  if (!tensor.strides) {
    std::vector<std::byte> bytes(tensor.bytes.begin(), tensor.bytes.end());
    separate_pairs(tensor, bytes.data());
    return bytes;
  }
  const std::int64_t columns =
      std::reduce(tensor.shape.begin() + 1, tensor.shape.end(), std::int64_t{1}, std::multiplies());
  const std::size_t size = stored_type_size(tensor.type);
  std::vector<std::byte> bytes(tensor.shape.front() * columns * size);
  const auto gather = size == 1   ? gather_elements<1>
                      : size == 2 ? gather_elements<2>
                      : size == 4 ? gather_elements<4>
                                  : gather_elements<8>;
  gather(tensor, columns, bytes.data());
  return bytes;
}

}  // namespace

StoredTensors::StoredTensors(std::string origin, std::vector<StoredTensor> tensors)
    : origin_(std::move(origin)), tensors_(std::move(tensors)) {
  std::sort(
      tensors_.begin(), tensors_.end(),
      [](const StoredTensor& left, const StoredTensor& right) { return left.name < right.name; });
  for (std::size_t index = 1; index < tensors_.size(); ++index) {
    if (tensors_[index].name == tensors_[index - 1].name) {
      fail_invalid("{} has the tensor {} in two shards, and its index does not say which counts",
                   origin_, tensors_[index].name);
    }
  }
}

StoredTensors StoredTensors::open(ModelSource& source, std::string_view folder) {
  const std::string single = join_path(folder, "model.safetensors");
  if (const auto index_path = source.find_alternative(single + ".index.json")) {
    const Json index = load_json(*index_path);
    const WeightMap weight_map = read_weight_map(index);
    std::set<std::string_view> files;
    for (const auto& [name, file] : weight_map) {
      files.insert(file);
    }
    // Saving a model over another leaves the other's files behind.
    const auto is_present = [&](std::string_view file) {
      return source.contains(join_path(folder, file));
    };
    const bool has_single = !files.contains("model.safetensors") && source.contains(single);
    if (has_single && std::ranges::all_of(files, is_present)) {
      warn({},
           "the model has both model.safetensors and the shards of an index; as in transformers, "
           "the single file is used, so remove it if the shards are newer");
    }
    if (!has_single) {
      StoredTensors tensors(source.name(), map_shards(source, folder, files, weight_map));
      for (const auto& [name, file] : weight_map) {
        if (tensors.find(name) == nullptr) {
          fail_invalid("{} places {} in {}, which lacks it", index.where(), name, file);
        }
      }
      return tensors;
    }
  }
  const std::optional<std::string> path = source.find(single);
  if (!path) {
    fail_without_weights(source, folder);
  }
  return {source.name(), map_safetensors(*path)};
}

const StoredTensor* StoredTensors::find(std::string_view name) const {
  const auto found =
      std::partition_point(tensors_.begin(), tensors_.end(),
                           [&](const StoredTensor& tensor) { return tensor.name < name; });
  return found != tensors_.end() && found->name == name ? &*found : nullptr;
}

std::span<const StoredTensor> StoredTensors::starting_with(std::string_view prefix) const {
  const auto first = std::ranges::lower_bound(tensors_, prefix, {}, &StoredTensor::name);
  return {first, std::partition_point(first, tensors_.end(), [&](const StoredTensor& tensor) {
            return tensor.name.starts_with(prefix);
          })};
}

const StoredTensor& StoredTensors::at(std::string_view name) const {
  const StoredTensor* found = find(name);
  if (found == nullptr) {
    fail_invalid("the weights of {} lack the tensor {}", origin_, name);
  }
  return *found;
}

StoredTensor StoredTensors::load(std::string_view name) const {
  StoredTensor tensor = at(name);
  if (tensor.paired.rows > 0 || tensor.strides ||
      reinterpret_cast<std::uintptr_t>(tensor.bytes.data()) % stored_type_size(tensor.type) != 0) {
    const auto copy = std::make_shared<std::vector<std::byte>>(row_major_bytes(tensor));
    tensor.paired = {};
    tensor.strides.reset();
    tensor.drop_pages();
    tensor.bytes = *copy;
    tensor.owner = copy;
    tensor.mapping = nullptr;
  }
  return tensor;
}

}  // namespace treadle::engine
