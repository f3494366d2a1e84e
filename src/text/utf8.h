// Stepping through UTF-8 that may be malformed.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace treadle {

struct Utf8Char {
  char32_t code_point;
  std::size_t size;
};

/// The character that a non-empty `text` starts with. A byte that starts none is U+FFFD of size 1.
inline Utf8Char first_utf8_char(std::string_view text) {
  constexpr Utf8Char kMalformed{0xFFFD, 1};
  const auto lead = static_cast<unsigned char>(text[0]);
  if (lead < 0x80) {
    return {lead, 1};
  }
  const std::size_t size = lead >= 0xF0 ? 4 : lead >= 0xE0 ? 3 : 2;
  if (lead < 0xC2 || lead > 0xF4 || text.size() < size) {
    return kMalformed;
  }
  char32_t code_point = lead & (0x7FU >> size);
  for (std::size_t index = 1; index < size; ++index) {
    const auto byte = static_cast<unsigned char>(text[index]);
    if ((byte & 0xC0U) != 0x80) {
      return kMalformed;
    }
    code_point = (code_point << 6U) | (byte & 0x3FU);
  }
  const bool overlong = (size == 3 && code_point < 0x800) || (size == 4 && code_point < 0x10000);
  const bool surrogate = code_point >= 0xD800 && code_point <= 0xDFFF;
  return overlong || surrogate || code_point > 0x10FFFF ? kMalformed : Utf8Char{code_point, size};
}

/// How many bytes at the start of `text` are well formed.
inline std::size_t valid_utf8_size(std::string_view text) {
  std::size_t offset = 0;
  while (offset < text.size()) {
    const Utf8Char next = first_utf8_char(text.substr(offset));
    if (next.size == 1 && next.code_point >= 0x80) {
      break;
    }
    offset += next.size;
  }
  return offset;
}

inline void append_utf8_char(std::string& text, char32_t code_point) {
  if (code_point < 0x80) {
    text += static_cast<char>(code_point);
    return;
  }
  const unsigned tail = code_point < 0x800 ? 1 : code_point < 0x10000 ? 2 : 3;
  text += static_cast<char>((0xFF80U >> tail) | (code_point >> (6 * tail)));
  for (unsigned index = tail; index-- > 0;) {
    text += static_cast<char>(0x80U | ((code_point >> (6 * index)) & 0x3FU));
  }
}

}  // namespace treadle
