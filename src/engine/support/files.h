// Reading, mapping and writing files. A failure of the system is an io_failure that names the path.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "text/json.h"

namespace treadle::engine {

/// These follow symbolic links.
bool is_file(const std::string& path);
bool is_directory(const std::string& path);

std::string join_path(std::string_view folder, std::string_view name);
/// What comes before the last slash; "." without one.
std::string parent_path(std::string_view path);

/// Whether `name`, joined to a folder, stays inside it: no root, no "..", no control character.
bool is_contained_path(std::string_view name);

/// The files in a folder and in the folders just inside it, by their paths from there. Those that
/// cannot be read are left out.
std::vector<std::string> list_files(const std::string& folder);

/// Makes the folder, and those above it, where they are missing.
void make_directories(const std::string& path);

/// The whole file or pipe. One that is longer than `max_bytes` is an invalid_argument.
std::string read_file(const std::string& path, std::size_t max_bytes);
Json load_json(const std::string& path);

/// Fails, saying what to do, if `contents` is the stub that Git leaves in place of a large file.
void reject_git_lfs_pointer(std::string_view contents, std::string_view path);

/// Throws io_failure for the current errno: "cannot <action> <path>: <reason>".
[[noreturn]] void fail_errno(std::string_view action, std::string_view path);

/// An open file descriptor.
class File {
 public:
  /// `flags` are those of open(2). The descriptor is closed on exec.
  File(std::string path, int flags);
  ~File();
  File(const File&) = delete;
  File& operator=(const File&) = delete;

  int descriptor() const { return descriptor_; }
  const std::string& path() const { return path_; }
  std::uint64_t size() const;

  /// Writes all of `bytes` at the current position.
  void write(std::string_view bytes);
  /// Waits until the contents are on the disk, and so reports a write that failed late.
  void sync();

 private:
  std::string path_;
  int descriptor_;
};

/// A whole file, mapped read-only at a page boundary.
class MappedFile {
 public:
  explicit MappedFile(const std::string& path);
  ~MappedFile();
  MappedFile(const MappedFile&) = delete;
  MappedFile& operator=(const MappedFile&) = delete;

  std::span<const std::byte> bytes() const { return {data_, size_}; }

  /// Takes the pages that hold `part` of bytes() out of the process's resident memory. They stay
  /// readable: a later access brings them back from the file.
  void drop_pages(std::span<const std::byte> part) const;

 private:
  std::byte* data_ = nullptr;
  std::size_t size_ = 0;
};

}  // namespace treadle::engine
