#include "engine/gguf/header.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <unordered_set>
#include <utility>

#include "core/fail.h"
#include "core/weight_formats.h"
#include "engine/support/files.h"
#include "text/utf8.h"

namespace treadle::engine::gguf {
namespace {

static_assert(std::endian::native == std::endian::little, "values are used as the file has them");

constexpr std::string_view kAlignmentKey = "general.alignment";
constexpr std::int64_t kDefaultAlignment = 32;
/// It keeps a tensor's elements and bytes far inside 64 bits.
constexpr std::uint64_t kMaxElements = std::uint64_t{1} << 48;

struct DenseType {
  std::uint32_t number;
  StoredType type;
};
constexpr DenseType kDenseTypes[] = {
    {0, StoredType::f32}, {1, StoredType::f16}, {30, StoredType::bf16}};

/// The types that are refused, to name them.
constexpr std::pair<std::uint32_t, std::string_view> kOtherTypes[] = {
    {9, "Q8_1"},   {15, "Q8_K"},  {16, "IQ2_XXS"}, {17, "IQ2_XS"}, {18, "IQ3_XXS"},
    {19, "IQ1_S"}, {21, "IQ3_S"}, {22, "IQ2_S"},   {24, "I8"},     {25, "I16"},
    {26, "I32"},   {27, "I64"},   {28, "F64"},     {29, "IQ1_M"},  {34, "TQ1_0"},
    {35, "TQ2_0"}, {40, "NVFP4"}, {41, "Q1_0"},    {42, "Q2_0"},   {43, "F8_E4M3"}};

template <typename Value>
Value load(std::string_view bytes) {
  Value value{};
  bytes.copy(reinterpret_cast<char*>(&value), sizeof(value));
  return value;
}

constexpr bool is_number(ValueType type) {
  return type != ValueType::boolean && type != ValueType::string && type != ValueType::array;
}

/// Calls `visit` with a zero of the C++ type of a number or a boolean.
template <typename Visit>
auto with_type(ValueType type, const Visit& visit) {
  switch (type) {
    case ValueType::i8:
      return visit(std::int8_t{});
    case ValueType::u16:
      return visit(std::uint16_t{});
    case ValueType::i16:
      return visit(std::int16_t{});
    case ValueType::u32:
      return visit(std::uint32_t{});
    case ValueType::i32:
      return visit(std::int32_t{});
    case ValueType::f32:
      return visit(float{});
    case ValueType::u64:
      return visit(std::uint64_t{});
    case ValueType::i64:
      return visit(std::int64_t{});
    case ValueType::f64:
      return visit(double{});
    default:
      return visit(std::uint8_t{});
  }
}

bool is_utf8(std::string_view text) {
  return valid_utf8_size(text) == text.size();
}

/// Thrown where the header goes on past the bytes that are at hand.
struct Incomplete {};

class Parser {
 public:
  Parser(std::string_view start, std::uint64_t file_size, const std::string& origin)
      : start_(start), file_size_(file_size), origin_(origin) {}

  Header parse() {
    read_signature();
    const std::uint64_t tensor_count = read_count("tensors", kMaxTensors);
    read_keys(read_count("keys", kMaxKeys));
    std::unordered_set<std::string_view> names;
    for (std::uint64_t index = 0; index < tensor_count; ++index) {
      place_ = fmt::format("the record of tensor {} of {}", index + 1, tensor_count);
      read_record(read_name("the tensor", names));
    }
    place_tensors();
    return std::move(header_);
  }

 private:
  [[noreturn]] void reject(std::string_view problem) const {
    fail_invalid("{}: {}, at byte {}, {}", origin_, place_, field_, problem);
  }

  std::string_view take(std::uint64_t count) {
    if (count > file_size_ - position_) {
      reject(
          fmt::format("runs past the file's end at byte {}; the file is cut short or damaged, "
                      "so delete it and fetch it again",
                      file_size_));
    }
    if (position_ + count > kMaxHeaderBytes) {
      reject(fmt::format("takes the header past the limit of {} bytes", kMaxHeaderBytes));
    }
    if (position_ + count > start_.size()) {
      throw Incomplete();
    }
    return start_.substr(std::exchange(position_, position_ + count), count);
  }

  template <typename Value>
  Value read() {
    field_ = position_;
    return load<Value>(take(sizeof(Value)));
  }

  std::uint64_t read_count(std::string_view what, std::uint64_t limit) {
    const auto count = read<std::uint64_t>();
    if (count > limit) {
      reject(fmt::format("declares {} {}, more than the limit of {}", count, what, limit));
    }
    return count;
  }

  std::string_view read_string() { return take(read<std::uint64_t>()); }

  /// From here on, messages call the place `kind` and this name.
  std::string_view read_name(std::string_view kind, std::unordered_set<std::string_view>& seen) {
    const std::string_view name = take(read_count("bytes of name", kMaxNameBytes));
    const auto is_control = [](unsigned char letter) { return letter < ' '; };
    if (name.empty() || !is_utf8(name) || std::ranges::any_of(name, is_control)) {
      reject("has a name that is empty or is not text");
    }
    place_ = fmt::format("{} {}", kind, name);
    if (!seen.insert(name).second) {
      reject("is listed twice");
    }
    return name;
  }

  void read_signature() {
    reject_git_lfs_pointer(start_, origin_);
    if (file_size_ < kMagic.size() || take(kMagic.size()) != kMagic) {
      fail_invalid(
          "{} is not a GGUF file{}", origin_,
          start_.starts_with("<!") ? ", but a web page" : ": it does not start with \"GGUF\"");
    }
    const auto version = read<std::uint32_t>();
    if (version == 2U << 24 || version == 3U << 24) {
      fail_unsupported("{} is big-endian, which is not supported", origin_);
    }
    if (version != 2 && version != 3) {
      fail_unsupported("{} has version {} of GGUF; Treadle reads versions 2 and 3", origin_,
                       version);
    }
  }

  ValueType read_type() {
    const auto number = read<std::uint32_t>();
    if (number > static_cast<std::uint32_t>(ValueType::f64)) {
      reject(fmt::format("has the value type {}, which GGUF lacks", number));
    }
    return static_cast<ValueType>(number);
  }

  void read_keys(std::uint64_t count) {
    std::unordered_set<std::string_view> keys;
    JsonWriter json;
    json.begin_object();
    for (std::uint64_t index = 0; index < count; ++index) {
      place_ = fmt::format("key {} of {}", index + 1, count);
      const std::string_view key = read_name("the key", keys);
      read_value(key, json.key(key));
    }
    header_.keys = Json::parse(json.end_object().text(), origin_);
  }

  void read_value(std::string_view key, JsonWriter& json) {
    const ValueType type = read_type();
    if (key == kAlignmentKey && type != ValueType::u32 && type != ValueType::i32) {
      reject("must be an integer of 32 bits");
    }
    if (type == ValueType::array) {
      header_.arrays.emplace(key, read_array(key));
      json.begin_array().end_array();
    } else if (type == ValueType::string) {
      const std::string_view text = read_string();
      // A model's name and description have no bearing on its results.
      if (!is_utf8(text) && !key.starts_with("general.")) {
        reject("is not UTF-8 text");
      }
      json.string(text);
    } else if (type == ValueType::boolean) {
      const auto value = read<std::uint8_t>();
      if (value > 1) {
        reject(fmt::format("is a boolean of the value {}", value));
      }
      json.boolean(value == 1);
    } else {
      with_type(type, [&]<typename Number>(Number /*tag*/) { write(read<Number>(), json); });
    }
  }

  template <typename Number>
  static void write(Number number, JsonWriter& json) {
    if constexpr (std::is_floating_point_v<Number>) {
      std::isfinite(number) ? json.number(number) : json.string(fmt::format("{}", number));
    } else if (std::in_range<std::int64_t>(number)) {
      json.integer(static_cast<std::int64_t>(number));
    } else {
      json.number(static_cast<double>(number));
    }
  }

  Array read_array(std::string_view key) {
    Array array{.where = fmt::format("{}: {}", origin_, key), .type = read_type()};
    if (array.type == ValueType::array) {
      reject("is an array of arrays, which is not supported");
    }
    array.count = read_count("elements", kMaxArrayElements);
    const std::uint64_t first = position_;
    if (array.type == ValueType::string) {
      for (std::size_t index = 0; index < array.count; ++index) {
        read_string();
      }
    } else {
      take(array.count * with_type(array.type, [](auto tag) { return sizeof(tag); }));
    }
    array.bytes = start_.substr(first, position_ - first);
    return array;
  }

  void read_record(std::string_view name) {
    TensorRecord record{.tensor = {.name = std::string(name)}};
    const auto rank = read<std::uint32_t>();
    if (rank < 1 || rank > kMaxRank) {
      reject(fmt::format("has {} axes, but must have from 1 to {}", rank, kMaxRank));
    }
    std::uint64_t elements = 1;
    for (std::uint32_t axis = 0; axis < rank; ++axis) {
      const auto extent = read<std::uint64_t>();
      if (extent == 0 || extent > kMaxElements / elements) {
        reject(fmt::format("has an axis of {}, which makes it {}", extent,
                           extent == 0 ? "empty" : "too large"));
      }
      elements *= extent;
      record.tensor.shape.insert(record.tensor.shape.begin(), static_cast<std::int64_t>(extent));
    }
    record.size = read_tensor_type(elements, record.tensor);
    record.offset = read<std::uint64_t>();
    header_.tensors.push_back(std::move(record));
  }

  /// Gives the tensor's size in bytes.
  std::uint64_t read_tensor_type(std::uint64_t elements, StoredTensor& tensor) {
    const auto number = read<std::uint32_t>();
    if (const auto* dense = std::ranges::find(kDenseTypes, number, &DenseType::number);
        dense != std::end(kDenseTypes)) {
      tensor.type = dense->type;
      return elements * stored_type_size(tensor.type);
    }
    for (const FormatTraits& traits : kWeightFormats) {
      if (traits.gguf.bytes != 0 && traits.gguf.type == number) {
        if (tensor.shape.back() % traits.block_size() != 0) {
          reject(fmt::format("is {} with rows of {}, which is no multiple of its block of {}",
                             traits.name, tensor.shape.back(), traits.block_size()));
        }
        tensor.type = StoredType::u8;
        tensor.blocks = traits.format;
        return elements / traits.block_size() * traits.gguf.bytes;
      }
    }
    std::string name = fmt::format("number {}", number);
    for (const auto& [other_number, other_name] : kOtherTypes) {
      name = other_number == number ? std::string(other_name) : name;
    }
    fail_unsupported(
        "{}: {} has the type {}, which is not supported; choose another file of the model, such as "
        "its Q4_K_M or Q8_0",
        origin_, place_, name);
  }

  /// Makes the offsets count from the file's start, and checks them.
  void place_tensors() {
    std::int64_t alignment = kDefaultAlignment;
    if (const auto given = header_.keys.find(kAlignmentKey)) {
      alignment = given->as_int(1, kMaxAlignment);
      if (!std::has_single_bit(static_cast<std::uint64_t>(alignment))) {
        given->reject(fmt::format("must be a power of two, but is {}", given->dump()));
      }
    }
    const std::uint64_t data_start = round_up(static_cast<std::int64_t>(position_), alignment);
    const std::uint64_t data_size = file_size_ - std::min(file_size_, data_start);
    std::ranges::sort(header_.tensors, {}, [](const TensorRecord& record) {
      return std::pair(record.offset, std::string_view(record.tensor.name));
    });
    const TensorRecord* previous = nullptr;
    for (TensorRecord& record : header_.tensors) {
      const std::string& name = record.tensor.name;
      if (record.offset % alignment != 0) {
        fail_invalid("{}: the tensor {} has the offset {}, which is no multiple of {}", origin_,
                     name, record.offset, alignment);
      }
      if (record.offset > data_size || record.size > data_size - record.offset) {
        fail_invalid(
            "{}: the tensor {} has {} bytes at the offset {}, but the data ends at {}; the file is "
            "cut short or damaged, so delete it and fetch it again",
            origin_, name, record.size, record.offset, data_size);
      }
      record.offset += data_start;
      if (previous != nullptr && record.offset < previous->offset + previous->size) {
        fail_invalid("{}: the tensors {} and {} overlap", origin_, previous->tensor.name, name);
      }
      previous = &record;
    }
  }

  std::string_view start_;
  std::uint64_t file_size_;
  const std::string& origin_;
  std::uint64_t position_ = 0;
  /// For messages: what is being read, and where its latest field starts.
  std::string place_ = "the header";
  std::uint64_t field_ = 0;
  Header header_;
};

}  // namespace

std::vector<std::string_view> Array::strings() const {
  if (type != ValueType::string) {
    fail_invalid("{} must hold strings", where);
  }
  std::vector<std::string_view> strings;
  strings.reserve(count);
  for (std::string_view rest = bytes; !rest.empty();) {
    const auto size = load<std::uint64_t>(rest);
    if (!is_utf8(strings.emplace_back(rest.substr(sizeof(size), size)))) {
      fail_invalid("{}[{}] is not UTF-8 text", where, strings.size() - 1);
    }
    rest.remove_prefix(sizeof(size) + size);
  }
  return strings;
}

std::vector<double> Array::numbers() const {
  if (!is_number(type)) {
    fail_invalid("{} must hold numbers", where);
  }
  std::vector<double> numbers(count);
  for (std::size_t index = 0; index < count; ++index) {
    numbers[index] = with_type(type, [&]<typename Number>(Number tag) {
      return static_cast<double>(load<Number>(bytes.substr(index * sizeof(tag))));
    });
    if (!std::isfinite(numbers[index])) {
      fail_invalid("{}[{}] must be finite, but is {}", where, index, numbers[index]);
    }
  }
  return numbers;
}

std::string_view Array::raw_bytes() const {
  if (type != ValueType::u8 && type != ValueType::i8) {
    fail_invalid("{} must hold bytes", where);
  }
  return bytes;
}

const Array* Header::find_array(std::string_view key) const {
  return keys.contains(key) ? &array(key) : nullptr;
}

const Array& Header::array(std::string_view key) const {
  const auto found = arrays.find(key);
  if (found == arrays.end()) {
    keys.at(key).reject("must be an array");
  }
  return found->second;
}

std::optional<Header> parse_header(std::string_view start, std::uint64_t file_size,
                                   const std::string& origin) {
  try {
    return Parser(start, file_size, origin).parse();
  } catch (const Incomplete&) {
    return std::nullopt;
  }
}

bool is_gguf_file(const std::string& path) {
  if (!is_file(path) || path.ends_with(".gguf")) {
    return is_file(path);
  }
  std::string first(kMagic.size(), '\0');
  return ::read(File(path, O_RDONLY).descriptor(), first.data(), first.size()) > 0 &&
         first == kMagic;
}

}  // namespace treadle::engine::gguf
