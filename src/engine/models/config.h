// What the readers of every architecture's config.json share.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <optional>
#include <string_view>

#include "text/json.h"
#include "treadle/activation.h"
#include "treadle/dtype.h"

namespace treadle::engine {

/// Bounds that keep every product of a config's sizes far inside 64 bits.
inline constexpr std::int64_t kMaxLayers = 1024;
inline constexpr std::int64_t kMaxHeads = 4096;
inline constexpr std::int64_t kMaxWidth = 1 << 22;
inline constexpr std::int64_t kMaxPositions = 1 << 30;

/// `config`, with those members of the object `defaults` that it lacks.
Json with_defaults(const Json& config, std::string_view defaults);

/// `config`, with the members of the object `overrides` in place of its own.
Json with_overrides(const Json& config, std::string_view overrides);

/// Another name for a key.
struct Alias {
  std::string_view key;
  std::string_view other;
};

/// `config`, in which each key that it lacks has the value of its other name.
Json with_aliases(const Json& config, std::initializer_list<Alias> aliases);

/// An integer from 1 to `max`. Without a fallback, it must be there.
std::int64_t read_size(const Json& config, std::string_view key, std::int64_t max,
                       std::optional<std::int64_t> fallback = {});
/// A number above 0 that an f32 can hold.
double read_positive(const Json& config, std::string_view key, std::optional<double> fallback = {});
/// A null is false, as it is to the Python code that these files are written for.
bool read_flag(const Json& config, std::string_view key, bool fallback);
Activation read_activation(const Json& config, std::string_view fallback,
                           std::string_view key = "hidden_act");
/// The type that the config says its weights have.
DType read_stored_type(const Json& config);
/// The first of `architectures`, or nothing.
std::string_view read_class_name(const Json& config);

/// Whether the model is a sequence classifier. Refuses one that has more than a reranker's label.
bool read_is_reranker(const Json& config);
/// Refuses a head size that the kernels do not take.
void check_head_dim(const Json& config, std::int64_t head_dim);
/// The head size of a model whose heads share out its hidden size.
std::int64_t divide_among_heads(const Json& config, std::int64_t hidden, std::int64_t heads);

/// These refuse a key, by name, if it is given and has another value.
void expect_flag(const Json& config, std::string_view key, bool expected);
void expect_string(const Json& config, std::string_view key, std::string_view expected);

}  // namespace treadle::engine
