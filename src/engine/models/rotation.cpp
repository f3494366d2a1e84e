#include "engine/models/rotation.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "core/fail.h"
#include "engine/models/config.h"

namespace treadle::engine {
namespace {

constexpr double kTurn = 2 * std::numbers::pi;

// A scaling divides each frequency by its factor, keeps it, or mixes the two. These give the share
// that is kept.

std::vector<double> llama3_kept_shares(const RopeSettings& rope,
                                       const std::vector<double>& frequencies) {
  const Json& parameters = rope.parameters;
  const double low = read_positive(parameters, "low_freq_factor");
  const double high = read_positive(parameters, "high_freq_factor");
  if (high < low) {
    parameters.reject("has a high_freq_factor below its low_freq_factor");
  }
  std::vector<double> shares;
  for (const double frequency : frequencies) {
    const double turns = rope.original_context * frequency / kTurn;
    if (turns <= low || turns >= high) {
      shares.push_back(turns <= low ? 0 : 1);
    } else {
      shares.push_back((turns - low) / (high - low));
    }
  }
  return shares;
}

std::vector<double> yarn_kept_shares(const RopeSettings& rope, std::int64_t head_dim) {
  const auto width = static_cast<double>(head_dim);
  const auto index_with_turns = [&](double turns) {
    return width * std::log(rope.original_context / (turns * kTurn)) / (2 * std::log(rope.theta));
  };
  double first = index_with_turns(read_positive(rope.parameters, "beta_fast", 32.0));
  double last = index_with_turns(read_positive(rope.parameters, "beta_slow", 1.0));
  if (read_flag(rope.parameters, "truncate", true)) {
    first = std::floor(first);
    last = std::ceil(last);
  }
  first = std::max(first, 0.0);
  last = std::min(last, width - 1);
  const double span = last == first ? 0.001 : last - first;
  std::vector<double> shares(head_dim / 2);
  for (std::size_t index = 0; index < shares.size(); ++index) {
    shares[index] = 1 - std::clamp((static_cast<double>(index) - first) / span, 0.0, 1.0);
  }
  return shares;
}

double yarn_scale(const Json& parameters, double factor) {
  const auto magnitude = [&](double weight) {
    return factor <= 1 ? 1.0 : 0.1 * weight * std::log(factor) + 1;
  };
  const double weight = parameters.double_or("mscale", 0);
  const double divisor_weight = parameters.double_or("mscale_all_dim", 0);
  const bool has_ratio = weight != 0 && divisor_weight != 0;
  return read_positive(parameters, "attention_factor",
                       has_ratio ? magnitude(weight) / magnitude(divisor_weight) : magnitude(1));
}

/// LongRoPE has a divisor for each frequency.
std::vector<float> divide(const std::vector<float>& frequencies, const Json& divisors) {
  if (divisors.size() != frequencies.size()) {
    divisors.reject(
        fmt::format("has {} entries for {} frequencies", divisors.size(), frequencies.size()));
  }
  std::vector<float> divided;
  for (const Json& divisor : divisors.elements()) {
    divided.push_back(static_cast<float>(frequencies[divided.size()] / divisor.as_double()));
    if (!(divisor.as_double() > 0) || !std::isfinite(divided.back())) {
      divisor.reject("gives no finite rotation");
    }
  }
  return divided;
}

Rotation long_rotation(RopeSettings rope, std::int64_t head_dim) {
  const double stretch = read_positive(
      rope.parameters, "factor", static_cast<double>(rope.max_context) / rope.original_context);
  const double usual_scale =
      stretch <= 1 ? 1 : std::sqrt(1 + std::log(stretch) / std::log(rope.original_context));
  if (rope.original_context < 2) {
    rope.parameters.reject("needs an original_max_position_embeddings of at least 2");
  }
  rope.type = "default";
  const std::vector<float> frequencies = rope.rotation(head_dim).frequencies;
  return {
      .frequencies = divide(frequencies, rope.parameters.at("short_factor")),
      .scale = static_cast<float>(read_positive(rope.parameters, "attention_factor", usual_scale)),
      .long_frequencies = divide(frequencies, rope.parameters.at("long_factor")),
      .short_context = static_cast<std::int64_t>(
          std::min(rope.original_context, static_cast<double>(kMaxPositions)))};
}

/// The whole head is paired, but only its share of the pairs turn.
Rotation proportional_rotation(RopeSettings rope, std::int64_t head_dim) {
  const auto turning = static_cast<std::size_t>(rope.share * static_cast<double>(head_dim) / 2);
  rope.type = "linear";
  rope.factor = read_positive(rope.parameters, "factor", 1.0);
  rope.share = 1;
  Rotation rotation = rope.rotation(head_dim);
  std::ranges::fill(std::span(rotation.frequencies).subspan(turning), 0.0F);
  return rotation;
}

}  // namespace

RopeSettings RopeSettings::read(const Json& config, std::int64_t positions, double usual_theta) {
  RopeSettings rope{.type = "default",
                    .theta = read_positive(config, "rope_theta", usual_theta),
                    .parameters = config,
                    .max_context = positions};
  double share = config.double_or("partial_rotary_factor", 1.0);
  auto parameters = config.find("rope_scaling");
  if (!parameters || parameters->size() == 0) {
    parameters = config.find("rope_parameters");
  }
  if (parameters) {
    for (const Json& member : parameters->members()) {
      if (member.is_object()) {
        fail_unsupported("{}: RoPE settings for each kind of layer are not supported",
                         member.where());
      }
    }
    rope.type = parameters->string_or("rope_type", parameters->string_or("type", "default"));
    rope.theta = read_positive(*parameters, "rope_theta", rope.theta);
    rope.parameters = *parameters;
    share = parameters->double_or("partial_rotary_factor", share);
  }
  if (!(share > 0 && share <= 1)) {
    config.reject(fmt::format("has a partial_rotary_factor of {}, not above 0 and up to 1", share));
  }
  rope.share = share;

  const auto stated = static_cast<double>(positions);
  if (rope.type == "llama3" || rope.type == "yarn" || rope.type == "longrope") {
    // The key beside the RoPE settings wins over the one among them.
    constexpr std::string_view kOriginal = "original_max_position_embeddings";
    rope.original_context =
        read_positive(config, kOriginal, read_positive(rope.parameters, kOriginal, stated));
  }
  if (rope.type == "linear" || rope.type == "llama3") {
    rope.factor = read_positive(rope.parameters, "factor");
  } else if (rope.type == "yarn") {
    rope.factor = read_positive(rope.parameters, "factor", stated / rope.original_context);
    // Qwen's instructions add the scaling, and leave max_position_embeddings as it was.
    rope.max_context = static_cast<std::int64_t>(std::clamp(
        rope.original_context * rope.factor, stated, static_cast<double>(kMaxPositions)));
  }
  return rope;
}

RopeSettings RopeSettings::read_for(const Json& config, std::string_view layer_type,
                                    std::string_view theta_key, double usual_theta,
                                    bool is_scaled) {
  const auto all = config.find("rope_parameters");
  JsonWriter json;
  json.begin_object().key("rope_theta").number(read_positive(config, theta_key, usual_theta));
  json.key("rope_parameters").begin_object();
  for (const auto& settings : {all ? all->find(layer_type) : std::nullopt,
                               is_scaled ? config.find("rope_scaling") : std::nullopt}) {
    for (const Json& member : settings.value_or(Json::parse("{}", "")).members()) {
      json.key(member.key()).value(member);
    }
  }
  const Json own = Json::parse(json.end_object().end_object().text(),
                               fmt::format("{} ({})", config.where(), layer_type));
  const RopeSettings rope = read(own, read_size(config, "max_position_embeddings", kMaxPositions));
  if (rope.type == "longrope") {
    fail_unsupported("{}: longrope is not supported for one kind of layer", own.where());
  }
  // transformers would turn the whole head.
  if (rope.share < 1 && rope.type != "proportional") {
    fail_unsupported("{}: rope_parameters may have a partial_rotary_factor only if proportional",
                     own.where());
  }
  return rope;
}

Rotation RopeSettings::rotation(std::int64_t head_dim) const {
  if (type == "longrope") {
    return long_rotation(*this, head_dim);
  }
  if (type == "proportional") {
    return proportional_rotation(*this, head_dim);
  }
  const auto dim = static_cast<std::int64_t>(share * static_cast<double>(head_dim));
  if (dim % 2 != 0 || dim == 0) {
    fail_unsupported("{}: RoPE needs an even head size{}, but it is {}", parameters.where(),
                     share < 1 ? " after partial_rotary_factor" : "", dim);
  }
  std::vector<double> frequencies(dim / 2);
  for (std::size_t index = 0; index < frequencies.size(); ++index) {
    frequencies[index] =
        std::pow(theta, -static_cast<double>(index) / static_cast<double>(frequencies.size()));
  }

  Rotation rotation;
  std::vector<double> kept(frequencies.size(), 0.0);
  if (type == "llama3") {
    kept = llama3_kept_shares(*this, frequencies);
  } else if (type == "yarn") {
    kept = yarn_kept_shares(*this, dim);
    rotation.scale = static_cast<float>(yarn_scale(parameters, factor));
  } else if (type != "default" && type != "linear") {
    fail_unsupported(
        "{}: the RoPE type \"{}\" is not supported; Treadle has default, linear, llama3, yarn, "
        "longrope and proportional",
        parameters.where(), type);
  }

  for (std::size_t index = 0; index < frequencies.size(); ++index) {
    const double scale = kept[index] + (1 - kept[index]) / factor;
    rotation.frequencies.push_back(static_cast<float>(frequencies[index] * scale));
    if (!std::isfinite(rotation.frequencies.back()) || !std::isfinite(rotation.scale)) {
      parameters.reject("has RoPE settings that give no finite rotation");
    }
  }
  return rotation;
}

}  // namespace treadle::engine
