#include "engine/template/printing.h"

#include <cmath>
#include <numeric>

#include "text/json.h"

namespace treadle::engine::jinja {
namespace {

using Kind = Value::Kind;

std::string format_real(double value) {
  if (std::isnan(value)) {
    return "nan";
  }
  const std::string digits = fmt::format("{}", value);
  return digits.find_first_of(".en") == std::string::npos ? digits + ".0" : digits;
}

void print_quoted(Text& output, const Text& text) {
  const auto has = [&](char letter) { return text.view().find(letter) != std::string_view::npos; };
  const std::string_view quote = has('\'') && !has('"') ? "\"" : "'";
  output.append(quote);
  output.append_converted(text, [&](std::string& result, char32_t letter) {
    const auto code = static_cast<unsigned>(letter);
    if (letter == '\\' || letter == static_cast<char32_t>(quote[0])) {
      result += {'\\', static_cast<char>(letter)};
    } else if (letter == '\n' || letter == '\r' || letter == '\t') {
      append_json_char(result, letter);
    } else if (is_printable(letter)) {
      append_utf8_char(result, letter);
    } else {
      result += code < 0x100     ? fmt::format("\\x{:02x}", code)
                : code < 0x10000 ? fmt::format("\\u{:04x}", code)
                                 : fmt::format("\\U{:08x}", code);
    }
  });
  output.append(quote);
}

/// Python's repr.
void print_literal(Text& output, const Value& value) {
  spend(1);
  std::string_view comma;
  switch (value.kind()) {
    case Kind::undefined:
      return output.append("Undefined");
    case Kind::none:
      return output.append("None");
    case Kind::boolean:
      return output.append(value.is_true() ? "True" : "False");
    case Kind::integer:
      return output.append(fmt::format("{}", value.as_integer()));
    case Kind::real:
      return output.append(format_real(value.as_real()));
    case Kind::string:
      return print_quoted(output, value.text());
    case Kind::list:
    case Kind::tuple:
      output.append(value.kind() == Kind::list ? "[" : "(");
      for (const Value& element : value.elements()) {
        output.append(std::exchange(comma, ", "));
        print_literal(output, element);
      }
      return output.append(value.kind() == Kind::list ? "]" : value.length() == 1 ? ",)" : ")");
    case Kind::dict:
      output.append("{");
      for (const auto& [key, member] : value.members()) {
        output.append(std::exchange(comma, ", "));
        print_literal(output, key);
        output.append(": ");
        print_literal(output, member);
      }
      return output.append("}");
    default:
      fail_unsupported("printing {} is not supported", value.type_name());
  }
}

class JsonPrinter {
 public:
  JsonPrinter(Text& output, const JsonStyle& style) : output_(output), style_(style) {}

  void print_value(const Value& value, int depth) {
    spend(1);
    if (value.is_string()) {
      print_string(value.text());
    } else if (value.is_dict()) {
      print_dict(value, depth);
    } else if (value.kind() == Kind::list || value.kind() == Kind::tuple) {
      output_.append("[");
      for (std::size_t index = 0; index < value.length(); ++index) {
        begin_element(index, depth);
        print_value(value.elements()[index], depth + 1);
      }
      close("]", value.length(), depth);
    } else {
      output_.append(scalar(value));
    }
  }

 private:
  static std::string scalar(const Value& value) {
    switch (value.kind()) {
      case Kind::none:
        return "null";
      case Kind::boolean:
        return value.is_true() ? "true" : "false";
      case Kind::integer:
        return fmt::format("{}", value.as_integer());
      case Kind::real:
        if (std::isinf(value.as_real())) {
          return value.as_real() < 0 ? "-Infinity" : "Infinity";
        }
        return std::isnan(value.as_real()) ? "NaN" : format_real(value.as_real());
      default:
        value.reject("cannot be written as JSON");
    }
  }

  void print_string(const Text& text) {
    output_.append("\"");
    output_.append_converted(text, [&](std::string& result, char32_t letter) {
      const auto code = static_cast<unsigned>(letter);
      if (!style_.ensure_ascii || code < 0x7F) {
        append_json_char(result, letter);
      } else if (code < 0x10000) {
        result += fmt::format("\\u{:04x}", code);
      } else {
        result += fmt::format("\\u{:04x}\\u{:04x}", 0xD800 + ((code - 0x10000) >> 10U),
                              0xDC00 + (code & 0x3FFU));
      }
    });
    output_.append("\"");
  }

  void print_dict(const Value& dict, int depth) {
    std::vector<std::size_t> order(dict.length());
    std::iota(order.begin(), order.end(), 0);
    if (style_.sort_keys) {
      order = sorted_order(dict.iterate());
    }
    output_.append("{");
    for (std::size_t index = 0; index < order.size(); ++index) {
      const auto& [key, value] = dict.members()[order[index]];
      begin_element(index, depth);
      print_string(key.is_string() ? key.text() : Text(scalar(key)));
      output_.append(style_.colon);
      print_value(value, depth + 1);
    }
    close("}", order.size(), depth);
  }

  void begin_element(std::size_t index, int depth) {
    if (index > 0) {
      output_.append(style_.comma);
    }
    break_line(depth + 1);
  }

  void close(std::string_view bracket, std::size_t count, int depth) {
    if (count > 0) {
      break_line(depth);
    }
    output_.append(bracket);
  }

  void break_line(int depth) {
    if (style_.indent) {
      spend(depth / 4);
      output_.append("\n");
      for (int level = 0; level < depth; ++level) {
        output_.append(*style_.indent);
      }
    }
  }

  Text& output_;
  const JsonStyle& style_;
};

}  // namespace

void print(Text& output, const Value& value) {
  if (value.is_string()) {
    output.append(value.text());
  } else if (!value.is_undefined()) {
    print_literal(output, value);
  }
}

Text to_literal(const Value& value) {
  Text text;
  print_literal(text, value);
  return text;
}

Text to_text(const Value& value) {
  Text text;
  print(text, value);
  return text;
}

Text to_json(const Value& value, const JsonStyle& style) {
  Text text;
  JsonPrinter(text, style).print_value(value, 0);
  return text;
}

}  // namespace treadle::engine::jinja
