// The cases of batch_invariant. Each computes some rows all together, then again in other company
// and by other routes, and allows no difference at all.
#pragma once

#include "selftest/array.h"

namespace treadle::selftest::invariance {

/// Takes the option's value.
using Body = std::function<void(Context&, bool batch_invariant)>;

/// Adds invariance/NAME.
void add(Suite& suite, const std::string& name, const Body& body);
/// Also invariance/without/NAME, which shows that the case fails without the option.
void add_with_control(Suite& suite, const std::string& name, const Body& body);

/// Throws a Failure unless `actual` has the bits of `expected`, and all of those are finite.
void expect_same_bits(std::string_view what, std::span<const float> actual,
                      std::span<const float> expected);

/// `force`, and what is forced for the whole case.
std::string choices(const Context& context, const std::string& force);

/// Some neighbouring rows, and the choices that are forced for them.
struct Piece {
  std::int64_t first = 0;
  std::int64_t count = 0;
  std::string force{};

  Tensor of(const Array& rows) const { return rows.tensor().slice(0, first, first + count); }
  std::span<const float> of(std::span<const float> values, std::int64_t width) const {
    return values.subspan(first * width, count * width);
  }
};

/// Requires that `compute` gives each piece as it gives that part of all `rows`.
void compare_pieces(const Context& context, std::int64_t rows, std::span<const Piece> pieces,
                    const std::function<std::vector<float>(const Piece&)>& compute);

void add_product_cases(Suite& suite);
void add_attention_cases(Suite& suite);

}  // namespace treadle::selftest::invariance
