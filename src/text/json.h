// Reading and writing JSON, without a heavy header.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

namespace treadle {

inline constexpr std::size_t kMaxJsonBytes = std::size_t{256} << 20;
inline constexpr std::size_t kMaxJsonValues = 8'000'000;
inline constexpr std::size_t kMaxJsonDepth = 128;

struct JsonDocument;

/// One value of a parsed, immutable document, which it keeps alive: cheap to copy, and safe to read
/// from many threads. A string_view that it returns lasts as long as any value of the document.
///
/// An accessor that meets the wrong kind of value throws invalid_argument, naming the file and the
/// path to the value: `config.json: rope_scaling.factor must be a number, but is a string`.
class Json {
 public:
  enum class Kind : std::uint8_t { null, boolean, integer, real, string, array, object };
  class Iterator;
  class Range;

  /// Accepts a UTF-8 byte-order mark and Python's NaN and Infinity. Messages call the text
  /// `origin`.
  static Json parse(std::string_view text, std::string origin);

  /// A null that belongs to no document.
  Json() = default;

  Kind kind() const;
  bool is_null() const { return kind() == Kind::null; }
  bool is_bool() const { return kind() == Kind::boolean; }
  bool is_integer() const { return kind() == Kind::integer; }
  bool is_number() const { return kind() == Kind::integer || kind() == Kind::real; }
  bool is_string() const { return kind() == Kind::string; }
  bool is_array() const { return kind() == Kind::array; }
  bool is_object() const { return kind() == Kind::object; }

  bool as_bool() const;
  /// Also takes a real with a whole value, such as 4096.0.
  std::int64_t as_int() const;
  /// As above, and fails outside [min, max].
  std::int64_t as_int(std::int64_t min, std::int64_t max) const;
  double as_double() const;
  /// Always valid UTF-8.
  std::string_view as_string() const;

  /// The number of elements of an array, or of members of an object.
  std::size_t size() const;
  /// An array's element; fails beyond the end.
  Json at(std::size_t index) const;
  /// An array's elements.
  Range elements() const;
  /// An object's values in the file's order, repeated keys included. Each knows its key().
  Range members() const;
  /// The key of this value in its object; empty elsewhere.
  std::string_view key() const;

  /// An object's member, or nothing if it is absent *or null*. Of repeated keys the last counts.
  /// The search is linear: walk a large object with members().
  std::optional<Json> find(std::string_view key) const;
  /// Whether an object has the key, even with a null value.
  bool contains(std::string_view key) const;
  /// An object's member, which may be null; fails if it is absent.
  Json at(std::string_view key) const;

  /// A member's value, or `fallback` if it is absent or null.
  bool bool_or(std::string_view key, bool fallback) const;
  std::int64_t int_or(std::string_view key, std::int64_t fallback) const;
  double double_or(std::string_view key, double fallback) const;
  std::string_view string_or(std::string_view key, std::string_view fallback) const;

  /// The file and the path to this value, as in `config.json: layer_types[3]`.
  std::string where() const;
  /// Throws invalid_argument with the message `<where()> <problem>`.
  [[noreturn]] void reject(std::string_view problem) const;

  /// This value as compact JSON text.
  std::string dump() const;

 private:
  friend class JsonWriter;

  Json(std::shared_ptr<const JsonDocument> document, std::uint32_t node)
      : document_(std::move(document)), node_(node) {}

  void expect(Kind wanted) const;
  Json child(std::size_t index) const;
  std::optional<Json> member(std::string_view key) const;

  std::shared_ptr<const JsonDocument> document_;
  std::uint32_t node_ = 0;
};

class Json::Iterator {
 public:
  Iterator(const Json* parent, std::size_t index) : parent_(parent), index_(index) {}
  Json operator*() const { return parent_->child(index_); }
  void operator++() { ++index_; }
  bool operator==(const Iterator&) const = default;

 private:
  const Json* parent_;
  std::size_t index_;
};

class Json::Range {
 public:
  explicit Range(Json parent) : parent_(std::move(parent)) {}
  Iterator begin() const { return {&parent_, 0}; }
  Iterator end() const { return {&parent_, parent_.size()}; }

 private:
  Json parent_;
};

/// Builds compact JSON text on one line, and places the commas. The result is valid whatever the
/// values: bytes that are not UTF-8 become U+FFFD, and NaN and the infinities become null.
class JsonWriter {
 public:
  JsonWriter& begin_object() { return open("{"); }
  JsonWriter& end_object() { return close('}'); }
  JsonWriter& begin_array() { return open("["); }
  JsonWriter& end_array() { return close(']'); }
  JsonWriter& key(std::string_view name);

  JsonWriter& null() { return token("null"); }
  JsonWriter& boolean(bool value) { return token(value ? "true" : "false"); }
  JsonWriter& integer(std::int64_t value);
  /// The shortest digits that read back as the same value of that type.
  JsonWriter& number(double value);
  JsonWriter& number(float value);
  JsonWriter& string(std::string_view value);
  JsonWriter& value(const Json& value);

  const std::string& text() const { return text_; }

 private:
  JsonWriter& token(std::string_view text);
  JsonWriter& open(std::string_view bracket);
  JsonWriter& close(char bracket);

  std::string text_;
  bool needs_comma_ = false;
};

/// Appends a character as it is written inside a JSON string.
void append_json_char(std::string& text, char32_t code_point);

}  // namespace treadle
