// Who may call the server: by key, by the name that they reach it under, and by their page's
// origin.
#pragma once

#include <string>

#include "server/http.h"
#include "server/server.h"

namespace treadle::server {

/// Fails for an allowed host or origin that no request could match.
void check_allowed_sites(const ServerOptions& options);

/// Refuses what another site's page could send: directly, or by pointing its own name at this
/// machine. Like check_key(), it throws an ApiError.
void check_site(const HttpRequest& request, const ServerOptions& options);
void check_key(const HttpRequest& request, const ServerOptions& options);

/// The lines that let an allowed origin read the response; none for any other.
std::string cross_origin_headers(const HttpRequest& request, const ServerOptions& options);

}  // namespace treadle::server
