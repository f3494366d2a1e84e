// The files of a model that the user named by a folder, a GGUF file or its name on the hub.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "engine/hub/progress.h"
#include "engine/hub/settings.h"
#include "text/json.h"

namespace treadle::engine {

class HubRepository;
enum class IfUnknown;

struct FilePiece {
  /// At least one, and fewer than were asked for only at the file's end.
  std::string bytes;
  std::uint64_t file_size = 0;
};

/// All files of one source come from one commit. One thread at a time may use a source; any number
/// of threads and processes may share the cache.
class ModelSource {
 public:
  /// `model` is a folder or a GGUF file if one of that name exists; otherwise `owner/name`, which
  /// `:type` and `@revision` may follow. A type chooses a GGUF file. A revision is a branch, tag or
  /// commit, and defaults to main. Nothing is fetched yet.
  explicit ModelSource(std::string model, std::string revision = {}, ProgressCallback progress = {},
                       HubSettings settings = HubSettings::from_environment());
  ~ModelSource();
  ModelSource(ModelSource&&) noexcept;
  ModelSource& operator=(ModelSource&&) noexcept;

  /// The model as the user named it.
  const std::string& name() const { return name_; }

  bool names_gguf() const { return !gguf_choice_.empty(); }
  /// If names_gguf(): the file, as find() takes it. Call this before anything is fetched.
  std::string choose_gguf_file();
  /// For a model that lacks `what`: if it has GGUF files, fails with advice on how to name one.
  void suggest_gguf_files(std::string_view what);

  /// The local path of `file` ("config.json", "1_Pooling/config.json"), downloaded if need be, or
  /// nothing if the model has no such file. It is an error if the hub fails and the cache cannot
  /// tell, or if the name leads out of the model.
  std::optional<std::string> find(std::string_view file);
  /// As find(), for a file that another can stand in for: if nobody can tell, it counts as absent.
  std::optional<std::string> find_alternative(std::string_view file);
  /// As find(), and fails with advice if the file is absent.
  std::string require(std::string_view file);
  /// Whether the model has the file, without downloading it.
  bool contains(std::string_view file);

  /// Up to `count` bytes of a file that is not yet downloaded. Nothing if the file is at hand, or
  /// if the hub does not send them at once: find() then gives the file or the error.
  std::optional<FilePiece> peek(std::string_view file, std::uint64_t offset, std::uint64_t count);

  std::optional<Json> find_json(std::string_view file);
  Json require_json(std::string_view file);

  /// Call once the whole model has loaded. Only then does the cache give up an older commit of the
  /// revision for this one. Offline, this warns of the files that were assumed to be absent.
  void finish();

  /// Throws the error for a model without `what`, adding why it may seem so (being offline).
  [[noreturn]] void fail_missing(std::string_view what) const;

 private:
  std::optional<std::string> fetch(std::string_view file, IfUnknown if_unknown);

  std::string name_;
  std::string folder_;
  /// A file in the folder, or what follows the colon of a name on the hub.
  std::string gguf_choice_;
  std::unique_ptr<HubRepository> repository_;  // Null for a folder.
};

}  // namespace treadle::engine
