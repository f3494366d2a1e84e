// What the operations share: argument checks, and the step from tensors to a spec's layouts.
#pragma once

#include <string_view>

#include "backends/backend.h"
#include "core/fail.h"
#include "runtime/call.h"
#include "treadle/tensor.h"

namespace treadle::ops {

using runtime::Call;
inline constexpr Call::Presence kOptional = Call::Presence::optional;
inline constexpr Call::Presence kRequired = Call::Presence::required;

/// The largest heads: of queries and keys, and of values and results.
inline constexpr int kMaxKeyDim = 576;
inline constexpr int kMaxValueDim = 512;

struct SpecFactory {
  template <typename OperationSpec>
  static OperationSpec make(bool batch_invariant = false) {
    return OperationSpec{backend::Spec(batch_invariant)};
  }
};

/// One tensor argument. Each check throws in the name of the operation and the argument.
class Checked {
 public:
  /// Throws if the tensor was not given.
  Checked(const char* operation, const char* name, const Tensor& tensor);

  const Checked& floating() const;
  const Checked& dtype(DType expected) const;
  /// `axes` names them for the message, as in "[tokens, heads, d]".
  const Checked& rank(int expected, std::string_view axes) const;
  const Checked& shape(const Dims& expected) const;
  const Checked& contiguous_last_axis() const;

  /// A contiguous vector of `length`.
  backend::VectorLayout vector(std::int64_t length) const;
  /// A contiguous i32 vector with batch + 1 entries. Returns the batch.
  std::int64_t starts() const;
  /// The last axis is contiguous, and the others make one.
  backend::RowsLayout rows() const;
  /// [outer, token, head, :] or [token, head, :], with a contiguous last axis.
  backend::HeadsLayout heads() const;
  /// The f32 log-sum-exp of `values`, which has one more axis.
  backend::HeadsLayout log_sum_exp(const Dims& values) const;

  /// Throws "<operation>: expected <name> to <expectation>, got <tensor>".
  [[noreturn]] void refuse(std::string_view expectation) const;

 private:
  const char* operation_;
  const char* name_;
  const Tensor& tensor_;
};

/// Stands in a slot that a form of an operation does not have.
const Tensor& no_tensor();

/// 0 for an axis of size 1.
std::int64_t effective_stride(const Tensor& tensor, int axis);

/// Lengths and counts are 32-bit in device memory.
void check_fits_int32(const char* operation, const char* what, std::int64_t value);

void check_finite(const char* operation, const char* what, double value);
void check_not_negative(const char* operation, const char* what, double value);

/// Refuses head sizes that no back end has.
int checked_head_dim(const char* operation, std::int64_t head_dim, int most = kMaxValueDim);

}  // namespace treadle::ops
