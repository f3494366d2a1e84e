// The routes, and what every request passes through.
#include "server/server.h"

#include <algorithm>
#include <array>
#include <utility>

#include "core/embedded_file.h"
#include "core/fail.h"
#include "server/access.h"
#include "server/endpoints.h"
#include "text/percent.h"

namespace treadle {
std::span<const EmbeddedFile> chat_page_files();
}

namespace treadle::server {
namespace {

constexpr unsigned kThreadsForEachEncoder = 4;
constexpr std::string_view kModels = "/v1/models";
constexpr std::string_view kOtherRoute = "other";
constexpr std::string_view kCommonHeaders =
    "Cache-Control: no-store\r\nX-Content-Type-Options: nosniff\r\n";
constexpr std::string_view kPageHeaders =
    "Content-Security-Policy: default-src 'none'; script-src 'self'; style-src 'self'; "
    "connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'\r\n";

struct Route {
  std::string_view path;
  /// Null for a route that is read with GET.
  decltype(&answer_chat) answer = nullptr;
  /// Of the models that can serve it; any, if not given.
  std::optional<ModelKind> kind{};
  bool needs_key = true;
};

constexpr auto kRoutes = std::to_array<Route>({
    {"/v1/chat/completions", answer_chat, ModelKind::generator},
    {"/v1/completions", answer_completion, ModelKind::generator},
    {"/v1/responses", answer_response, ModelKind::generator},
    {"/v1/embeddings", answer_embeddings, ModelKind::embedder},
    {"/v1/rerank", answer_rerank, ModelKind::reranker},
    {"/tokenize", answer_tokenize},
    {kModels},
    {"/metrics"},
    {.path = "/health", .needs_key = false},
    {.path = "/", .needs_key = false},
    {.path = "/chat.css", .needs_key = false},
    {.path = "/chat.js", .needs_key = false},
});

const Route* find_route(std::string_view path) {
  const auto* route =
      std::ranges::find(kRoutes, path.starts_with("/v1/models/") ? kModels : path, &Route::path);
  return route == kRoutes.end() ? nullptr : route;
}

std::string_view name_of(ModelKind kind) {
  return kind == ModelKind::generator  ? "generator"
         : kind == ModelKind::embedder ? "embedder"
                                       : "reranker";
}

HttpPart page_file(std::string_view path) {
  const std::string_view name = path == "/" ? "index.html" : path.substr(1);
  const std::span<const EmbeddedFile> files = chat_page_files();
  return {.content_type = name.ends_with(".js")    ? "text/javascript; charset=utf-8"
                          : name.ends_with(".css") ? "text/css; charset=utf-8"
                                                   : "text/html; charset=utf-8",
          .headers = std::string(kPageHeaders),
          .body = std::string(std::ranges::find(files, name, &EmbeddedFile::name)->text)};
}

/// Adds headers to a response, and counts how it ends.
class CountedResponder final : public Responder {
 public:
  CountedResponder(std::unique_ptr<Responder> inner, std::string headers, std::string_view route,
                   RequestCounts& counts)
      : inner_(std::move(inner)), headers_(std::move(headers)), route_(route), counts_(counts) {}
  ~CountedResponder() override { ++counts_[{route_, status_}]; }

  std::optional<HttpPart> poll() override {
    std::optional<HttpPart> part = inner_->poll();
    if (part) {
      part->headers += std::exchange(headers_, {});
      status_ = part->is_last ? part->status : kClientLeft;
    }
    return part;
  }

 private:
  std::unique_ptr<Responder> inner_;
  std::string headers_;
  std::string_view route_;
  RequestCounts& counts_;
  int status_ = kClientLeft;
};

class Service final : public HttpHandler {
 public:
  Service(const ServerOptions& options, const HttpServer& http, std::vector<NamedModel> models)
      : options_(options), http_(http) {
    for (NamedModel& named : models) {
      ServedModel& served = models_.emplace_back(ServedModel{std::move(named)});
      if (served.model.info().kind != ModelKind::generator) {
        served.workers = std::make_unique<Workers>(kThreadsForEachEncoder);
      }
    }
  }

  std::optional<HttpPart> screen(const HttpRequest& head) override {
    const Route* route = find_route(head.path);
    try {
      check_site(head, options_);
      if (head.method != "OPTIONS" && (route == nullptr || route->needs_key)) {
        check_key(head, options_);
      }
      if (route == nullptr) {
        throw ApiError(404, fmt::format("there is nothing at {}", json_string(head.path)));
      }
      const std::string_view method = route->answer != nullptr ? "POST" : "GET";
      if ((head.method == "HEAD" ? "GET" : head.method) != method && head.method != "OPTIONS") {
        throw ApiError(405, fmt::format("{} takes {}", route->path, method));
      }
      return std::nullopt;
    } catch (const ApiError& error) {
      ++counts_[{route != nullptr ? route->path : kOtherRoute, error.status}];
      HttpPart refusal = error_response(error);
      refusal.headers += headers_for(head);
      return refusal;
    }
  }

  std::unique_ptr<Responder> respond(HttpRequest request, Waker wake) override {
    const Route& route = *find_route(request.path);
    std::unique_ptr<Responder> responder;
    try {
      responder = request.method == "OPTIONS" ? respond_with({.status = 204})
                  : route.answer != nullptr   ? queue(route, std::move(request.body), wake)
                                              : respond_with(get(route, request.path));
    } catch (const std::exception& error) {
      responder = respond_with(error_response(to_api_error(error)));
    }
    return std::make_unique<CountedResponder>(std::move(responder), headers_for(request),
                                              route.path, counts_);
  }

  HttpPart refuse(int status, std::string_view reason) override {
    ++counts_[{kOtherRoute, status}];
    return error_response({status, std::string(reason)});
  }

 private:
  std::string headers_for(const HttpRequest& request) const {
    return cross_origin_headers(request, options_).append(kCommonHeaders);
  }

  std::unique_ptr<Responder> queue(const Route& route, std::string text, const Waker& wake) {
    const auto places = std::make_shared<QueuePlaces>(queue_length_, options_.max_queue);
    places->hold(1);
    return workers_.defer(
        [this, &route, text = std::move(text), places, wake](const std::atomic<bool>&) {
          const Json body = Json::parse(text, "the request");
          return route.answer({body, model_for(route, body), places, wake});
        },
        wake);
  }

  /// Names are only ever compared: no request can make the server open a file or a URL.
  ServedModel& model_named(std::string_view name) {
    std::string names;
    for (ServedModel& served : models_) {
      if (served.name == name) {
        return served;
      }
      append_element(names, json_string(served.name));
    }
    throw ApiError(404,
                   fmt::format("the model {} is not loaded; the server has {}",
                               json_string(name.substr(0, 256)), names),
                   "model_not_found", "model");
  }

  /// A request may leave the model out if only one could serve it.
  ServedModel& model_for(const Route& route, const Json& body) {
    const auto suits = [&](const ServedModel& served) {
      return !route.kind || served.model.info().kind == *route.kind;
    };
    if (!body.find("model") && std::ranges::count_if(models_, suits) == 1) {
      return *std::ranges::find_if(models_, suits);
    }
    ServedModel& served = model_named(body.at("model").as_string());
    if (!suits(served)) {
      throw ApiError(400,
                     fmt::format("{} cannot serve {}: its kind is {}", served.name, route.path,
                                 name_of(served.model.info().kind)),
                     "", "model");
    }
    return served;
  }

  std::string describe(const ServedModel& served) const {
    return Object()
        .string("id", served.name)
        .string("object", "model")
        .integer("created", started_)
        .string("owned_by", "treadle")
        .string("kind", name_of(served.model.info().kind))
        .integer("max_model_len", served.model.info().max_context)
        .text();
  }

  HttpPart get(const Route& route, std::string_view path) {
    if (path == "/health") {
      return {.body = R"({"status":"ok"})"};
    }
    if (path == "/metrics") {
      return {.content_type = "text/plain; version=0.0.4", .body = to_prometheus(snapshot())};
    }
    if (route.path != kModels) {
      return page_file(path);
    }
    if (path.size() > kModels.size() + 1) {
      return {.body = describe(model_named(percent_decoded(path.substr(kModels.size() + 1))))};
    }
    std::string data;
    for (const ServedModel& served : models_) {
      append_element(data, describe(served));
    }
    return {.body = Object().string("object", "list").list("data", data).text()};
  }

  MetricsSnapshot snapshot() const {
    MetricsSnapshot now{counts_, static_cast<std::int64_t>(http_.connections()), queue_length_};
    for (const ServedModel& served : models_) {
      if (served.model.info().kind == ModelKind::generator) {
        now.generators.push_back({served.name, served.model.stats(), served.metrics});
      }
    }
    return now;
  }

  const ServerOptions& options_;
  const HttpServer& http_;
  const std::int64_t started_ = unix_seconds();
  std::atomic<std::int64_t> queue_length_ = 0;
  RequestCounts counts_;
  std::vector<ServedModel> models_;
  Workers workers_{std::clamp(std::thread::hardware_concurrency() / 2, 4U, 16U)};
};

}  // namespace

void QueuePlaces::hold(std::int64_t count) {
  if (count > limit_) {
    throw ApiError(400, fmt::format("the request asks for {} completions; the queue's limit is {}",
                                    count, limit_));
  }
  const std::int64_t more = std::max<std::int64_t>(count - held_, 0);
  std::int64_t length = length_;
  do {
    if (length + more > limit_) {
      throw ApiError(429, fmt::format("the queue is at its limit of {}", limit_), "queue_full");
    }
  } while (!length_.compare_exchange_weak(length, length + more));
  held_ += more;
}

void serve(const ServerOptions& options, const std::function<std::vector<NamedModel>()>& load,
           const std::function<void(std::string_view)>& note) {
  check_allowed_sites(options);
  HttpServer http(options.host, static_cast<int>(options.port),
                  {.body_bytes = static_cast<std::size_t>(options.max_body_bytes),
                   .connections = static_cast<std::size_t>(options.max_connections),
                   .timeout = std::chrono::seconds(options.timeout_seconds)});
  if (!http.is_loopback() && options.api_key.empty()) {
    note(fmt::format(
        "Warning: anyone who can reach {} may use the models. Set TREADLE_API_KEY or --api-key.",
        http.url()));
  }
  Service service(options, http, load());
  http.run(service, [&] { note(fmt::format("Listening on {}", http.url())); });
}

}  // namespace treadle::server
