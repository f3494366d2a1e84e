#include "text/json.h"

#include <array>
#include <cmath>
#include <limits>
#include <map>
#include <nlohmann/json.hpp>
#include <utility>
#include <vector>

#include "core/fail.h"
#include "text/utf8.h"

namespace treadle {

/// All values in three flat arrays, so that a vocabulary costs a handful of allocations.
struct JsonDocument {
  struct Slice {
    std::uint32_t offset;
    std::uint32_t size;
  };
  struct Node {
    Json::Kind kind = Json::Kind::null;
    std::uint32_t parent = 0;
    Slice key{};
    union {
      std::int64_t integer = 0;  // Booleans too.
      double real;
      Slice slice;  // A string's part of `strings`, or a container's part of `children`.
    };
  };

  std::string_view text(Slice slice) const { return {strings.data() + slice.offset, slice.size}; }

  std::string origin;
  std::vector<Node> nodes;  // The root is first.
  std::vector<std::uint32_t> children;
  std::string strings;
  /// By node: the digits of the integers beyond 64 bits, which are read as reals.
  std::map<std::uint32_t, std::string> long_integers;
};

namespace {

using Kind = Json::Kind;

// The parser knows only standard JSON, so Python's words reach it as zeros that nobody would write.
struct PythonConstant {
  std::string_view word;
  std::string_view stand_in;
  double value;
};
constexpr std::array<PythonConstant, 3> kPythonConstants{{
    {"NaN", "0e00000001", std::numeric_limits<double>::quiet_NaN()},
    {"Infinity", "0e00000002", std::numeric_limits<double>::infinity()},
    {"-Infinity", "0e00000003", -std::numeric_limits<double>::infinity()},
}};

std::string replace_python_constants(std::string_view text) {
  std::string result;
  bool in_string = false;
  while (!text.empty()) {
    std::string_view taken = text.substr(0, in_string && text[0] == '\\' ? 2 : 1);
    std::string_view written = taken;
    if (taken == "\"") {
      in_string = !in_string;
    } else if (!in_string) {
      for (const PythonConstant& constant : kPythonConstants) {
        if (text.starts_with(constant.word)) {
          taken = constant.word;
          written = constant.stand_in;
        }
      }
    }
    result += written;
    text.remove_prefix(taken.size());
  }
  return result;
}

/// Refuses what is too large or too deep, in a small part of the time that parsing it would take.
void check_limits(std::string_view text, const std::string& origin) {
  std::size_t values = 1;
  std::ptrdiff_t depth = 0;
  char previous = ' ';
  for (std::size_t index = 0; index < text.size(); ++index) {
    const char character = text[index];
    if (static_cast<unsigned char>(character) <= ' ') {
      continue;
    }
    const bool closes = character == ']' || character == '}';
    const bool starts_item = previous == ',' || previous == '[' || previous == '{';
    if (starts_item && !closes && ++values > kMaxJsonValues) {
      fail_invalid("{} has more than the limit of {} values", origin, kMaxJsonValues);
    }
    depth += character == '[' || character == '{' ? 1 : (closes ? -1 : 0);
    if (std::cmp_greater(depth, kMaxJsonDepth)) {
      fail_invalid("{} is nested deeper than the limit of {}", origin, kMaxJsonDepth);
    }
    if (character == '"') {
      for (++index; index < text.size() && text[index] != '"'; ++index) {
        index += text[index] == '\\' ? 1 : 0;
      }
    }
    previous = character;
  }
}

/// Receives the parser's events and fills a document.
class DocumentBuilder {
 public:
  explicit DocumentBuilder(JsonDocument& document) : document_(document) {}

  /// The syntax error in `text`, or an empty string.
  std::string parse(std::string_view text) {
    nlohmann::json::sax_parse(text.data(), text.data() + text.size(), this);
    return error_;
  }

  bool null() {
    add(Kind::null);
    return true;
  }
  bool boolean(bool value) {
    add(Kind::boolean).integer = value ? 1 : 0;
    return true;
  }
  bool number_integer(std::int64_t value) {
    add(Kind::integer).integer = value;
    return true;
  }
  bool number_unsigned(std::uint64_t value) {
    return std::in_range<std::int64_t>(value)
               ? number_integer(static_cast<std::int64_t>(value))
               : number_float(static_cast<double>(value), fmt::format("{}", value));
  }
  bool number_float(double value, std::string_view spelling) {
    for (const PythonConstant& constant : kPythonConstants) {
      if (spelling == constant.stand_in) {
        value = constant.value;
      }
    }
    add(Kind::real).real = value;
    if (spelling.find_first_not_of("-0123456789") == std::string_view::npos) {
      document_.long_integers.emplace(pending_.back(), spelling);
    }
    return true;
  }
  bool string(const std::string& value) {
    const JsonDocument::Slice slice = store(value);
    add(Kind::string).slice = slice;
    return true;
  }
  bool key(const std::string& name) {
    key_ = store(name);
    return true;
  }
  bool binary(const nlohmann::json::binary_t&) { return false; }
  bool start_object(std::size_t) { return open(Kind::object); }
  bool start_array(std::size_t) { return open(Kind::array); }
  bool end_object() { return close(); }
  bool end_array() { return close(); }

  bool parse_error(std::size_t, const std::string&, const std::exception& error) {
    // Leave out the library's error number, and its quotation of the input, which may be huge.
    std::string_view message = error.what();
    message.remove_prefix(message.find(' ') + 1);
    error_ = message.substr(0, std::min<std::size_t>(message.find("; last read"), 300));
    return false;
  }

 private:
  struct OpenContainer {
    std::uint32_t node;
    std::size_t first_pending;
  };

  JsonDocument::Slice store(const std::string& text) {
    const auto offset = static_cast<std::uint32_t>(document_.strings.size());
    document_.strings += text;
    return {offset, static_cast<std::uint32_t>(text.size())};
  }

  JsonDocument::Node& add(Kind kind) {
    pending_.push_back(static_cast<std::uint32_t>(document_.nodes.size()));
    JsonDocument::Node& node = document_.nodes.emplace_back();
    node.kind = kind;
    node.parent = open_.empty() ? 0 : open_.back().node;
    node.key = std::exchange(key_, {});
    return node;
  }

  bool open(Kind kind) {
    add(kind);
    open_.push_back({pending_.back(), pending_.size()});
    return true;
  }

  bool close() {
    const auto [node, first] = open_.back();
    open_.pop_back();
    document_.nodes[node].slice = {static_cast<std::uint32_t>(document_.children.size()),
                                   static_cast<std::uint32_t>(pending_.size() - first)};
    document_.children.insert(document_.children.end(), pending_.begin() + first, pending_.end());
    pending_.resize(first);
    return true;
  }

  JsonDocument& document_;
  std::vector<OpenContainer> open_;
  std::vector<std::uint32_t> pending_;  // The children so far of every open container.
  JsonDocument::Slice key_{};
  std::string error_;
};

std::string_view describe(Kind kind) {
  constexpr std::array<std::string_view, 7> kNames{
      "null", "true or false", "an integer", "a number", "a string", "a list", "an object"};
  return kNames.at(static_cast<std::size_t>(kind));
}

std::string path_to(const JsonDocument& document, std::uint32_t index) {
  if (index == 0) {
    return {};
  }
  const JsonDocument::Node& node = document.nodes[index];
  const JsonDocument::Node& parent = document.nodes[node.parent];
  const std::string above = path_to(document, node.parent);
  if (parent.kind == Kind::object) {
    return fmt::format("{}{}{}", above, above.empty() ? "" : ".", document.text(node.key));
  }
  const auto siblings = document.children.begin() + parent.slice.offset;
  return fmt::format("{}[{}]", above,
                     std::find(siblings, siblings + parent.slice.size, index) - siblings);
}

}  // namespace

Json Json::parse(std::string_view text, std::string origin) {
  if (text.size() > kMaxJsonBytes) {
    fail_invalid("{} has {} bytes, more than the limit of {}", origin, text.size(), kMaxJsonBytes);
  }
  if (text.starts_with("\xff\xfe") || text.starts_with("\xfe\xff")) {
    fail_invalid("{} is UTF-16 text; save it as UTF-8", origin);
  }
  // The parser would take a zero byte for the end of the text.
  if (const std::size_t zero = text.find('\0'); zero != std::string_view::npos) {
    fail_invalid("{} is not valid JSON: byte {} is zero", origin, zero);
  }
  check_limits(text, origin);
  auto document = std::make_shared<JsonDocument>();
  document->origin = std::move(origin);
  std::string error = DocumentBuilder(*document).parse(text);
  if (error.ends_with("invalid literal") || error.ends_with("after '-'")) {
    *document = {.origin = document->origin};
    error = DocumentBuilder(*document).parse(replace_python_constants(text));
  }
  if (!error.empty()) {
    fail_invalid("{} is not valid JSON: {}", document->origin, error);
  }
  return {std::move(document), 0};
}

Kind Json::kind() const {
  return document_ ? document_->nodes[node_].kind : Kind::null;
}

void Json::expect(Kind wanted) const {
  if (kind() != wanted) {
    reject(fmt::format("must be {}, but is {}", describe(wanted),
                       is_bool() || is_number() ? dump() : std::string(describe(kind()))));
  }
}

bool Json::as_bool() const {
  expect(Kind::boolean);
  return document_->nodes[node_].integer != 0;
}

std::int64_t Json::as_int() const {
  if (kind() == Kind::real) {
    const double value = document_->nodes[node_].real;
    if (std::abs(value) <= 0x1p53 && value == std::trunc(value)) {
      return static_cast<std::int64_t>(value);
    }
  }
  expect(Kind::integer);
  return document_->nodes[node_].integer;
}

std::int64_t Json::as_int(std::int64_t min, std::int64_t max) const {
  const std::int64_t value = as_int();
  if (value < min || value > max) {
    reject(fmt::format("must be from {} to {}, but is {}", min, max, value));
  }
  return value;
}

double Json::as_double() const {
  if (is_integer()) {
    return static_cast<double>(as_int());
  }
  expect(Kind::real);
  return document_->nodes[node_].real;
}

std::string_view Json::as_string() const {
  expect(Kind::string);
  return document_->text(document_->nodes[node_].slice);
}

std::size_t Json::size() const {
  if (!is_object()) {
    expect(Kind::array);
  }
  return document_->nodes[node_].slice.size;
}

Json Json::child(std::size_t index) const {
  return {document_, document_->children[document_->nodes[node_].slice.offset + index]};
}

Json Json::at(std::size_t index) const {
  expect(Kind::array);
  if (index >= size()) {
    reject(fmt::format("must have at least {} elements, but has {}", index + 1, size()));
  }
  return child(index);
}

Json::Range Json::elements() const {
  expect(Kind::array);
  return Range(*this);
}

Json::Range Json::members() const {
  expect(Kind::object);
  return Range(*this);
}

std::string_view Json::key() const {
  return document_ ? document_->text(document_->nodes[node_].key) : std::string_view();
}

std::optional<Json> Json::member(std::string_view key) const {
  expect(Kind::object);
  for (std::size_t index = size(); index-- > 0;) {
    if (Json value = child(index); value.key() == key) {
      return value;
    }
  }
  return std::nullopt;
}

std::optional<Json> Json::find(std::string_view key) const {
  const std::optional<Json> value = member(key);
  return value && !value->is_null() ? value : std::nullopt;
}

bool Json::contains(std::string_view key) const {
  return member(key).has_value();
}

Json Json::at(std::string_view key) const {
  std::optional<Json> value = member(key);
  if (!value) {
    reject(fmt::format("lacks the key \"{}\"", key));
  }
  return *std::move(value);
}

bool Json::bool_or(std::string_view key, bool fallback) const {
  const std::optional<Json> value = find(key);
  return value ? value->as_bool() : fallback;
}

std::int64_t Json::int_or(std::string_view key, std::int64_t fallback) const {
  const std::optional<Json> value = find(key);
  return value ? value->as_int() : fallback;
}

double Json::double_or(std::string_view key, double fallback) const {
  const std::optional<Json> value = find(key);
  return value ? value->as_double() : fallback;
}

std::string_view Json::string_or(std::string_view key, std::string_view fallback) const {
  const std::optional<Json> value = find(key);
  return value ? value->as_string() : fallback;
}

std::string Json::where() const {
  if (!document_) {
    return "a missing JSON value";
  }
  return node_ == 0 ? document_->origin
                    : fmt::format("{}: {}", document_->origin, path_to(*document_, node_));
}

void Json::reject(std::string_view problem) const {
  fail_invalid("{} {}", where(), problem);
}

std::string Json::dump() const {
  return JsonWriter().value(*this).text();
}

JsonWriter& JsonWriter::token(std::string_view text) {
  if (std::exchange(needs_comma_, true)) {
    text_ += ',';
  }
  text_ += text;
  return *this;
}

JsonWriter& JsonWriter::open(std::string_view bracket) {
  token(bracket);
  needs_comma_ = false;
  return *this;
}

JsonWriter& JsonWriter::close(char bracket) {
  text_ += bracket;
  needs_comma_ = true;
  return *this;
}

JsonWriter& JsonWriter::key(std::string_view name) {
  string(name);
  text_ += ':';
  needs_comma_ = false;
  return *this;
}

JsonWriter& JsonWriter::integer(std::int64_t value) {
  return token(fmt::format("{}", value));
}

JsonWriter& JsonWriter::number(double value) {
  return std::isfinite(value) ? token(fmt::format("{}", value)) : null();
}

JsonWriter& JsonWriter::number(float value) {
  return std::isfinite(value) ? token(fmt::format("{}", value)) : null();
}

JsonWriter& JsonWriter::string(std::string_view value) {
  token("\"");
  while (!value.empty()) {
    const Utf8Char next = first_utf8_char(value);
    append_json_char(text_, next.code_point);
    value.remove_prefix(next.size);
  }
  text_ += '"';
  return *this;
}

JsonWriter& JsonWriter::value(const Json& value) {
  switch (value.kind()) {
    case Kind::null:
      return null();
    case Kind::boolean:
      return boolean(value.as_bool());
    case Kind::integer:
      return integer(value.as_int());
    case Kind::real: {
      const auto& long_integers = value.document_->long_integers;
      if (const auto digits = long_integers.find(value.node_); digits != long_integers.end()) {
        return token(digits->second);
      }
      // 1.0 must not come back as the integer 1.
      const std::string digits = JsonWriter().number(value.as_double()).text();
      return token(digits.find_first_of(".en") == std::string::npos ? digits + ".0" : digits);
    }
    case Kind::string:
      return string(value.as_string());
    case Kind::array:
      begin_array();
      for (const Json& element : value.elements()) {
        this->value(element);
      }
      return end_array();
    case Kind::object:
      break;
  }
  begin_object();
  for (const Json& member : value.members()) {
    key(member.key()).value(member);
  }
  return end_object();
}

void append_json_char(std::string& text, char32_t code_point) {
  constexpr std::u32string_view kEscaped = U"\"\\\b\f\n\r\t";
  constexpr std::string_view kLetters = "\"\\bfnrt";
  if (const std::size_t index = kEscaped.find(code_point); index != std::u32string_view::npos) {
    text += '\\';
    text += kLetters[index];
  } else if (code_point < 0x20) {
    text += fmt::format("\\u{:04x}", static_cast<unsigned>(code_point));
  } else {
    append_utf8_char(text, code_point);
  }
}

}  // namespace treadle
