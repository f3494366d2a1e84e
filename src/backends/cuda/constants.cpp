#include "backends/cuda/constants.h"

#include <fmt/format.h>

#include <utility>

namespace treadle::backend::cuda {
namespace {

std::string_view device_type_name(DType dtype) {
  switch (dtype) {
    case DType::f32:
      return "float";
    case DType::i32:
      return "int32_t";
    case DType::i64:
      return "int64_t";
    case DType::boolean:
    case DType::e4m3:
      return "uint8_t";
    case DType::f16:
    case DType::bf16:
      break;
  }
  return to_string(dtype);
}

}  // namespace

Constants& Constants::set(std::string_view name, bool value) {
  members_ += fmt::format("  static constexpr bool {} = {};\n", name, value);
  return *this;
}

Constants& Constants::set(std::string_view name, float value) {
  members_ += fmt::format("  static constexpr float {} = {:.8e}F;\n", name, value);
  return *this;
}

Constants& Constants::set(std::string_view name, DType dtype) {
  members_ += fmt::format("  using {} = {};\n", name, device_type_name(dtype));
  return *this;
}

Constants& Constants::define(std::string_view name, std::string_view text) {
  members_ += fmt::format("#define {} {}\n", name, text);
  return *this;
}

Constants& Constants::set_invariant(bool is_invariant) {
  return set("kInvariant", is_invariant);
}

Constants& Constants::set_integer(std::string_view name, std::int64_t value) {
  const std::string_view type = std::in_range<int>(value) ? "int" : "int64_t";
  members_ += fmt::format("  static constexpr {} {} = {};\n", type, name, value);
  return *this;
}

}  // namespace treadle::backend::cuda
