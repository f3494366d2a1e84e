#include "engine/gguf/derived_tensors.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "core/fail.h"
#include "treadle/quantized.h"

namespace treadle::engine::gguf {
namespace {

using Shape = std::vector<std::int64_t>;

template <typename Element>
StoredTensor holding(std::vector<Element> elements, StoredTensor tensor) {
  const auto owner = std::make_shared<std::vector<Element>>(std::move(elements));
  tensor.bytes = std::as_bytes(std::span(*owner));
  tensor.owner = owner;
  tensor.mapping = nullptr;
  return tensor;
}

std::vector<float> values_of(const StoredTensor& tensor) {
  const Device cpu = Device::open("cpu");
  Stream stream(cpu);
  const std::int64_t count =
      std::reduce(tensor.shape.begin(), tensor.shape.end(), std::int64_t{1}, std::multiplies());
  std::vector<float> values(count);
  const Tensor target = Tensor::wrap(cpu, values.data(), DType::f32, {count});
  if (tensor.blocks) {
    const Dims shape{count / tensor.shape.back(), tensor.shape.back()};
    try {
      const auto weight = QuantizedWeight::from_gguf(*tensor.blocks, tensor.bytes, shape, stream);
      copy(weight.dequantize(stream), target.reshape(shape), stream);
    } catch (const Error& error) {
      fail(error.code(), "the tensor {}: {}", tensor.name, error.what());
    }
  } else {
    const DType dtype = tensor.type == StoredType::f32   ? DType::f32
                        : tensor.type == StoredType::f16 ? DType::f16
                                                         : DType::bf16;
    copy(Tensor::wrap(cpu, const_cast<std::byte*>(tensor.bytes.data()), dtype, {count}), target,
         stream);
  }
  stream.synchronize();
  return values;
}

}  // namespace

StoredTensor widen(const StoredTensor& tensor) {
  return holding(values_of(tensor), {.shape = tensor.shape});
}

StoredTensor rates_as_logarithms(const StoredTensor& rates) {
  std::vector<float> values = values_of(rates);
  for (float& value : values) {
    if (!(value <= 0)) {
      fail_invalid("the tensor {} has the rate {}, but none may be above 0", rates.name, value);
    }
    value = std::log(-value);
  }
  return holding(std::move(values), {.shape = rates.shape});
}

StoredTensor gather_halves(const StoredTensor& matrix, std::int64_t groups) {
  std::vector<std::byte> bytes(matrix.bytes.size());
  const std::int64_t size = std::ssize(bytes) / (2 * groups);
  for (std::int64_t half = 0; half < 2 * groups; ++half) {
    std::copy_n(&matrix.bytes[half * size], size, &bytes[(half % 2 * groups + half / 2) * size]);
  }
  return holding(std::move(bytes), matrix);
}

StoredTensor join_expansion(const StoredTensor& keys, const StoredTensor& values) {
  const std::int64_t heads = keys.shape[0];
  const std::int64_t rank = keys.shape[1];
  const std::int64_t key_dim = keys.shape[2];
  const std::int64_t value_dim = values.shape[1];
  const std::vector<float> of_keys = values_of(keys);
  const std::vector<float> of_values = values_of(values);
  std::vector<float> joined;
  joined.reserve(of_keys.size() + of_values.size());
  for (std::int64_t head = 0; head < heads; ++head) {
    for (std::int64_t row = 0; row < key_dim; ++row) {
      for (std::int64_t column = 0; column < rank; ++column) {
        joined.push_back(of_keys[(head * rank + column) * key_dim + row]);
      }
    }
    const auto first = of_values.begin() + head * value_dim * rank;
    joined.insert(joined.end(), first, first + value_dim * rank);
  }
  return holding(std::move(joined), {.shape = {heads * (key_dim + value_dim), rank}});
}

}  // namespace treadle::engine::gguf
