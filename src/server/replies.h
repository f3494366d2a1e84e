// What all endpoints reply with: JSON objects, and errors in OpenAI's form.
#pragma once

#include <cstdint>
#include <exception>
#include <memory>
#include <stdexcept>
#include <string>
#include <string_view>

#include "server/http.h"
#include "text/json.h"

namespace treadle::server {

std::string json_string(std::string_view text);

/// Builds an object's text. Unlike a JsonWriter it takes parts that are JSON text already.
class Object {
 public:
  Object& json(std::string_view key, std::string_view value);
  Object& object(std::string_view key, const Object& value) { return json(key, value.text()); }
  /// `elements` are joined by commas, as append_element() leaves them.
  Object& list(std::string_view key, std::string_view elements);
  Object& string(std::string_view key, std::string_view value);
  Object& string_or_null(std::string_view key, std::string_view value);
  Object& integer(std::string_view key, std::int64_t value);
  Object& number(std::string_view key, float value);
  Object& null(std::string_view key) { return json(key, "null"); }

  std::string text() const { return "{" + members_ + "}"; }

 private:
  std::string members_;
};

void append_element(std::string& elements, std::string_view element);

/// `prefix`, and 24 random hexadecimal digits.
std::string make_id(std::string_view prefix);
std::int64_t unix_seconds();

/// A refusal with a status of its own. Of the library's errors, those of the caller give a 400.
struct ApiError : std::runtime_error {
  ApiError(int status, const std::string& message, std::string_view code = {},
           std::string_view parameter = {})
      : std::runtime_error(message), status(status), code(code), parameter(parameter) {}

  int status;
  std::string code;
  std::string parameter;
};

/// Throws the 400 for a parameter that would change the result, and cannot be applied.
[[noreturn]] void refuse_parameter(std::string_view name, std::string_view reason = {});

ApiError to_api_error(const std::exception& error);
HttpPart error_response(const ApiError& error);
std::unique_ptr<Responder> respond_with(HttpPart whole);

}  // namespace treadle::server
