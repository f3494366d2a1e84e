#include "engine/gguf/file_names.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <map>

#include "core/fail.h"

namespace treadle::engine::gguf {
namespace {

constexpr std::string_view kEnding = ".gguf";

std::string lower_case(std::string_view text) {
  std::string lower(text);
  for (char& letter : lower) {
    letter = letter >= 'A' && letter <= 'Z' ? static_cast<char>(letter - 'A' + 'a') : letter;
  }
  return lower;
}

std::string_view base_name(std::string_view file) {
  return file.substr(file.rfind('/') + 1);
}

/// Without the ending, and without the number of a part.
std::string stem_of(std::string_view file) {
  const auto split = SplitName::parse(file);
  return split ? split->stem : std::string(file.substr(0, file.size() - kEnding.size()));
}

/// Whether `type` is a whole word of the file's name: Q4_K is none of Q4_K_M's, nor F16 of BF16's.
bool has_type(std::string_view file, std::string_view type) {
  const std::string name = fmt::format("-{}-", lower_case(base_name(stem_of(file))));
  const std::string word = lower_case(type);
  for (std::size_t at = 0; (at = name.find(word, at + 1)) != std::string::npos;) {
    const char before = name[at - 1];
    const char after = name[at + word.size()];
    if ((before == '-' || before == '.' || before == '_') && (after == '-' || after == '.')) {
      return true;
    }
  }
  return false;
}

}  // namespace

std::optional<SplitName> SplitName::parse(std::string_view file) {
  constexpr std::string_view kPattern = "-#####-of-#####.gguf";
  const auto matches = [](char letter, char wanted) {
    return wanted == '#' ? letter >= '0' && letter <= '9' : letter == wanted;
  };
  const std::size_t stem = file.size() - std::min(file.size(), kPattern.size());
  if (!std::ranges::equal(file.substr(stem), kPattern, matches)) {
    return std::nullopt;
  }
  return SplitName{std::string(file.substr(0, stem)),
                   std::stoi(std::string(file.substr(file.rfind('-') + 1)))};
}

std::string SplitName::part(std::int64_t index) const {
  return fmt::format("{}-{:05}-of-{:05}{}", stem, index + 1, count, kEnding);
}

std::vector<std::string> list_models(const std::vector<std::string>& files) {
  std::map<std::string, std::string> by_stem;
  for (const std::string& file : files) {
    // A projector for images, or blocks that guess further tokens, lie beside their model and have
    // a type in their name too.
    const std::string name = lower_case(base_name(file));
    if (!file.ends_with(kEnding) || name.find("mmproj") != std::string::npos ||
        name.starts_with("mtp-")) {
      continue;
    }
    // Some repositories hold a model both whole and split.
    if (const auto split = SplitName::parse(file)) {
      by_stem.try_emplace(split->stem, split->part(0));
    } else {
      by_stem[stem_of(file)] = file;
    }
  }
  std::vector<std::string> models;
  models.reserve(by_stem.size());
  for (auto& [stem, file] : by_stem) {
    models.push_back(std::move(file));
  }
  return models;
}

std::string choose_file(const std::vector<std::string>& files, std::string_view choice,
                        std::string_view repository) {
  if (choice.ends_with(kEnding) && std::ranges::count(files, choice) > 0) {
    return std::string(choice);
  }
  const std::vector<std::string> models = list_models(files);
  std::vector<std::string> matching = models;
  std::erase_if(matching, [&](const std::string& file) { return !has_type(file, choice); });
  if (matching.size() > 1) {
    fail_invalid("{} has several files of the type {}; put one's name after the colon: {}",
                 repository, choice, fmt::join(matching, ", "));
  }
  if (models.empty()) {
    fail_invalid("{} has no GGUF file", repository);
  }
  if (matching.empty()) {
    fail_invalid("{} has no GGUF file for \"{}\"; it has {}", repository, choice,
                 fmt::join(models, ", "));
  }
  return matching.front();
}

}  // namespace treadle::engine::gguf
