#include "server/access.h"

#include <fmt/format.h>
#include <openssl/crypto.h>

#include <algorithm>
#include <cctype>

#include "core/fail.h"
#include "server/replies.h"

namespace treadle::server {
namespace {

bool same_letters(std::string_view left, std::string_view right) {
  return std::ranges::equal(left, right, [](unsigned char one, unsigned char other) {
    return std::tolower(one) == std::tolower(other);
  });
}

bool is_listed(const std::vector<std::string>& list, std::string_view name) {
  return std::ranges::any_of(
      list, [&](const std::string& entry) { return entry == "*" || same_letters(entry, name); });
}

std::string without_port(std::string_view host) {
  return std::string(host.starts_with('[') ? host.substr(1, host.find(']') - 1)
                                           : host.substr(0, host.rfind(':')));
}

}  // namespace

void check_allowed_sites(const ServerOptions& options) {
  for (const std::string& host : options.allowed_hosts) {
    if (host.find_first_of(":/") != std::string::npos && !is_ip_address(host)) {
      fail_invalid("--allow-host takes a name without a scheme or port, but got {}",
                   json_string(host));
    }
  }
  for (const std::string& origin : options.allowed_origins) {
    const std::size_t scheme = origin.find("://");
    if (origin != "*" && origin != "null" &&
        (scheme == std::string::npos || origin.find('/', scheme + 3) != std::string::npos)) {
      fail_invalid(
          "--allow-origin takes a scheme and a host without a path, as in "
          "https://app.example, but got {}",
          json_string(origin));
    }
  }
}

void check_site(const HttpRequest& request, const ServerOptions& options) {
  // Browsers always send a Host. No site can make an IP address its own name.
  const std::string host(request.header("host").value_or("localhost"));
  const std::string name = without_port(host);
  if (!same_letters(name, "localhost") && !is_ip_address(name) &&
      !is_listed(options.allowed_hosts, name)) {
    throw ApiError(
        403, fmt::format("the host name {} is not allowed; see --allow-host", json_string(name)),
        "host_not_allowed");
  }
  const auto origin = request.header("origin");
  if (origin && !same_letters(*origin, "http://" + host) &&
      !same_letters(*origin, "https://" + host) && !is_listed(options.allowed_origins, *origin)) {
    throw ApiError(
        403, fmt::format("the origin {} is not allowed; see --allow-origin", json_string(*origin)),
        "origin_not_allowed");
  }
}

void check_key(const HttpRequest& request, const ServerOptions& options) {
  constexpr std::string_view kScheme = "Bearer ";
  const std::string& key = options.api_key;
  const std::string_view given = request.header("authorization").value_or("");
  if (!key.empty() && (given.size() != kScheme.size() + key.size() ||
                       !same_letters(given.substr(0, kScheme.size()), kScheme) ||
                       CRYPTO_memcmp(&given[kScheme.size()], key.data(), key.size()) != 0)) {
    throw ApiError(401, "the API key is missing or wrong; send it as \"Authorization: Bearer KEY\"",
                   "invalid_api_key");
  }
}

std::string cross_origin_headers(const HttpRequest& request, const ServerOptions& options) {
  const auto origin = request.header("origin");
  if (!origin || !is_listed(options.allowed_origins, *origin)) {
    return {};
  }
  std::string lines = fmt::format("Access-Control-Allow-Origin: {}\r\nVary: Origin\r\n", *origin);
  if (request.method == "OPTIONS") {
    lines += fmt::format(
        "Access-Control-Allow-Methods: GET, POST\r\nAccess-Control-Allow-Headers: {}\r\n"
        "Access-Control-Max-Age: 600\r\n",
        request.header("access-control-request-headers").value_or(""));
  }
  return lines;
}

}  // namespace treadle::server
