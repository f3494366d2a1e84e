#include "engine/hub/cache.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <cstdio>

#include "core/fail.h"
#include "engine/support/files.h"
#include "text/json.h"

namespace treadle::engine {
namespace {

/// Readers see the old contents or the new, never a part.
void try_write(const std::string& path, std::string_view contents) {
  static std::atomic<unsigned> counter{0};
  const std::string temporary = fmt::format("{}.{}-{}.tmp", path, ::getpid(), counter++);
  try {
    make_directories(parent_path(path));
    File(temporary, O_WRONLY | O_CREAT | O_TRUNC).write(contents);
    if (std::rename(temporary.c_str(), path.c_str()) != 0) {
      fail_errno("replace", path);
    }
  } catch (const Error&) {
    ::unlink(temporary.c_str());
  }
}

/// Nothing if there is no listing that can be read.
std::optional<bool> is_listed(const std::string& tree_path, std::string_view file) {
  try {
    if (is_file(tree_path)) {
      if (const Json tree = load_json(tree_path); tree.int_or("format_version", 0) == 1) {
        return tree.at("files").contains(file);
      }
    }
  } catch (const Error&) {
    return std::nullopt;
  }
  return std::nullopt;
}

}  // namespace

bool is_commit_hash(std::string_view text) {
  return text.size() == 40 && text.find_first_not_of("0123456789abcdef") == std::string_view::npos;
}

ModelCache::ModelCache(std::string root, std::string_view model)
    : root_(std::move(root)), folder_name_(fmt::format("models--{}", model)) {
  if (const std::size_t slash = folder_name_.find('/'); slash != std::string::npos) {
    folder_name_.replace(slash, 1, "--");
  }
}

std::string ModelCache::read_ref(std::string_view revision) const {
  if (is_commit_hash(revision)) {
    return std::string(revision);
  }
  const std::string path = fmt::format("{}/{}/refs/{}", root_, folder_name_, revision);
  const std::string commit = is_file(path) ? read_file(path, 1 << 16).substr(0, 40) : "";
  return is_commit_hash(commit) ? commit : "";
}

void ModelCache::write_ref(std::string_view revision, std::string_view commit) const {
  if (read_ref(revision) != commit) {
    try_write(fmt::format("{}/{}/refs/{}", root_, folder_name_, revision), commit);
  }
}

Presence ModelCache::presence(std::string_view commit, std::string_view file) const {
  if (is_file(marker_path(commit, file, Presence::absent))) {
    return Presence::absent;
  }
  const std::string tree_path = fmt::format("{}/{}/trees/{}.json", root_, folder_name_, commit);
  if (const std::optional<bool> listed = is_listed(tree_path, file)) {
    return *listed ? Presence::present : Presence::absent;
  }
  return is_file(marker_path(commit, file, Presence::reported_absent)) ? Presence::reported_absent
                                                                       : Presence::unknown;
}

void ModelCache::mark_absent(std::string_view commit, std::string_view file, Presence how) const {
  if (const std::string path = marker_path(commit, file, how); !is_file(path)) {
    try_write(path, "");
  }
}

std::string ModelCache::marker_path(std::string_view commit, std::string_view file,
                                    Presence how) const {
  return fmt::format("{}/{}/{}/{}/{}", root_, folder_name_,
                     how == Presence::absent ? ".no_exist" : ".treadle_404", commit, file);
}

std::string ModelCache::snapshot_path(std::string_view commit, std::string_view file) const {
  return fmt::format("{}/{}/snapshots/{}/{}", root_, folder_name_, commit, file);
}

std::string ModelCache::blob_path(std::string_view etag) const {
  return fmt::format("{}/{}/blobs/{}", root_, folder_name_, etag);
}

std::string ModelCache::lock_path(std::string_view etag) const {
  return fmt::format("{}/.locks/{}/{}.lock", root_, folder_name_, etag);
}

void ModelCache::link(std::string_view etag, std::string_view commit, std::string_view file) const {
  const std::string path = snapshot_path(commit, file);
  make_directories(parent_path(path));
  std::string target = fmt::format("../../blobs/{}", etag);
  for (auto depth = std::count(file.begin(), file.end(), '/'); depth > 0; --depth) {
    target.insert(0, "../");
  }
  if (is_file(path)) {
    return;
  }
  ::unlink(path.c_str());  // A link whose blob was deleted.
  // Where the file system has no links, the snapshot holds the file itself.
  if (::symlink(target.c_str(), path.c_str()) != 0 && !is_file(path) &&
      std::rename(blob_path(etag).c_str(), path.c_str()) != 0) {
    fail_errno("create", path);
  }
}

FileLock::FileLock(const std::string& path, const std::function<void()>& wait) {
  make_directories(parent_path(path));
  while (true) {
    // Another user's lock file may be read-only, which does for a lock everywhere but on NFS.
    const bool is_read_only = is_file(path) && ::access(path.c_str(), W_OK) != 0;
    file_.emplace(path, is_read_only ? O_RDONLY : O_RDWR | O_CREAT);
    // huggingface_hub opens the file for writing, so the group must be able to, whatever the umask.
    ::fchmod(file_->descriptor(), 0664);
    if (::flock(file_->descriptor(), LOCK_EX | LOCK_NB) == 0) {
      // Python's filelock may delete the file as it lets go, and a lock on that excludes nobody.
      struct stat status{};
      if (::fstat(file_->descriptor(), &status) != 0 || status.st_nlink > 0) {
        return;
      }
    } else if (errno != EWOULDBLOCK && errno != EINTR) {
      file_.reset();
      return;
    }
    wait();
  }
}

}  // namespace treadle::engine
