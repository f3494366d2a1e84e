// The bytes that a token adds to a text.
#pragma once

#include <array>
#include <charconv>
#include <cstdint>
#include <string>
#include <string_view>

#include "text/utf8.h"
#include "treadle/tokenizer.h"

namespace treadle {

class TokenBytes {
 public:
  explicit TokenBytes(const Tokenizer& tokenizer) : tokenizer_(tokenizer) {
    // Some decoders drop a space at the start of a text, so each token is decoded after another.
    const auto ids = tokenizer.encode("a", {.add_special_tokens = false}).ids;
    anchor_ = ids.empty() ? -1 : ids.back();
    anchor_bytes_ = tokenizer.decode({&anchor_, 1}, false).size();
  }

  /// They may be a part of a character. A special token gives its spelling, and an unknown id none.
  std::string of(std::int32_t id) const {
    std::string text = tokenizer_.decode(std::array{anchor_, id}, false).erase(0, anchor_bytes_);
    const std::string_view spelling = tokenizer_.id_to_token(id).value_or("");
    constexpr std::string_view kReplacement = "\xEF\xBF\xBD";
    if (text.find(kReplacement) == std::string::npos ||
        spelling.find(kReplacement) != std::string_view::npos) {
      return text;
    }
    if (spelling.size() == 6 && spelling.starts_with("<0x") && spelling.ends_with('>')) {
      unsigned char byte = 0;
      std::from_chars(&spelling[3], &spelling[5], byte, 16);
      return {static_cast<char>(byte)};
    }
    return from_byte_alphabet(spelling);
  }

 private:
  /// A byte-level vocabulary spells the 68 unprintable bytes, in order, from U+0100 on.
  static std::string from_byte_alphabet(std::string_view spelling) {
    std::string bytes;
    while (!spelling.empty()) {
      const auto [letter, size] = first_utf8_char(spelling);
      spelling.remove_prefix(size);
      bytes += static_cast<char>(letter < 0x100    ? letter
                                 : letter <= 0x120 ? letter - 0x100
                                 : letter <= 0x142 ? letter - 0x121 + 0x7F
                                                   : 0xAD);
    }
    return bytes;
  }

  Tokenizer tokenizer_;
  std::int32_t anchor_;
  std::size_t anchor_bytes_;
};

}  // namespace treadle
