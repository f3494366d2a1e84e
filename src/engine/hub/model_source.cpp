#include "engine/hub/model_source.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "core/fail.h"
#include "engine/gguf/file_names.h"
#include "engine/gguf/header.h"
#include "engine/hub/repository.h"
#include "engine/support/files.h"

namespace treadle::engine {
namespace {

/// The hub's rule: `name` or `owner/name`, of letters, digits and "-._", without "--" or "..".
bool is_hub_name(std::string_view name) {
  const std::string framed = fmt::format("/{}/", name);
  for (const char* forbidden : {"--", "..", "//", "/.", "/-", "./", "-/", "~"}) {
    if (framed.find(forbidden) != std::string::npos) {
      return false;
    }
  }
  return name.size() <= 200 && std::count(name.begin(), name.end(), '/') <= 1 &&
         escape_url(name, "/") == name;
}

/// The name without empty or "." steps, which a server and the cache's links would count.
std::string checked_file_name(std::string_view file, const std::string& model) {
  if (!is_contained_path(file)) {
    fail_invalid("{} names the file {}, which is outside its folder", model,
                 JsonWriter().string(file).text());
  }
  std::string name;
  while (!file.empty()) {
    const std::string_view step = file.substr(0, file.find('/'));
    if (!step.empty() && step != ".") {
      name = join_path(name, step);
    }
    file.remove_prefix(std::min(step.size() + 1, file.size()));
  }
  return name;
}

}  // namespace

ModelSource::ModelSource(std::string model, std::string revision, ProgressCallback progress,
                         HubSettings settings)
    : name_(std::move(model)) {
  if (name_.find('\0') != std::string::npos) {
    fail_invalid("a model's name cannot hold a zero byte");
  }
  if (is_directory(name_) || gguf::is_gguf_file(name_)) {
    const bool is_folder = is_directory(name_);
    if (!revision.empty()) {
      fail_invalid("{} is a {}, so it has no revision \"{}\"", name_, is_folder ? "folder" : "file",
                   revision);
    }
    folder_ = is_folder ? name_ : name_.substr(0, name_.rfind('/') + 1);
    gguf_choice_ = name_.substr(folder_.size());
    return;
  }
  if (is_file(name_)) {
    fail_invalid(
        "{} is a file, but no GGUF file; give the folder that holds config.json and the "
        "safetensors "
        "files",
        name_);
  }
  // Neither a repository nor a revision has a colon in its name.
  std::string repository = name_;
  const std::size_t colon = name_.find(':');
  if (colon != std::string::npos) {
    gguf_choice_ = name_.substr(colon + 1, name_.find('@', colon) - colon - 1);
    repository.erase(colon, gguf_choice_.size() + 1);
  } else if (name_.ends_with(".gguf")) {
    fail_invalid("there is no file {}; one on the hub is named as OWNER/REPO:FILE.gguf", name_);
  }
  const std::size_t at = repository.find('@');
  if (!is_hub_name(repository.substr(0, at)) || (colon != std::string::npos && !names_gguf())) {
    fail_invalid("\"{}\" is neither a folder nor a hub name such as owner/model", name_);
  }
  if (at != std::string::npos) {
    if (!revision.empty()) {
      fail_invalid("{} names a revision, and \"{}\" was given as well", name_, revision);
    }
    revision = repository.substr(at + 1);
    repository.erase(at);
  } else if (revision.empty()) {
    revision = "main";
  }
  if (!is_contained_path(revision)) {
    fail_invalid("\"{}\" is not the name of a branch, tag or commit", revision);
  }
  repository_ = std::make_unique<HubRepository>(repository, std::move(revision),
                                                std::move(progress), std::move(settings));
}

ModelSource::~ModelSource() = default;
ModelSource::ModelSource(ModelSource&&) noexcept = default;
ModelSource& ModelSource::operator=(ModelSource&&) noexcept = default;

std::optional<std::string> ModelSource::find(std::string_view file) {
  return fetch(file, IfUnknown::fail);
}

std::optional<std::string> ModelSource::find_alternative(std::string_view file) {
  return fetch(file, IfUnknown::pass_over);
}

std::optional<std::string> ModelSource::fetch(std::string_view file, IfUnknown if_unknown) {
  const std::string name = checked_file_name(file, name_);
  if (repository_) {
    return repository_->fetch(name, if_unknown);
  }
  std::string path = join_path(folder_, name);
  return is_file(path) ? std::optional(std::move(path)) : std::nullopt;
}

std::string ModelSource::require(std::string_view file) {
  std::optional<std::string> path = find(file);
  if (!path) {
    fail_missing(file);
  }
  return *std::move(path);
}

std::optional<FilePiece> ModelSource::peek(std::string_view file, std::uint64_t offset,
                                           std::uint64_t count) {
  return repository_ ? repository_->peek(checked_file_name(file, name_), offset, count)
                     : std::nullopt;
}

std::string ModelSource::choose_gguf_file() {
  if (!repository_) {
    return gguf_choice_;
  }
  const std::vector<std::string> files = repository_->list_files(IfUnknown::fail);
  try {
    return gguf::choose_file(files, gguf_choice_, repository_->name());
  } catch (const Error&) {
    // The list may have been only of the files in the cache.
    if (!repository_->can_ask()) {
      fail_missing(fmt::format("the GGUF file for \"{}\"", gguf_choice_));
    }
    throw;
  }
}

void ModelSource::suggest_gguf_files(std::string_view what) {
  const std::vector<std::string> models = gguf::list_models(
      repository_ ? repository_->list_files(IfUnknown::pass_over) : list_files(folder_));
  if (!models.empty()) {
    fail_invalid("{} has no {}, but has GGUF files; {}: {}", name_, what,
                 repository_ ? "add a colon and the type of one, as in OWNER/REPO:Q4_K_M"
                             : "give the path of one",
                 fmt::join(models, ", "));
  }
}

bool ModelSource::contains(std::string_view file) {
  return repository_ ? repository_->contains(checked_file_name(file, name_))
                     : find(file).has_value();
}

std::optional<Json> ModelSource::find_json(std::string_view file) {
  const std::optional<std::string> path = find(file);
  return path ? std::optional(load_json(*path)) : std::nullopt;
}

Json ModelSource::require_json(std::string_view file) {
  return load_json(require(file));
}

void ModelSource::finish() {
  if (repository_) {
    repository_->finish();
  }
}

void ModelSource::fail_missing(std::string_view what) const {
  if (repository_) {
    repository_->fail_missing(what);
  }
  fail_invalid("the folder {} has no {}", folder_.empty() ? "." : folder_, what);
}

}  // namespace treadle::engine
