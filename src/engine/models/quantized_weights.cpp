// The members of Weights that load quantised matrices.
#include <algorithm>

#include "core/fail.h"
#include "engine/models/weights.h"

namespace treadle::engine {
namespace {

/// The kernels know nothing of names, so their errors are given those of the modules.
template <typename Action>
auto naming(Weights::Parts parts, const Action& action) {
  try {
    return action();
  } catch (const Error& error) {
    std::string names;
    for (const auto& part : parts) {
      names.append(names.empty() ? "" : " or ").append(part.name);
    }
    fail(error.code(), "the weight of {}: {}", names, error.what());
  }
}

}  // namespace

const Scheme* Weights::scheme_of(const std::string& module) const {
  const Scheme* scheme = quantization_.find(module);
  if (scheme == nullptr) {
    return nullptr;
  }
  const bool tensors_decide = scheme->packing != nullptr && contains(module);
  return (tensors_decide ? !find_module(module)->is_unquantized() : scheme->expected) ? scheme
                                                                                      : nullptr;
}

std::vector<QuantizedWeight> Weights::unpack_blocks(Parts parts, std::int64_t columns) {
  std::vector<QuantizedWeight> weights;
  while (!parts.empty()) {
    // Types with rows of one size, such as Q4_0 and Q4_K, must not be stacked either.
    const WeightFormat format = scheme_of(parts.front().name)->format;
    const auto has_format = [&](const auto& part) {
      return scheme_of(part.name)->format == format;
    };
    const Parts run(parts.begin(), std::ranges::find_if_not(parts, has_format));
    parts = parts.subspan(run.size());

    std::vector<StoredTensor> tensors;
    std::vector<std::byte> stacked;
    std::span<const std::byte> blocks;
    std::int64_t rows = 0;
    for (const auto& part : run) {
      blocks = tensors.emplace_back(find_module(part.name)->load_weight()).bytes;
      const std::int64_t row_bytes = std::ssize(blocks) / part.stored_rows;
      blocks = blocks.subspan(part.first_row * row_bytes, part.rows * row_bytes);
      if (run.size() > 1) {
        stacked.insert(stacked.end(), blocks.begin(), blocks.end());
        blocks = stacked;
      }
      rows += part.rows;
    }
    weights.push_back(naming(
        run, [&] { return QuantizedWeight::from_gguf(format, blocks, {rows, columns}, stream_); }));
    std::ranges::for_each(tensors, &StoredTensor::drop_pages);
  }
  return weights;
}

std::vector<QuantizedWeight> Weights::unpack(Parts parts, std::int64_t columns) {
  std::vector<HostWeight> stacks;
  for (const auto& part : parts) {
    HostWeight weight =
        find_module(part.name)->unpack(*scheme_of(part.name), part.stored_rows, columns);
    naming({&part, 1}, [&] { weight.keep_rows(part.first_row, part.rows); });
    if (!stacks.empty() && stacks.back().can_append(weight)) {
      stacks.back().append(weight);
    } else {
      stacks.push_back(std::move(weight));
    }
  }
  std::vector<QuantizedWeight> weights;
  weights.reserve(stacks.size());
  for (const HostWeight& stacked : stacks) {
    weights.push_back(naming(parts, [&] { return stacked.pack(stream_); }));
  }
  return weights;
}

Tensor Weights::stage(Parts parts, std::int64_t columns, Device place) {
  const Tensor values =
      stack(parts, ".weight", {columns}, common_type(parts, ".weight", {columns}), place);
  const LinearDescription::Part& first = parts.front();
  return parts.size() > 1 ? values : values.slice(0, first.first_row, first.first_row + first.rows);
}

std::vector<QuantizedWeight> Weights::convert(Parts parts, std::int64_t columns) {
  const Scheme& scheme = *scheme_of(parts.front().name);
  const FormatTraits& traits = traits_of(scheme.format);
  // Parts are stacked only if each gets the scales that it would get alone.
  const auto can_stack = [&](const LinearDescription::Part& part) {
    const Scheme& own = *scheme_of(part.name);
    return own.format == scheme.format && own.group_size == scheme.group_size &&
           !traits.has_global_scale && part.rows % traits.group_rows == 0 &&
           part.rows == part.stored_rows;
  };
  if (parts.size() > 1 && !std::ranges::all_of(parts, can_stack)) {
    std::vector<QuantizedWeight> weights;
    for (const auto& part : parts) {
      weights.push_back(convert({&part, 1}, columns).front());
    }
    return weights;
  }
  // Quantising runs on the CPU, so the device need never hold the 16-bit values.
  const Tensor values = stage(parts, columns, host_stream_.device());
  host_stream_.synchronize();
  const QuantizeOptions options{
      .group_size = scheme.group_size,
      .symmetric = traits.is_integer() && scheme.shift == GroupShift::none};
  return {naming(parts, [&] { return quantize(values, scheme.format, stream_, options); })};
}

std::vector<QuantizedWeight> Weights::unpack_or_convert(Parts parts, std::int64_t columns) {
  const std::string& module = parts.front().name;
  if (scheme_of(module)->in_blocks) {
    return unpack_blocks(parts, columns);
  }
  return scheme_of(module)->packing != nullptr && find_module(module) ? unpack(parts, columns)
                                                                      : convert(parts, columns);
}

std::vector<QuantizedWeight> Weights::load_quantized(Parts parts, std::int64_t columns) {
  std::vector<QuantizedWeight> weights = unpack_or_convert(parts, columns);
  for (const QuantizedWeight& weight : weights) {
    bytes_ += weight.nbytes();
    formats_.insert(weight.format());
  }
  return weights;
}

QuantizedWeight Weights::stack_quantized(Parts experts, std::int64_t columns) {
  std::vector<QuantizedWeight> matrices;
  for (const auto& part : experts) {
    if (!is_quantized(part.name)) {
      fail_unsupported("{} is not quantised, but other experts of its layer are", part.name);
    }
    // Quantising takes far longer than copying, and random experts need not differ.
    const bool repeats = !matrices.empty() && !find_module(part.name);
    matrices.push_back(repeats ? matrices.front() : unpack_or_convert({&part, 1}, columns).front());
  }
  QuantizedWeight stack =
      naming(experts.first(1), [&] { return QuantizedWeight::stack(matrices, stream_); });
  bytes_ += stack.nbytes();
  formats_.insert(stack.format());
  return stack;
}

Tensor Weights::load_widened(const LinearDescription::Part& part, std::int64_t columns) {
  const Parts alone(&part, 1);
  const Tensor values = is_quantized(part.name)
                            ? unpack_or_convert(alone, columns).front().dequantize(stream_)
                            : stage(alone, columns, device());
  Tensor tensor = Tensor::empty(values.shape(), activations_, device());
  copy(values, tensor, stream_);
  bytes_ += tensor.element_count() * size_of(activations_);
  return tensor;
}

}  // namespace treadle::engine
