#include "server/replies.h"

#include <ctime>
#include <random>
#include <utility>

#include "core/fail.h"

namespace treadle::server {
namespace {

class WholeResponder final : public Responder {
 public:
  explicit WholeResponder(HttpPart whole) : whole_(std::move(whole)) {}
  std::optional<HttpPart> poll() override { return std::move(whole_); }

 private:
  HttpPart whole_;
};

std::string_view type_of(int status) {
  return status == 429  ? "rate_limit_error"
         : status < 500 ? "invalid_request_error"
                        : "server_error";
}

}  // namespace

std::string json_string(std::string_view text) {
  return JsonWriter().string(text).text();
}

void append_element(std::string& elements, std::string_view element) {
  elements.append(elements.empty() || element.empty() ? "" : ",").append(element);
}

Object& Object::json(std::string_view key, std::string_view value) {
  append_element(members_, json_string(key));
  members_.append(":").append(value);
  return *this;
}

Object& Object::list(std::string_view key, std::string_view elements) {
  json(key, "[").members_.append(elements).append("]");
  return *this;
}

Object& Object::string(std::string_view key, std::string_view value) {
  return json(key, json_string(value));
}

Object& Object::string_or_null(std::string_view key, std::string_view value) {
  return value.empty() ? null(key) : string(key, value);
}

Object& Object::integer(std::string_view key, std::int64_t value) {
  return json(key, std::to_string(value));
}

Object& Object::number(std::string_view key, float value) {
  return json(key, JsonWriter().number(value).text());
}

std::string make_id(std::string_view prefix) {
  thread_local std::random_device source;
  return fmt::format("{}{:08x}{:08x}{:08x}", prefix, source(), source(), source());
}

std::int64_t unix_seconds() {
  return std::time(nullptr);
}

void refuse_parameter(std::string_view name, std::string_view reason) {
  throw ApiError(400,
                 fmt::format("the parameter {} is not supported{}{}", json_string(name),
                             reason.empty() ? "" : ": ", reason),
                 "unsupported_parameter", name);
}

ApiError to_api_error(const std::exception& error) {
  if (const auto* own = dynamic_cast<const ApiError*>(&error)) {
    return *own;
  }
  const std::string message = error.what();
  const auto* known = dynamic_cast<const Error*>(&error);
  if (known == nullptr ||
      (known->code() != ErrorCode::invalid_argument && known->code() != ErrorCode::unsupported)) {
    return {500, message};
  }
  const bool is_too_long = message.find("but the context holds") != std::string::npos;
  return {400, message, is_too_long ? "context_length_exceeded" : ""};
}

HttpPart error_response(const ApiError& error) {
  const Object details = Object()
                             .string("message", error.what())
                             .string("type", type_of(error.status))
                             .string_or_null("param", error.parameter)
                             .string_or_null("code", error.code);
  return {.status = error.status,
          .headers = error.status == 429   ? "Retry-After: 1\r\n"
                     : error.status == 401 ? "WWW-Authenticate: Bearer\r\n"
                                           : "",
          .body = Object().object("error", details).text()};
}

std::unique_ptr<Responder> respond_with(HttpPart whole) {
  return std::make_unique<WholeResponder>(std::move(whole));
}

}  // namespace treadle::server
