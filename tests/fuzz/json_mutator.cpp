// A libFuzzer mutator for inputs that start with JSON. Changing bytes mostly breaks the syntax, so
// three mutations in four replace, drop or repeat one whole value, and reach the code behind it.
#include <cstdint>
#include <random>
#include <string>
#include <vector>

#include "fuzz/fuzzing.h"
#include "text/json.h"

extern "C" std::size_t LLVMFuzzerMutate(std::uint8_t* data, std::size_t size, std::size_t max_size);

namespace treadle::engine {
namespace {

constexpr std::string_view kEdgeValues = R"([
    null, true, false, [], {}, "", " ", "a", "\u0000", "\u00e9", "\ud83d\ude42", "..", 0, 1, -1, 2,
    3, 255, 256, 1024, 4096, 65536, 4194304, 1073741824, 2147483647, 2147483648, 4294967296,
    9223372036854775807, -9223372036854775808, 0.5, 1e-300, 1e30, 1e300])";

void collect(const Json& value, std::vector<Json>& values) {
  values.push_back(value);
  if (value.is_object() || value.is_array()) {
    for (const Json& child : value.is_object() ? value.members() : value.elements()) {
      collect(child, values);
    }
  }
}

/// Writes a document again, with one value changed.
class Mutation {
 public:
  Mutation(const Json& document, std::minstd_rand& random) : random_(random) {
    collect(document, values_);
    distance_ = static_cast<std::ptrdiff_t>(random_() % values_.size());
    copy(document, false);
  }

  const std::string& text() const { return writer_.text(); }

 private:
  void copy(const Json& value, bool has_key) {
    if (distance_-- == 0) {
      change(value, has_key);
      return;
    }
    if (has_key) {
      writer_.key(value.key());
    }
    if (value.is_object()) {
      writer_.begin_object();
      for (const Json& member : value.members()) {
        copy(member, true);
      }
      writer_.end_object();
    } else if (value.is_array()) {
      writer_.begin_array();
      for (const Json& element : value.elements()) {
        copy(element, false);
      }
      writer_.end_array();
    } else {
      writer_.value(value);
    }
  }

  void change(const Json& value, bool has_key) {
    static const Json edges = Json::parse(kEdgeValues, "edge values");
    const Json& other = values_[random_() % values_.size()];
    const auto start = [&](const Json& named) -> JsonWriter& {
      return has_key ? writer_.key(named.key()) : writer_;
    };
    switch (random_() % 8) {
      case 0:  // Dropped.
        break;
      case 1:
        start(value).value(value);
        start(other).value(other);
        break;
      case 2:
        start(value).value(other);
        break;
      case 3:
      case 4:
        start(value).string(mutate_bytes(value.is_string() ? value.as_string() : ""));
        break;
      default:
        start(value).value(edges.at(random_() % edges.size()));
    }
  }

  static std::string mutate_bytes(std::string_view text) {
    std::string bytes(text);
    bytes.resize(text.size() + 32);
    bytes.resize(
        LLVMFuzzerMutate(reinterpret_cast<std::uint8_t*>(bytes.data()), text.size(), bytes.size()));
    return bytes;
  }

  std::minstd_rand& random_;
  std::vector<Json> values_;
  std::ptrdiff_t distance_ = 0;  // Values to copy before the one that changes.
  JsonWriter writer_;
};

}  // namespace
}  // namespace treadle::engine

extern "C" std::size_t LLVMFuzzerCustomMutator(std::uint8_t* data, std::size_t size,
                                               std::size_t max_size, unsigned seed) {
  using treadle::Json;
  std::minstd_rand random(seed);
  const std::string_view input(reinterpret_cast<const char*>(data), size);
  // What follows a zero byte is the target's own.
  const std::string_view text = input.substr(0, input.find('\0'));
  Json document;
  if (random() % 4 == 0 || !treadle::fuzz::succeeds([&] { document = Json::parse(text, ""); })) {
    return LLVMFuzzerMutate(data, size, max_size);
  }
  std::string result = treadle::engine::Mutation(document, random).text();
  result += input.substr(text.size());
  return result.copy(reinterpret_cast<char*>(data), max_size);
}
