#include "engine/grammar/scalars.h"

#include <algorithm>
#include <charconv>
#include <cmath>

#include "core/fail.h"

namespace treadle::engine::grammar {
namespace {

constexpr std::string_view kNumberAlphabet = "-.0123456789";
constexpr std::int32_t kMaxDivisor = 1000;
/// This maxLength is all that tells Pydantic's HttpUrl, which takes no other schemes, from any URI.
constexpr std::int32_t kLongestHttpUrl = 2083;

// The limits on digits keep a model from writing a number without end. Numbers with bounds have no
// exponent and no negative zero, so that their digits alone decide their order.
constexpr std::string_view kAnyInteger = R"(0|-?[1-9]\d{0,19})";
constexpr std::string_view kAnyNumber = R"(-?(0|[1-9]\d{0,19})(\.\d{1,20})?([eE][-+]?\d\d?)?)";
constexpr std::string_view kPlainNumber = R"(^(?!-0(\.0*)?$)-?(0|[1-9]\d{0,19})(\.\d{1,20})?)";

/// Each describes the usual part of its format, and nothing outside it. Empty for a format that
/// only says how a string is used.
std::optional<std::string> pattern_of_format(std::string_view name, std::int32_t longest) {
  const std::string scheme = longest == kLongestHttpUrl ? "https?" : "[a-z][a-z0-9+]{1,15}";
  const std::string leap = "(0[48]|[2468][048]|[13579][26])";
  const std::string date = R"((([1-9]\d{3})-((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8]))"
                           R"(|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)|([1-9]\d)" +
                           leap + "|([2468][048]|[13579][26])00)-02-29)";
  const std::string clock = R"(([01]\d|2[0-3]):[0-5]\d)";
  const std::string time = clock + R"(:[0-5]\d(\.\d{1,9})?(Z|[-+])" + clock + ")";
  const std::string span = R"(T(\d{1,9}H(\d{1,9}M(\d{1,9}S)?)?|\d{1,9}M(\d{1,9}S)?|\d{1,9}S))";
  const std::string label = "[a-zA-Z0-9](-?[a-zA-Z0-9]){0,19}";
  const std::string host = "(" + label + R"(\.){1,4}[a-zA-Z]{2,12})";
  const std::string octet = R"((25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d))";
  const std::string ipv4 = "(" + octet + R"(\.){3})" + octet;
  const std::string group = "[0-9a-fA-F]{1,4}";
  std::string ipv6 = fmt::format("({0}:){{7}}{0}|({0}:){{7}}:|::({0}(:{0}){{0,6}})?", group);
  for (int before = 1; before < 7; ++before) {
    ipv6 += fmt::format("|({0}:){{{1}}}:({0}(:{0}){{0,{2}}})?", group, before, 6 - before);
  }
  const std::string in_path = R"(([-\w.~!$&'()*+,;=:@/]|%[0-9a-fA-F]{2}))";
  const auto uuid = [](std::string_view version, std::string_view variant) {
    return fmt::format("{0}{{8}}-{0}{{4}}-{1}{0}{{3}}-{2}{0}{{3}}-{0}{{12}}", "[0-9a-fA-F]",
                       version, variant);
  };
  if (name.size() == 5 && name.starts_with("uuid") && name[4] >= '1' && name[4] <= '8') {
    return uuid(name.substr(4), "[89abAB]");
  }
  const std::map<std::string_view, std::string> patterns{
      {"date", date},
      {"time", time},
      {"date-time", date + "T" + time},
      {"duration", R"(P(\d{1,9}W|(\d{1,9}Y(\d{1,9}M(\d{1,9}D)?)?|\d{1,9}M(\d{1,9}D)?|\d{1,9}D)()" +
                       span + ")?|" + span + ")"},
      {"email", R"([\w+-](\.?[\w+-]){0,31}@)" + host},
      {"hostname", host + "|" + label},
      {"ipv4", ipv4},
      {"ipv6", ipv6},
      {"uri", scheme + "://(" + host + "|localhost)(:[1-9]\\d{0,3})?(/" + in_path + R"(*)?(\?)" +
                  in_path + "*)?(#" + in_path + "*)?"},
      {"uuid", uuid("[0-9a-fA-F]", "[0-9a-fA-F]")},
      {"ipvanyaddress", ipv4 + "|" + ipv6},
      {"base64", "([a-zA-Z0-9+/]{4})*([a-zA-Z0-9+/]{2}(==|[a-zA-Z0-9+/]=))?"},
      {"binary", ""},
      {"password", ""},
      {"path", ""}};
  const auto found = patterns.find(name);
  return found == patterns.end() ? std::nullopt : std::optional(found->second);
}

std::string plain_digits(double value) {
  std::array<char, 400> text{};
  return {text.data(),
          std::to_chars(text.begin(), text.end(), value, std::chars_format::fixed).ptr};
}

std::string plain_digits(const Json& number) {
  const std::string text = number.dump();
  return text.find('e') == std::string::npos ? text : plain_digits(number.as_double());
}

int sign_of(std::int64_t difference) {
  return difference > 0 ? 1 : difference < 0 ? -1 : 0;
}

/// Compares a number's digits, as they come, with those of `bound`.
Dfa within(std::string_view bound, bool is_upper, bool is_exclusive, Budget& budget) {
  const bool is_negative = bound.starts_with('-') && bound.find_first_not_of("-0.") != bound.npos;
  bound.remove_prefix(bound.starts_with('-') ? 1 : 0);
  const std::string_view whole = bound.substr(0, bound.find('.'));
  std::string_view fraction = bound.substr(std::min(whole.size() + 1, bound.size()));
  fraction = fraction.substr(0, fraction.find_last_not_of('0') + 1);

  enum Register : std::uint8_t { kHasMinus, kHasPoint, kPlace, kOrder };
  // The order of the magnitudes, if the whole part were to end here.
  const auto order_of_whole = [&](const Registers& at) {
    const int by_length = sign_of(at[kPlace] - std::ssize(whole));
    return at[kHasPoint] == 0 && by_length != 0 ? by_length : at[kOrder];
  };
  const auto step = [&](Registers at, char letter) -> Registers {
    if (letter == '-') {
      return {1};
    }
    if (letter == '.') {
      return {at[kHasMinus], 1, 0, order_of_whole(at)};
    }
    const std::string_view digits = at[kHasPoint] != 0 ? fraction : whole;
    if (at[kOrder] == 0) {
      at[kOrder] = sign_of(letter - (at[kPlace] < std::ssize(digits) ? digits[at[kPlace]] : '0'));
    }
    at[kPlace] += at[kPlace] <= std::ssize(digits) ? 1 : 0;
    return at;
  };
  const auto accepts = [&](const Registers& at) {
    int order = order_of_whole(at);
    if (order == 0 && (at[kHasPoint] != 0 ? at[kPlace] : 0) < std::ssize(fraction)) {
      order = -1;
    }
    const bool has_minus = at[kHasMinus] != 0;
    order = (has_minus == is_negative ? order : 1) * (has_minus ? -1 : 1);
    return order == 0 ? !is_exclusive : (order < 0) == is_upper;
  };
  return explore(kNumberAlphabet, step, accepts, budget);
}

std::int32_t divisor_of(const Json& keyword) {
  const double divisor = keyword.as_double();
  if (divisor < 1 || divisor > kMaxDivisor || divisor != std::floor(divisor)) {
    keyword.reject(fmt::format("is enforced only for whole numbers from 1 to {}", kMaxDivisor));
  }
  return static_cast<std::int32_t>(divisor);
}

Dfa multiples_of(std::int32_t divisor, Budget& budget) {
  return explore(
      "-0123456789",
      [&](Registers at, char letter) {
        return Registers{letter == '-' ? 0 : (at[0] * 10 + letter - '0') % divisor};
      },
      [](const Registers& at) { return at[0] == 0; }, budget);
}

/// Exact for all 64-bit integers only where long double is wider than double.
long double value_of(const Json& number) {
  return number.is_integer() ? static_cast<long double>(number.as_int()) : number.as_double();
}

bool is_within(const Json& number, const NumberLimit& limit) {
  const long double excess = value_of(number) - value_of(limit.value);
  return excess == 0 ? !limit.is_exclusive : (excess < 0) == limit.is_upper;
}

}  // namespace

Bounds joint(const Schemas& schemas, Bounds Schema::* member) {
  Bounds bounds;
  for (const Schema* schema : schemas) {
    bounds.narrow(schema->*member);
  }
  return bounds;
}

const Dfa& Scalars::regex(std::string_view pattern, Match match) {
  budget_.spend(pattern.size());
  const auto [place, is_new] = compiled_.try_emplace({std::string(pattern), match});
  if (is_new) {
    place->second = compile_regex(pattern, match, budget_);
  }
  return place->second;
}

const Dfa* Scalars::format_of(const Schema& schema) {
  if (!schema.format) {
    return nullptr;
  }
  budget_.spend(500);
  const std::optional<std::string> pattern =
      pattern_of_format(schema.format->as_string(), schema.length.most);
  // Zod gives its own formats names, and spells each out as a pattern too.
  if (!pattern && !schema.pattern) {
    schema.format->reject(fmt::format("is {}, which is not enforced", schema.format->dump()));
  }
  return pattern && !pattern->empty() ? &regex(*pattern, Match::whole) : nullptr;
}

std::optional<Dfa> Scalars::patterned(const Schemas& schemas) {
  std::optional<Dfa> texts;
  for (const Schema* schema : schemas) {
    for (const Dfa* part : {schema->pattern ? &regex(*schema->pattern, Match::anywhere) : nullptr,
                            format_of(*schema)}) {
      if (part != nullptr) {
        texts = texts ? both(*texts, *part, budget_) : *part;
      }
    }
  }
  const std::int32_t least = joint(schemas, &Schema::length).least;
  return texts && least > 0 ? with_length(*texts, least, kUnbounded, budget_) : texts;
}

Dfa Scalars::strings(const Schemas& schemas) {
  if (std::optional<Dfa> texts = patterned(schemas)) {
    return std::move(*texts);
  }
  const std::int32_t least = joint(schemas, &Schema::length).least;
  return with_length(regex("", Match::anywhere), least, kUnbounded, budget_);
}

Dfa Scalars::numbers(const Schemas& schemas, bool allows_fractions) {
  std::vector<Dfa> conditions;
  for (const Schema* schema : schemas) {
    if (schema->multiple_of) {
      conditions.push_back(multiples_of(divisor_of(*schema->multiple_of), budget_));
    }
    for (const auto& [value, is_upper, is_exclusive] : schema->limits) {
      conditions.push_back(within(plain_digits(value), is_upper, is_exclusive, budget_));
      // Digits that are only just inside would be read back as the bound itself.
      if (is_exclusive && allows_fractions && value.as_double() != 0) {
        const double inside = std::nextafter(value.as_double(), is_upper ? -1e308 : 1e308);
        conditions.push_back(within(plain_digits(inside), is_upper, false, budget_));
      }
    }
  }
  Dfa spellings = regex(!allows_fractions    ? kAnyInteger
                        : conditions.empty() ? kAnyNumber
                                             : kPlainNumber,
                        Match::whole);
  for (const Dfa& condition : conditions) {
    spellings = both(spellings, condition, budget_);
  }
  return spellings;
}

bool Scalars::allow(const Schemas& schemas, const Json& value) {
  return std::all_of(schemas.begin(), schemas.end(), [&](const Schema* schema) {
    if (value.is_number()) {
      return std::all_of(schema->limits.begin(), schema->limits.end(),
                         [&](const NumberLimit& limit) { return is_within(value, limit); }) &&
             (!schema->multiple_of ||
              std::fmod(value_of(value), divisor_of(*schema->multiple_of)) == 0);
    }
    const std::string_view text = value.as_string();
    budget_.spend(text.size());
    const auto length = std::count_if(text.begin(), text.end(),
                                      [](unsigned char byte) { return (byte & 0xC0) != 0x80; });
    const Dfa* format = format_of(*schema);
    return length >= schema->length.least && length <= schema->length.most &&
           (!schema->pattern || regex(*schema->pattern, Match::anywhere).matches(text)) &&
           (format == nullptr || format->matches(text));
  });
}

}  // namespace treadle::engine::grammar
