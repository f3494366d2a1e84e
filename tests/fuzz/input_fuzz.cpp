// The input is a file of prompts or texts. Any bytes are refused or give sound lines, and a text
// gives the same lines however it was saved.
#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "fuzz/fuzzing.h"
#include "input.h"
#include "text/utf8.h"

namespace treadle::cli {
namespace {

using fuzz::require;
using Lines = std::vector<std::pair<std::int64_t, std::string>>;

LineReader open(std::string_view contents) {
  static const fuzz::ScratchFile file;
  file.assign(contents);
  return LineReader({.path = file.path()});
}

Lines read_lines(std::string_view contents) {
  LineReader reader = open(contents);
  Lines lines;
  while (const std::optional<Line> line = reader.next()) {
    require(!line->bytes.empty() && line->bytes.find_first_of("\r\n") == std::string::npos);
    require(lines.empty() || line->number > lines.back().first);
    require(reader.share_read() <= 1);
    fuzz::succeeds([&] { require(valid_utf8_size(line->text()) == line->bytes.size()); });
    lines.emplace_back(line->number, line->bytes);
  }
  return lines;
}

std::string as_utf16(std::string_view text, bool is_big_endian) {
  std::string bytes;
  const auto append = [&](char32_t unit) {
    bytes += static_cast<char>(is_big_endian ? unit >> 8U : unit);
    bytes += static_cast<char>(is_big_endian ? unit : unit >> 8U);
  };
  append(0xFEFF);
  while (!text.empty()) {
    const auto [code_point, size] = first_utf8_char(text);
    if (code_point < 0x10000) {
      append(code_point);
    } else {
      append(0xD800 + ((code_point - 0x10000) >> 10U));
      append(0xDC00 + (code_point & 0x3FFU));
    }
    text.remove_prefix(size);
  }
  return bytes;
}

std::string with_windows_line_ends(std::string_view text) {
  std::string result;
  for (const char character : text) {
    result += character == '\n' ? "\r\n" : std::string(1, character);
  }
  return result;
}

void check(const std::string& contents) {
  fuzz::succeeds([&] { read_lines(contents); });

  std::string text = contents.substr(0, valid_utf8_size(contents));
  std::erase_if(text, [](char character) { return character == '\0' || character == '\r'; });
  Lines lines;
  if (text.starts_with("\xEF\xBB\xBF") || !fuzz::succeeds([&] { lines = read_lines(text); })) {
    return;
  }
  const std::string windows_text = with_windows_line_ends(text);
  require(read_lines("\xEF\xBB\xBF" + windows_text + "\r\n\r\n") == lines);
  const std::string utf16 = as_utf16(windows_text, text.size() % 2 == 0);
  require(read_lines(utf16) == lines && open(utf16).read_all() == text);
}

}  // namespace
}  // namespace treadle::cli

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  treadle::cli::check({reinterpret_cast<const char*>(data), size});
  return 0;
}
