// The GGUF file format: typed keys, a record for each tensor, then the tensors' data.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "engine/checkpoint/safetensors.h"
#include "text/json.h"

namespace treadle::engine::gguf {

inline constexpr std::string_view kMagic = "GGUF";
inline constexpr std::uint64_t kMaxHeaderBytes = std::uint64_t{128} << 20;
inline constexpr std::uint64_t kMaxKeys = 1 << 14;
inline constexpr std::uint64_t kMaxTensors = 1 << 16;
/// Of a key, or of a tensor's name.
inline constexpr std::uint64_t kMaxNameBytes = 1024;
inline constexpr std::uint64_t kMaxArrayElements = 4'000'000;
inline constexpr std::uint32_t kMaxRank = 4;
inline constexpr std::int64_t kMaxAlignment = 1 << 20;

/// In the order of the numbers that a file gives them.
enum class ValueType { u8, i8, u16, i16, u32, i32, f32, boolean, string, array, u64, i64, f64 };

/// A key's list of values, as it lies in the header. An accessor fails, naming the key, if the
/// values have another type.
struct Array {
  /// Valid UTF-8.
  std::vector<std::string_view> strings() const;
  /// Finite. Takes any type of number.
  std::vector<double> numbers() const;
  /// For an array of u8 or i8.
  std::string_view raw_bytes() const;

  /// The file and the key.
  std::string where;
  ValueType type = ValueType::u8;
  std::size_t count = 0;
  std::string_view bytes;
};

struct TensorRecord {
  /// Without bytes. Its shape is row-major, so the reverse of the file's.
  StoredTensor tensor;
  /// From the start of the file. The range lies inside it, and overlaps no other.
  std::uint64_t offset = 0;
  std::uint64_t size = 0;
};

struct Header {
  /// Null if the key is absent. Fails if it holds a single value.
  const Array* find_array(std::string_view key) const;
  const Array& array(std::string_view key) const;

  /// An object with every key. An array stands in it as an empty one, and a number that is not
  /// finite as a string, so that whoever expects a number refuses them.
  Json keys;
  std::map<std::string, Array, std::less<>> arrays;
  std::vector<TensorRecord> tensors;
};

/// Checks the header of a file of `file_size` bytes, which begins with `start` and which messages
/// call `origin`. Nothing if the header goes on past `start`. The arrays point into `start`.
std::optional<Header> parse_header(std::string_view start, std::uint64_t file_size,
                                   const std::string& origin);

/// Whether `path` is a regular file, with the ending .gguf or with GGUF's first bytes.
bool is_gguf_file(const std::string& path);

}  // namespace treadle::engine::gguf
