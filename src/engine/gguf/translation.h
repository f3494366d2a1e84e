// What the translations of every architecture's keys into a config.json share.
#pragma once

#include <fmt/format.h>

#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "engine/gguf/model_files.h"
#include "engine/models/config.h"

namespace treadle::engine::gguf {

/// The keys that start with the architecture's name. It knows which of them have been asked for.
class Keys {
 public:
  Keys(const Header& header, std::string_view architecture)
      : header_(header), all_(header.keys), prefix_(fmt::format("{}.", architecture)) {}

  std::optional<Json> find(std::string_view key) { return all_.find(use(key)); }
  std::int64_t size(std::string_view key, std::int64_t max,
                    std::optional<std::int64_t> fallback = {}) {
    return read_size(all_, use(key), max, fallback);
  }
  double positive(std::string_view key, std::optional<double> fallback = {}) {
    return read_positive(all_, use(key), fallback);
  }

  bool is_list(std::string_view key) { return header_.arrays.contains(use(key)); }
  /// The entries for the first `layers` layers, of a list of whole numbers or of booleans.
  std::vector<std::int64_t> list(std::string_view key, std::int64_t layers);

  /// Refuses the key if it is there with another value.
  void expect(std::string_view key, double expected);
  void refuse_unused() const;

 private:
  const std::string& use(std::string_view key) {
    return *used_.insert(prefix_ + std::string(key)).first;
  }

  const Header& header_;
  Json all_;
  std::string prefix_;
  std::set<std::string, std::less<>> used_;
};

/// What a translation reads and writes.
struct Translation {
  bool has_tensor(std::string_view name) const { return files.tensors().contains(name); }

  /// The rows of a table, which may have lost its first axis if that is 1.
  std::int64_t rows_of(std::string_view name) const;

  std::int64_t copy_size(std::string_view from, std::string_view to, std::int64_t max,
                         std::optional<std::int64_t> fallback = {}) {
    const std::int64_t size = keys.size(from, max, fallback);
    json.key(to).integer(size);
    return size;
  }

  /// For a key that may be absent.
  void copy_positive(std::string_view from, std::string_view to) {
    if (keys.find(from)) {
      json.key(to).number(keys.positive(from));
    }
  }

  const ModelFiles& files;
  Keys keys;
  JsonWriter json{};
  /// Set by translate_sizes(), as is the next.
  std::int64_t layers = 0;
  std::int64_t heads = 0;
};

/// The values of the keys that end in pooling_type.
enum PoolingType { kNoPooling, kMeanPooling, kFirstPooling, kLastPooling, kRanking };

/// What every architecture has. Gives the size that heads have if they share out the hidden size.
std::int64_t translate_sizes(Translation& model);

/// What an architecture's YaRN does where no key says, and whether a key may sharpen its scores.
struct YarnHabits {
  bool truncates = true;
  bool sharpens_scores = false;
};

void translate_rope(Translation& model, YarnHabits yarn = {});

/// Writes `layer_types`: `other` for each layer that `is_other` has as 1, and full attention for
/// the rest.
void write_layer_types(Translation& model, const std::vector<std::int64_t>& is_other,
                       std::string_view other);

}  // namespace treadle::engine::gguf
