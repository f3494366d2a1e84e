#include "engine/checkpoint/safetensors.h"

#include <algorithm>
#include <array>
#include <bit>
#include <limits>
#include <unordered_set>

#include "core/fail.h"
#include "engine/support/files.h"
#include "text/json.h"

namespace treadle::engine {
namespace {

static_assert(std::endian::native == std::endian::little, "tensors are used as the file has them");

constexpr std::size_t kLengthBytes = 8;
constexpr std::int64_t kMaxInt = std::numeric_limits<std::int64_t>::max();

struct TypeInfo {
  std::string_view name;
  std::size_t size;
};
// In the order of StoredType.
constexpr std::array<TypeInfo, 16> kTypes{{
    {"F32", 4},
    {"F16", 2},
    {"BF16", 2},
    {"F64", 8},
    {"F8_E4M3", 1},
    {"F8_E5M2", 1},
    {"F8_E8M0", 1},
    {"BOOL", 1},
    {"I8", 1},
    {"I16", 2},
    {"I32", 4},
    {"I64", 8},
    {"U8", 1},
    {"U16", 2},
    {"U32", 4},
    {"U64", 8},
}};

StoredType parse_type(const Json& name) {
  for (std::size_t index = 0; index < kTypes.size(); ++index) {
    if (kTypes[index].name == name.as_string()) {
      return static_cast<StoredType>(index);
    }
  }
  fail_unsupported("{} is {}, which is not supported", name.where(), name.dump());
}

[[noreturn]] void fail_truncated(const std::string& origin, std::uint64_t has,
                                 std::uint64_t needs) {
  fail_invalid(
      "{} is cut short: it has {} bytes and needs at least {}; delete it and fetch it again",
      origin, has, needs);
}

/// The JSON text at the start of the file.
std::string_view find_header(std::string_view file, const std::string& origin) {
  reject_git_lfs_pointer(file, origin);
  if (file.size() < kLengthBytes + 2) {
    fail_truncated(origin, file.size(), kLengthBytes + 2);
  }
  if (file[kLengthBytes] != '{') {
    fail_invalid("{} is not a safetensors file{}", origin,
                 file.starts_with("GGUF")         ? ", but a GGUF file"
                 : file.starts_with("PK\x03\x04") ? ", but a PyTorch or ZIP archive"
                 : file.starts_with("<!")         ? ", but a web page"
                                                  : ": it does not start with a header");
  }
  std::uint64_t length = 0;
  file.copy(reinterpret_cast<char*>(&length), kLengthBytes);
  if (length > kMaxSafetensorsHeaderBytes) {
    fail_invalid("{} declares a header of {} bytes, more than the limit of {}", origin, length,
                 kMaxSafetensorsHeaderBytes);
  }
  if (kLengthBytes + length > file.size()) {
    fail_truncated(origin, file.size(), kLengthBytes + length);
  }
  return file.substr(kLengthBytes, length);
}

/// A header entry. Its offsets count from the end of the header.
struct Entry {
  StoredTensor tensor;
  std::uint64_t begin = 0;
  std::uint64_t end = 0;
};

Entry parse_entry(const Json& json) {
  Entry entry;
  entry.tensor.name = json.key();
  entry.tensor.type = parse_type(json.at("dtype"));

  const Json shape = json.at("shape");
  if (shape.size() > kMaxStoredRank) {
    shape.reject(fmt::format("has more than the limit of {} axes", kMaxStoredRank));
  }
  // The other axes of an empty tensor are bounded too, so that no user of the shape overflows.
  auto bytes = static_cast<std::int64_t>(stored_type_size(entry.tensor.type));
  bool empty = false;
  for (const Json& axis : shape.elements()) {
    const std::int64_t extent = axis.as_int(0, kMaxInt);
    if (extent > kMaxInt / bytes) {
      shape.reject(fmt::format("is too large: {}", shape.dump()));
    }
    bytes *= std::max<std::int64_t>(extent, 1);
    empty = empty || extent == 0;
    entry.tensor.shape.push_back(extent);
  }
  bytes = empty ? 0 : bytes;

  const Json offsets = json.at("data_offsets");
  if (offsets.size() != 2) {
    offsets.reject("must be a beginning and an end");
  }
  const std::int64_t begin = offsets.at(0).as_int(0, kMaxInt);
  const std::int64_t end = offsets.at(1).as_int(begin, kMaxInt);
  if (end - begin != bytes) {
    offsets.reject(fmt::format("span {} bytes, but {} of shape {} takes {}", end - begin,
                               stored_type_name(entry.tensor.type), shape.dump(), bytes));
  }
  entry.begin = begin;
  entry.end = end;
  return entry;
}

}  // namespace

std::string_view stored_type_name(StoredType type) {
  return kTypes.at(static_cast<std::size_t>(type)).name;
}

std::size_t stored_type_size(StoredType type) {
  return kTypes.at(static_cast<std::size_t>(type)).size;
}

void StoredTensor::drop_pages() const {
  if (mapping != nullptr) {
    mapping->drop_pages(bytes);
  }
}

std::vector<StoredTensor> parse_safetensors(std::span<const std::byte> file,
                                            const std::string& origin) {
  const std::string_view text =
      find_header({reinterpret_cast<const char*>(file.data()), file.size()}, origin);
  const Json header = Json::parse(text, origin);

  std::vector<Entry> entries;
  std::unordered_set<std::string_view> names;
  for (const Json& member : header.members()) {
    if (!names.insert(member.key()).second) {
      member.reject("is listed twice");
    }
    if (member.key() != "__metadata__") {
      entries.push_back(parse_entry(member));
    }
  }
  std::sort(entries.begin(), entries.end(), [](const Entry& left, const Entry& right) {
    return std::pair(left.begin, left.end) < std::pair(right.begin, right.end);
  });

  // The format has the tensors fill the rest of the file exactly.
  const std::size_t data_start = kLengthBytes + text.size();
  std::uint64_t covered = 0;
  for (const Entry& entry : entries) {
    if (entry.begin != covered) {
      fail_invalid("{}: {} starts at byte {} of the data, {} the previous tensor ends at {}",
                   origin, entry.tensor.name, entry.begin,
                   entry.begin < covered ? "before" : "leaving a gap after", covered);
    }
    covered = entry.end;
  }
  if (data_start + covered > file.size()) {
    fail_truncated(origin, file.size(), data_start + covered);
  }
  if (data_start + covered < file.size()) {
    fail_invalid("{} has {} bytes after its last tensor; delete it and fetch it again", origin,
                 file.size() - data_start - covered);
  }

  std::vector<StoredTensor> tensors;
  tensors.reserve(entries.size());
  for (Entry& entry : entries) {
    entry.tensor.bytes = file.subspan(data_start + entry.begin, entry.end - entry.begin);
    tensors.push_back(std::move(entry.tensor));
  }
  return tensors;
}

std::vector<StoredTensor> map_safetensors(const std::string& path) {
  const auto file = std::make_shared<const MappedFile>(path);
  std::vector<StoredTensor> tensors = parse_safetensors(file->bytes(), path);
  for (StoredTensor& tensor : tensors) {
    tensor.owner = file;
    tensor.mapping = file.get();
  }
  return tensors;
}

}  // namespace treadle::engine
