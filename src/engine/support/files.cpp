#include "engine/support/files.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <filesystem>
#include <system_error>

#include "core/fail.h"

namespace treadle::engine {
namespace {

constexpr std::size_t kBlockBytes = std::size_t{1} << 16;

}  // namespace

bool is_file(const std::string& path) {
  struct stat status{};
  return ::stat(path.c_str(), &status) == 0 && S_ISREG(status.st_mode);
}

bool is_directory(const std::string& path) {
  struct stat status{};
  return ::stat(path.c_str(), &status) == 0 && S_ISDIR(status.st_mode);
}

std::string join_path(std::string_view folder, std::string_view name) {
  return fmt::format("{}{}{}", folder, folder.empty() || folder.ends_with('/') ? "" : "/", name);
}

std::string parent_path(std::string_view path) {
  const std::size_t slash = path.rfind('/');
  return slash == std::string_view::npos
             ? "."
             : std::string(path.substr(0, std::max<std::size_t>(slash, 1)));
}

bool is_contained_path(std::string_view name) {
  const bool has_odd_character = std::any_of(name.begin(), name.end(), [](char character) {
    return static_cast<unsigned char>(character) < 0x20 || character == '\\';
  });
  return !name.empty() && !name.starts_with('/') && !has_odd_character &&
         fmt::format("/{}/", name).find("/../") == std::string::npos;
}

std::vector<std::string> list_files(const std::string& folder) {
  namespace fs = std::filesystem;
  std::vector<std::string> files;
  std::error_code error;
  fs::recursive_directory_iterator entry(folder, fs::directory_options::skip_permission_denied,
                                         error);
  for (; !error && entry != fs::end(entry); entry.increment(error)) {
    if (is_file(entry->path())) {
      files.push_back(entry->path().lexically_relative(folder));
    } else if (entry.depth() > 0) {
      entry.disable_recursion_pending();
    }
  }
  return files;
}

void make_directories(const std::string& path) {
  if (is_directory(path)) {
    return;
  }
  if (const std::string parent = parent_path(path); parent != path) {
    make_directories(parent);
  }
  if (::mkdir(path.c_str(), 0777) != 0 && (errno != EEXIST || !is_directory(path))) {
    fail_errno("make the folder", path);
  }
}

std::string read_file(const std::string& path, std::size_t max_bytes) {
  const File file(path, O_RDONLY);
  const auto check_size = [&](std::uint64_t size) {
    if (size > max_bytes) {
      fail_invalid("{} is larger than the limit of {} bytes", path, max_bytes);
    }
  };
  check_size(file.size());
  std::string contents;
  contents.reserve(file.size() + kBlockBytes);
  while (true) {
    const std::size_t size = contents.size();
    contents.resize(size + kBlockBytes);
    const ssize_t count = ::read(file.descriptor(), contents.data() + size, kBlockBytes);
    if (count < 0 && errno != EINTR) {
      fail_errno("read", path);
    }
    contents.resize(size + std::max<ssize_t>(count, 0));
    check_size(contents.size());
    if (count == 0) {
      return contents;
    }
  }
}

Json load_json(const std::string& path) {
  const std::string text = read_file(path, kMaxJsonBytes);
  reject_git_lfs_pointer(text, path);
  return Json::parse(text, path);
}

void reject_git_lfs_pointer(std::string_view contents, std::string_view path) {
  if (contents.starts_with("version https://git-lfs.")) {
    fail_invalid(
        "{} is a Git LFS pointer, not the file itself; run `git lfs pull` in its folder, or give "
        "the model's hub name instead",
        path);
  }
}

void fail_errno(std::string_view action, std::string_view path) {
  const int number = errno;
  const bool full = number == ENOSPC || number == EDQUOT;
  fail(ErrorCode::io_failure, "cannot {} {}: {}", action, path,
       full ? "the disk is full; free some space and try again"
            : std::generic_category().message(number));
}

File::File(std::string path, int flags)
    : path_(std::move(path)), descriptor_(::open(path_.c_str(), flags | O_CLOEXEC, 0666)) {
  if (descriptor_ < 0) {
    fail_errno((flags & O_CREAT) != 0 ? "create" : "open", path_);
  }
}

File::~File() {
  ::close(descriptor_);
}

std::uint64_t File::size() const {
  struct stat status{};
  if (::fstat(descriptor_, &status) != 0) {
    fail_errno("inspect", path_);
  }
  return static_cast<std::uint64_t>(status.st_size);
}

void File::write(std::string_view bytes) {
  while (!bytes.empty()) {
    // macOS refuses a write of 2 GiB or more.
    const ssize_t count =
        ::write(descriptor_, bytes.data(), std::min(bytes.size(), std::size_t{1} << 30));
    if (count < 0 && errno != EINTR) {
      fail_errno("write", path_);
    }
    bytes.remove_prefix(std::max<ssize_t>(count, 0));
  }
}

void File::sync() {
  if (::fsync(descriptor_) != 0 && errno != EINVAL && errno != ENOTSUP) {
    fail_errno("write", path_);
  }
}

MappedFile::MappedFile(const std::string& path) {
  // Without O_NONBLOCK, opening a named pipe would wait for a writer.
  const File file(path, O_RDONLY | O_NONBLOCK);
  if (!is_file(path)) {
    fail_invalid("{} is not a regular file", path);
  }
  size_ = file.size();
  if (size_ == 0) {
    return;
  }
  void* address = ::mmap(nullptr, size_, PROT_READ, MAP_PRIVATE, file.descriptor(), 0);
  if (address == MAP_FAILED) {
    fail_errno("map", path);
  }
  data_ = static_cast<std::byte*>(address);
}

MappedFile::~MappedFile() {
  if (data_ != nullptr) {
    ::munmap(data_, size_);
  }
}

void MappedFile::drop_pages(std::span<const std::byte> part) const {
  if (part.empty() || part.data() < data_ || part.data() + part.size() > data_ + size_) {
    return;
  }
  const auto offset = static_cast<std::size_t>(part.data() - data_);
  const std::size_t slack = offset % static_cast<std::size_t>(::sysconf(_SC_PAGESIZE));
  ::madvise(data_ + offset - slack, part.size() + slack, MADV_DONTNEED);
}

}  // namespace treadle::engine
