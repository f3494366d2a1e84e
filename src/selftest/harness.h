// What a case is, and what it has at hand while it runs.
#pragma once

#include <fmt/format.h>

#include <cstdint>
#include <functional>
#include <initializer_list>
#include <string>
#include <string_view>
#include <vector>

#include "selftest/selftest.h"
#include "treadle/kernels.h"

namespace treadle::selftest {

/// SplitMix64's step, which also serves as a hash.
constexpr std::uint64_t mix(std::uint64_t x) {
  x += 0x9e3779b97f4a7c15U;
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9U;
  x = (x ^ (x >> 27)) * 0x94d049bb133111ebU;
  return x ^ (x >> 31);
}

std::uint64_t hash(std::string_view text);

/// The same numbers with every compiler and standard library.
class Random {
 public:
  explicit Random(std::uint64_t seed) : state_(mix(seed)) {}

  std::uint64_t next() { return mix(state_++); }
  /// From `low` to `high`, both included.
  std::int64_t between(std::int64_t low, std::int64_t high) {
    return low + static_cast<std::int64_t>(next() % static_cast<std::uint64_t>(high - low + 1));
  }
  bool chance(double probability) {
    return static_cast<double>(next() >> 11) * 0x1p-53 < probability;
  }
  template <typename Value>
  Value pick(std::initializer_list<Value> values) {
    return values.begin()[next() % values.size()];
  }
  /// Uniform, with mean 0 and the given standard deviation.
  std::vector<float> values(std::int64_t count, float deviation = 1.0F);
  /// 0 to count - 1, shuffled.
  std::vector<std::int64_t> permutation(std::int64_t count);

 private:
  std::uint64_t state_;
};

/// Thrown by a case that finds a wrong result.
struct Failure {
  std::string message;
};

/// Thrown by a case that this machine cannot run.
struct Skip {
  std::string reason;
};

void require(bool condition, std::string_view what);

struct Context {
  Device device;
  Stream stream;
  Size size;
  Random random;  ///< Seeded by the case's name.
  std::vector<Launch> launches;
  std::string force{};  ///< The choices that are forced for the whole case.

  /// Runs `calls`, and keeps their launches for the report.
  void trace(const std::function<void()>& calls);
  /// Requires that the stream reports a fault in the work so far, only once, and with `text` in its
  /// message.
  void expect_fault(std::string_view text = {});
  /// Skips the case unless the device has this much free memory.
  void need_memory(std::int64_t bytes) const;
};

/// How a case makes its call.
enum class Call {
  planned,   ///< Through a plan, with a guarded workspace full of NaN.
  direct,    ///< Through the one-call function.
  graph,     ///< Recorded, then replayed on changing inputs.
  repeated,  ///< Planned, many times over, for the same bits each time.
};

struct Case {
  std::string name;
  Size size = Size::small;
  std::string force;
  std::function<void(Context&)> body;
};

/// The list of cases for one kind of device.
struct Suite {
  DeviceKind device_kind = DeviceKind::cpu;
  std::vector<Case> cases;

  void add(std::string name, std::function<void(Context&)> body, Size size = Size::small,
           std::string force = {});
};

/// The size that suits a case of so many multiply-adds.
constexpr Size size_for(std::int64_t multiply_adds) {
  if (multiply_adds <= 3'000'000) {
    return Size::small;
  }
  return multiply_adds <= 200'000'000'000 ? Size::normal : Size::huge;
}

inline constexpr DType kFloatingTypes[] = {DType::f32, DType::f16, DType::bf16};

void add_tensor_cases(Suite& suite);
void add_matmul_cases(Suite& suite);
void add_quantized_cases(Suite& suite);
void add_route_cases(Suite& suite);
void add_experts_cases(Suite& suite);
void add_fp8_cases(Suite& suite);
void add_attention_cases(Suite& suite);
void add_layer_cases(Suite& suite);
void add_elementwise_cases(Suite& suite);
void add_append_cases(Suite& suite);
void add_recurrent_cases(Suite& suite);
void add_sample_cases(Suite& suite);
void add_invariance_cases(Suite& suite);
void add_runtime_cases(Suite& suite);

}  // namespace treadle::selftest
