#pragma once

#include <concepts>
#include <cstdint>
#include <string>
#include <string_view>

#include "treadle/dtype.h"

namespace treadle::backend::cuda {

/// The compile-time constants of one kernel. A kernel file gets them with `#include "config.h"`:
///
///   Constants().set("kTileRows", 128).set("kCausal", true).set("Element", DType::bf16)
///
/// becomes, in namespace treadle::backend::cuda,
///
///   struct Config {
///     static constexpr int kTileRows = 128;
///     static constexpr bool kCausal = true;
///     using Element = bf16;
///   };
///
/// The types are float, f16, bf16, int32_t, int64_t and, for the types of one byte, uint8_t.
class Constants {
 public:
  /// An `int`, or an `int64_t` if the value needs one.
  template <std::integral Integer>
  Constants& set(std::string_view name, Integer value) {
    return set_integer(name, static_cast<std::int64_t>(value));
  }
  Constants& set(std::string_view name, bool value);
  /// It must be finite.
  Constants& set(std::string_view name, float value);
  Constants& set(std::string_view name, DType dtype);
  /// A macro, for what a constant cannot do.
  Constants& define(std::string_view name, std::string_view text);
  /// Sets kInvariant. If it holds, the compiler fuses no multiplication with an addition by itself,
  /// so an expression rounds alike in every kernel that has it.
  Constants& set_invariant(bool is_invariant);
  /// What that leaves among the members, for the compiler to find.
  static constexpr std::string_view kInvariantMember = "bool kInvariant = true;";

  /// The members of Config, as source text.
  const std::string& members() const { return members_; }

 private:
  Constants& set_integer(std::string_view name, std::int64_t value);

  std::string members_;
};

}  // namespace treadle::backend::cuda
