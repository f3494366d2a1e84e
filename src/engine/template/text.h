// Strings that remember which of their bytes came from a message, and Python's operations on them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <ctime>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "engine/template/budget.h"
#include "text/utf8.h"

namespace treadle::engine::jinja {

/// Valid UTF-8. Offsets count bytes.
class Text {
 public:
  Text() = default;
  explicit Text(std::string_view bytes, bool from_message = false) { append(bytes, from_message); }

  std::string_view view() const { return bytes_; }
  std::size_t size() const { return bytes_.size(); }
  bool empty() const { return bytes_.empty(); }
  bool is_from_message(std::size_t offset) const { return marks_[offset] != 0; }
  bool has_message_bytes() const { return marks_.find('\1') != std::string::npos; }

  void append(std::string_view bytes, bool from_message = false);
  void append(const Text& other) { append(other, 0, other.size()); }
  void append(const Text& other, std::size_t begin, std::size_t end);
  Text slice(std::size_t begin, std::size_t end) const;

  /// Appends `source` with each character replaced by what `convert(output, code_point)` appends to
  /// a std::string. The replacement is from a message if the character was.
  template <typename Convert>
  void append_converted(const Text& source, Convert convert);

 private:
  void grow(std::size_t bytes);

  std::string bytes_;
  std::string marks_;  // One for each byte.
  Reservation memory_;
};

template <typename Convert>
void Text::append_converted(const Text& source, Convert convert) {
  constexpr std::size_t kRunBytes = 4096;
  std::string run;
  for (std::size_t offset = 0; offset < source.size();) {
    const bool from_message = source.is_from_message(offset);
    const Utf8Char next = first_utf8_char(source.view().substr(offset));
    convert(run, next.code_point);
    offset += next.size;
    if (offset == source.size() || source.is_from_message(offset) != from_message ||
        run.size() >= kRunBytes) {
      spend_scanning(2 * run.size());
      append(run, from_message);
      run.clear();
    }
  }
}

enum class Side { left, right, both };
enum class LetterCase { lower, upper, capitalized };

/// Python's str.isspace.
bool is_space(char32_t code_point);
/// Whether Python's repr writes the character as it is.
bool is_printable(char32_t code_point);
/// `text` without the given characters, or without white space, at its ends.
std::string_view stripped(std::string_view text, Side side,
                          std::optional<std::string_view> characters = {});

std::size_t count_characters(std::string_view text);
/// As string_view::find, in linear time.
std::size_t find(std::string_view text, std::string_view wanted, std::size_t from = 0);

/// The whole of `text` as a decimal number, whatever the locale; nothing if it is not one.
std::optional<std::int64_t> parse_integer(std::string_view text);
std::optional<double> parse_real(std::string_view text);
/// strftime in the C locale and the local time zone.
std::string format_time(std::string_view format, std::time_t time);

Text strip(const Text& text, Side side, std::optional<std::string_view> characters = {});
/// A negative `max_count` means no limit.
std::vector<Text> split(const Text& text, std::optional<std::string_view> separator,
                        std::int64_t max_count);
std::vector<Text> split_lines(const Text& text);
Text replace(const Text& text, std::string_view old_part, const Text& new_part,
             std::int64_t max_count);
Text change_case(const Text& text, LetterCase wanted);
Text escape_html(const Text& text);

}  // namespace treadle::engine::jinja
