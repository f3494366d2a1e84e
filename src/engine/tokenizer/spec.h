// A view of tokenizer.json, in which an absent part and a null one mean the same.
#pragma once

#include <cstdint>
#include <string_view>
#include <utility>
#include <vector>

#include "core/fail.h"
#include "engine/tokenizer/unicode.h"
#include "text/json.h"

namespace treadle::engine::tokenizer {

/// An accessor throws, naming the place in the file, if the value is missing or of another kind.
class Spec {
 public:
  explicit Spec(Json value) : json_(std::move(value)) {}

  /// A member of this object. `key` must outlive the result.
  Spec operator[](std::string_view key) const {
    const Json object = value();
    return object.contains(key) ? Spec(object.at(key)) : Spec(object, key);
  }
  Spec at(std::size_t index) const { return Spec(value().at(index)); }
  std::size_t size() const { return value().size(); }
  Json::Range members() const { return value().members(); }

  bool is_null() const { return is_absent_ || json_.is_null(); }
  bool is_text() const { return !is_absent_ && json_.is_string(); }
  bool is_list() const { return !is_absent_ && json_.is_array(); }

  std::string_view text() const { return value().as_string(); }
  double number() const { return value().as_double(); }
  /// In [0, max].
  std::int64_t integer(std::int64_t max) const { return value().as_int(0, max); }
  /// A text of exactly one character.
  std::string_view character() const {
    const std::string_view result = text();
    if (result.empty() || character_length(result[0]) != result.size()) {
      json_.reject("must be one character");
    }
    return result;
  }

  bool flag_or(bool fallback) const { return is_null() ? fallback : json_.as_bool(); }
  std::string_view text_or(std::string_view fallback) const {
    return is_null() ? fallback : text();
  }
  std::int64_t integer_or(std::int64_t fallback, std::int64_t max) const {
    return is_null() ? fallback : integer(max);
  }

  /// The steps of this part in order, with each "Sequence" opened: its steps are under `key`.
  std::vector<Spec> flatten(std::string_view key) const {
    std::vector<Spec> steps;
    if (!is_null()) {
      append_steps(key, steps);
    }
    return steps;
  }

 private:
  // Steps call one another, so this bounds the depth of the stack.
  static constexpr std::size_t kMaxSteps = 64;

  Spec(Json parent, std::string_view absent_key)
      : json_(std::move(parent)), absent_key_(absent_key), is_absent_(true) {}

  Json value() const { return is_absent_ ? json_.at(absent_key_) : json_; }

  void append_steps(std::string_view key, std::vector<Spec>& steps) const {
    if ((*this)["type"].text() == "Sequence") {
      for (const Json& step : (*this)[key].value().elements()) {
        Spec(step).append_steps(key, steps);
      }
    } else if (steps.size() == kMaxSteps) {
      fail_unsupported("a sequence of more than {} {} is not supported", kMaxSteps, key);
    } else {
      steps.push_back(*this);
    }
  }

  Json json_;  // The parent, if this part is absent.
  std::string_view absent_key_;
  bool is_absent_ = false;
};

}  // namespace treadle::engine::tokenizer
