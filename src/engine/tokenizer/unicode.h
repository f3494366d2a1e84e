// UTF-8 and the character classes that tokenizers use.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>

#include "text/utf8.h"

namespace treadle::engine::tokenizer {

inline constexpr std::string_view kReplacementCharacter = "\xEF\xBF\xBD";

inline bool is_ascii(char byte) {
  return static_cast<unsigned char>(byte) < 0x80;
}
inline bool is_continuation(char byte) {
  return (static_cast<unsigned char>(byte) & 0xC0) == 0x80;
}

/// The length of the character that begins with `lead`, in valid UTF-8.
inline std::size_t character_length(char lead) {
  const auto byte = static_cast<unsigned char>(lead);
  if (byte < 0xE0) {
    return byte < 0x80 ? 1 : 2;
  }
  return byte < 0xF0 ? 3 : 4;
}

/// Reads the character at `position` of valid UTF-8, and moves `position` past it.
inline char32_t read_character(std::string_view text, std::size_t& position) {
  const std::size_t length = character_length(text[position]);
  char32_t character = static_cast<unsigned char>(text[position]);
  if (length > 1) {
    character &= 0x7FU >> length;
    for (std::size_t index = 1; index < length; ++index) {
      character = (character << 6) | (static_cast<unsigned char>(text[position + index]) & 0x3FU);
    }
  }
  position += length;
  return character;
}

/// Where the character that ends at `end` (above 0) begins.
inline std::size_t previous_character(std::string_view text, std::size_t end) {
  do {
    --end;
  } while (end > 0 && is_continuation(text[end]));
  return end;
}

/// The length of the longest prefix that is ASCII.
std::size_t ascii_prefix_length(std::string_view bytes);
/// The length of the longest prefix that is valid UTF-8.
std::size_t valid_prefix_length(std::string_view bytes);

/// Appends `bytes`, with U+FFFD for each broken sequence, and returns how many it consumed: all
/// but, if `more_follows`, an unfinished character at the end.
std::size_t append_lossy(std::string& text, std::string_view bytes, bool more_follows);

/// `text` with every `from` (not empty) turned into `to`.
std::string replace_all(std::string_view text, std::string_view from, std::string_view to);

bool is_whitespace(char32_t character);
/// Unicode punctuation, and all ASCII symbols.
bool is_punctuation(char32_t character);
bool is_numeric(char32_t character);
/// Control, format and private-use characters.
bool is_control(char32_t character);
bool is_mark(char32_t character);
bool is_nonspacing_mark(char32_t character);

/// The end of the whitespace that begins at `position`.
std::size_t skip_whitespace(std::string_view text, std::size_t position);
/// The length of `text` without its trailing whitespace.
std::size_t trimmed_length(std::string_view text);

/// Lower case, character by character.
std::string to_lowercase(std::string_view text);

enum class NormalForm { nfc, nfd, nfkc, nfkd };
std::string to_normal_form(std::string_view text, NormalForm form);

/// The end of the grapheme cluster that begins at `position`.
std::size_t grapheme_end(std::string_view text, std::size_t position);

/// Byte-level vocabularies spell each byte as one printable character.
char32_t byte_to_printable(unsigned char byte);
/// The inverse; -1 for a character that stands for no byte.
int printable_to_byte(char32_t character);

}  // namespace treadle::engine::tokenizer
