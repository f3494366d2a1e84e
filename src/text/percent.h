// The escapes of a URL's path or fragment.
#pragma once

#include <charconv>
#include <string>
#include <string_view>

namespace treadle {

/// A % that two hexadecimal digits do not follow stays as it is.
inline std::string percent_decoded(std::string_view text) {
  std::string decoded;
  for (std::size_t index = 0; index < text.size(); ++index) {
    const std::string_view digits = text.substr(index + 1, 2);
    unsigned char byte = 0;
    const bool is_escape =
        text[index] == '%' &&
        std::from_chars(digits.data(), digits.data() + digits.size(), byte, 16).ptr -
                digits.data() ==
            2;
    decoded += is_escape ? static_cast<char>(byte) : text[index];
    index += is_escape ? 2 : 0;
  }
  return decoded;
}

}  // namespace treadle
