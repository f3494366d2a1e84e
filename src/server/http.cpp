#include "server/http.h"

#include <sys/resource.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <csignal>
#include <mutex>
#include <set>
#include <tuple>
#include <utility>
#include <vector>
// Otherwise Boost 1.74 takes std::result_of, which libc++ has dropped.
#define BOOST_ASIO_HAS_STD_INVOKE_RESULT 1
// Boost 1.74 uses std::exchange without including <utility>, so these come after it.
#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/signal_set.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/beast/http/parser.hpp>
#include <boost/beast/http/status.hpp>
#include <boost/beast/http/string_body.hpp>

#include "core/fail.h"

namespace treadle::server {
namespace {

namespace asio = boost::asio;
namespace http = boost::beast::http;
using Tcp = asio::ip::tcp;
using Failure = boost::system::error_code;
using Clock = std::chrono::steady_clock;

constexpr std::size_t kReadBytes = std::size_t{64} << 10;
/// How long a refused client may go on sending. To close at once would reset the connection, and
/// the client might never see the refusal.
constexpr std::chrono::seconds kLinger{5};
constexpr std::chrono::milliseconds kSweepInterval{250};
/// Descriptors that are kept for other uses, and for telling clients that there are too many.
constexpr std::size_t kSpareDescriptors = 128;

template <typename Text>
std::string to_text(const Text& text) {
  return {text.data(), text.size()};
}

std::string lower_case(std::string text) {
  std::ranges::transform(text, text.begin(), [](unsigned char c) { return std::tolower(c); });
  return text;
}

/// Raises the process's limit of descriptors, and says how many connections it has room for.
std::size_t make_room_for(std::size_t connections) {
  rlimit limit{};
  ::getrlimit(RLIMIT_NOFILE, &limit);
  const rlim_t wanted = std::min<rlim_t>(limit.rlim_max, 2 * connections + kSpareDescriptors);
  if (const rlimit raised{wanted, limit.rlim_max};
      wanted > limit.rlim_cur && ::setrlimit(RLIMIT_NOFILE, &raised) == 0) {
    limit = raised;
  }
  const rlim_t spare = std::min<rlim_t>(kSpareDescriptors, limit.rlim_cur / 2);
  return std::min<rlim_t>(connections, limit.rlim_cur - spare);
}

}  // namespace

struct HttpServer::Impl {
  /// Carries wake-ups from other threads. A step's tokens for many streams cost one system call.
  struct Mailbox {
    std::mutex mutex;
    Impl* server = nullptr;
    std::vector<std::weak_ptr<Connection>> woken;
  };

  Waker waker_for(std::weak_ptr<Connection> connection);
  void deliver();
  void accept();
  void sweep();
  void drain();

  HttpLimits limits;
  HttpHandler* handler = nullptr;
  asio::io_context context{1};
  Tcp::acceptor acceptor{context};
  Tcp::endpoint endpoint;
  asio::steady_timer sweeper{context};
  std::shared_ptr<Mailbox> mailbox = std::make_shared<Mailbox>();
  std::set<std::shared_ptr<Connection>> connections;
  /// Shared, so that a connection that is idle holds no buffer.
  std::array<char, kReadBytes> scratch{};
  std::size_t body_bytes = 0;
  bool is_accepting = false;
  bool is_draining = false;
};

/// It always watches for input, so that it learns at once of a client that leaves.
class HttpServer::Connection : public std::enable_shared_from_this<Connection> {
 public:
  Connection(Impl& server, Tcp::socket socket) : server_(server), socket_(std::move(socket)) {}

  void start() {
    Failure ignored;
    std::ignore = socket_.set_option(Tcp::no_delay(true), ignored);
    std::ignore = socket_.set_option(asio::socket_base::keep_alive(true), ignored);
    std::ignore = socket_.non_blocking(true, ignored);
    begin_request();
    watch();
    if (server_.connections.size() > server_.limits.connections) {
      refuse(429,
             fmt::format("the server has its limit of {} connections", server_.limits.connections));
    }
  }

  void poll() {
    if (!responder_ || is_writing_) {
      return;
    }
    guarded([&] {
      if (std::optional<HttpPart> part = responder_->poll()) {
        send(*part);
      }
    });
  }

  void close_if_late(Clock::time_point now) {
    if (now >= deadline_ || (server_.is_draining && is_idle())) {
      close();
    }
  }

  void close() {
    Failure ignored;
    std::ignore = socket_.close(ignored);
    state_ = State::closed;
    release_request();
    server_.connections.erase(shared_from_this());
  }

 private:
  enum class State { head, body, answering, lingering, closed };

  /// A failure, such as a lack of memory, ends this connection alone.
  void guarded(const std::function<void()>& action) {
    try {
      action();
    } catch (const std::exception&) {
      close();
    }
  }

  bool is_idle() const { return state_ == State::head && input_.empty() && !parser_->got_some(); }

  void release_request() {
    responder_.reset();
    parser_.reset();
    request_ = {};
    server_.body_bytes -= std::exchange(body_bytes_, 0);
  }

  void begin_request() {
    parser_.emplace();
    parser_->header_limit(static_cast<std::uint32_t>(server_.limits.header_bytes));
    parser_->body_limit(server_.limits.body_bytes);
    state_ = State::head;
    head_bytes_ = 0;
    has_sent_head_ = false;
    wants_head_only_ = false;
    deadline_ = Clock::now() + server_.limits.timeout;
  }

  void watch() {
    socket_.async_wait(Tcp::socket::wait_read, [self = shared_from_this()](Failure failure) {
      if (failure) {
        self->close();
      } else if (self->state_ != State::closed) {
        self->guarded([&] { self->receive(); });
      }
    });
  }

  void receive() {
    Failure failure;
    const std::size_t count = socket_.read_some(asio::buffer(server_.scratch), failure);
    if (failure && failure != asio::error::would_block) {
      return close();
    }
    // What follows a connection's last request is of no use.
    if (state_ != State::lingering && (state_ != State::answering || keeps_alive_)) {
      input_.append(server_.scratch.data(), count);
    }
    parse();
    if (state_ == State::answering && input_.size() > server_.limits.header_bytes + kReadBytes) {
      // Too much is pipelined. The client will send it again on another connection.
      keeps_alive_ = false;
      input_ = std::string();
    }
    if (state_ != State::closed) {
      watch();
    }
  }

  void parse() {
    std::size_t used = 0;
    while ((state_ == State::head || state_ == State::body) && used < input_.size()) {
      Failure failure;
      const std::size_t count = parser_->put(asio::buffer(input_) + used, failure);
      used += count;
      const bool needs_more = failure == http::error::need_more;
      head_bytes_ += state_ == State::head ? count : 0;
      const std::size_t unparsed = needs_more ? input_.size() - used : 0;
      const HttpLimits& limits = server_.limits;
      if (failure == http::error::header_limit ||
          (state_ == State::head ? head_bytes_ : 0) + unparsed > limits.header_bytes) {
        refuse(413, fmt::format("the headers are longer than {} bytes", limits.header_bytes));
      } else if (failure == http::error::body_limit) {
        refuse(413, fmt::format("the body is longer than {} bytes", limits.body_bytes));
      } else if (needs_more) {
        break;
      } else if (failure) {
        refuse(400, fmt::format("the request is not HTTP/1.1: {}", failure.message()));
      } else {
        advance();
      }
    }
    input_ = input_.substr(used);
  }

  void advance() {
    if (state_ == State::head && parser_->is_header_done()) {
      take_head();
    }
    if (state_ != State::body) {
      return;
    }
    std::string& body = parser_->get().body();
    server_.body_bytes += body.size() - std::exchange(body_bytes_, body.size());
    if (server_.body_bytes > std::max(server_.limits.all_body_bytes, body_bytes_)) {
      refuse(429, "the server holds too many bytes of other requests");
    } else if (parser_->is_done()) {
      request_.body = std::move(body);
      keeps_alive_ = parser_->keep_alive() && speaks_chunks_;
      state_ = State::answering;
      deadline_ = Clock::time_point::max();
      responder_ =
          server_.handler->respond(std::move(request_), server_.waker_for(weak_from_this()));
      poll();
    }
  }

  void take_head() {
    const auto& head = parser_->get();
    const std::string target = to_text(head.target());
    request_ = {.method = to_text(head.method_string()),
                .path = target.substr(0, target.find('?'))};
    for (const auto& field : head) {
      std::string& value = request_.headers[lower_case(to_text(field.name_string()))];
      value += (value.empty() ? "" : ", ") + to_text(field.value());
    }
    speaks_chunks_ = head.version() >= 11;
    wants_head_only_ = request_.method == "HEAD";
    if (request_.header("transfer-encoding") && !parser_->chunked()) {
      return refuse(400, "the only Transfer-Encoding that is supported is chunked");
    }
    if (const std::optional<HttpPart> refusal = server_.handler->screen(request_)) {
      return refuse(*refusal);
    }
    state_ = State::body;
    deadline_ = Clock::now() + server_.limits.timeout;
    if (lower_case(to_text(request_.header("expect").value_or(""))) == "100-continue") {
      // Nothing else is being written, so this fails only if the client is not reading.
      constexpr std::string_view kContinue = "HTTP/1.1 100 Continue\r\n\r\n";
      Failure failure;
      if (socket_.write_some(asio::buffer(kContinue.data(), kContinue.size()), failure) !=
          kContinue.size()) {
        close();
      }
    }
  }

  void refuse(int status, std::string_view reason) {
    refuse(server_.handler->refuse(status, reason));
  }

  void refuse(const HttpPart& refusal) {
    state_ = State::answering;
    keeps_alive_ = false;
    send(refusal);
  }

  std::string head_of(const HttpPart& part) const {
    const std::string framing = part.status == 204 ? ""
                                : part.is_last
                                    ? fmt::format("Content-Length: {}\r\n", part.body.size())
                                : speaks_chunks_ ? "Transfer-Encoding: chunked\r\n"
                                                 : "";
    return fmt::format("HTTP/1.1 {} {}\r\nContent-Type: {}\r\n{}{}{}\r\n", part.status,
                       to_text(http::obsolete_reason(http::int_to_status(part.status))),
                       part.content_type, framing, keeps_alive_ ? "" : "Connection: close\r\n",
                       part.headers);
  }

  void send(const HttpPart& part) {
    if (!std::exchange(has_sent_head_, true)) {
      keeps_alive_ = keeps_alive_ && !server_.is_draining;
      is_chunked_ = !part.is_last && speaks_chunks_;
      output_ = head_of(part);
    }
    if (is_chunked_) {
      output_ +=
          part.body.empty() ? "" : fmt::format("{:x}\r\n{}\r\n", part.body.size(), part.body);
      output_ += part.is_last ? "0\r\n\r\n" : "";
    } else if (!wants_head_only_) {
      output_ += part.body;
    }
    if (part.is_last) {
      release_request();
    }
    is_writing_ = true;
    write_from(0);
  }

  void write_from(std::size_t offset) {
    deadline_ = Clock::now() + server_.limits.timeout;
    socket_.async_write_some(
        asio::buffer(output_) + offset,
        [self = shared_from_this(), offset](Failure failure, std::size_t count) {
          if (failure || self->state_ == State::closed) {
            self->close();
          } else {
            self->guarded([&] { self->on_written(offset + count); });
          }
        });
  }

  void on_written(std::size_t offset) {
    if (offset < output_.size()) {
      return write_from(offset);
    }
    is_writing_ = false;
    std::string().swap(output_);
    if (responder_) {
      deadline_ = Clock::time_point::max();
      poll();
    } else if (keeps_alive_) {
      begin_request();
      parse();
    } else {
      Failure ignored;
      std::ignore = socket_.shutdown(Tcp::socket::shutdown_send, ignored);
      state_ = State::lingering;
      deadline_ = Clock::now() + kLinger;
    }
  }

  Impl& server_;
  Tcp::socket socket_;
  State state_ = State::head;
  Clock::time_point deadline_;

  std::string input_;
  std::optional<http::request_parser<http::string_body>> parser_;
  HttpRequest request_;
  std::size_t head_bytes_ = 0;
  std::size_t body_bytes_ = 0;  ///< This connection's share of Impl::body_bytes.
  bool keeps_alive_ = false;
  bool speaks_chunks_ = false;
  bool wants_head_only_ = false;

  std::unique_ptr<Responder> responder_;
  std::string output_;
  bool has_sent_head_ = false;
  bool is_chunked_ = false;
  bool is_writing_ = false;
};

Waker HttpServer::Impl::waker_for(std::weak_ptr<Connection> connection) {
  return [box = mailbox, connection = std::move(connection)] {
    const std::lock_guard lock(box->mutex);
    if (box->server == nullptr) {
      return;
    }
    box->woken.push_back(connection);
    if (box->woken.size() == 1) {
      asio::post(box->server->context, [server = box->server] { server->deliver(); });
    }
  };
}

void HttpServer::Impl::deliver() {
  std::vector<std::weak_ptr<Connection>> woken;
  {
    const std::lock_guard lock(mailbox->mutex);
    woken.swap(mailbox->woken);
  }
  for (const std::weak_ptr<Connection>& each : woken) {
    if (const std::shared_ptr<Connection> connection = each.lock()) {
      connection->poll();
    }
  }
}

void HttpServer::Impl::accept() {
  is_accepting = true;
  acceptor.async_accept([this](Failure failure, Tcp::socket socket) {
    // Out of descriptors, most likely. The next sweep tries again.
    is_accepting = false;
    if (!failure) {
      const auto connection = std::make_shared<Connection>(*this, std::move(socket));
      connections.insert(connection);
      connection->start();
      if (!is_draining) {
        accept();
      }
    }
  });
}

/// One timer for all deadlines, since a stream moves its own with every token.
void HttpServer::Impl::sweep() {
  const Clock::time_point now = Clock::now();
  for (auto next = connections.begin(); next != connections.end();) {
    const std::shared_ptr<Connection> connection = *next++;
    connection->close_if_late(now);
  }
  if (is_draining && connections.empty()) {
    return context.stop();
  }
  if (!is_accepting && !is_draining) {
    accept();
  }
  sweeper.expires_after(kSweepInterval);
  sweeper.async_wait([this](Failure) { sweep(); });
}

void HttpServer::Impl::drain() {
  is_draining = true;
  Failure ignored;
  std::ignore = acceptor.close(ignored);
}

HttpServer::HttpServer(const std::string& host, int port, const HttpLimits& limits)
    : impl_(std::make_unique<Impl>()) {
  impl_->limits = limits;
  impl_->limits.connections = make_room_for(limits.connections);
  Failure failure;
  const auto address = asio::ip::make_address(host == "localhost" ? "127.0.0.1" : host, failure);
  if (failure) {
    fail_invalid("the host must be an IP address or localhost, but is \"{}\"", host);
  }
  try {
    const Tcp::endpoint endpoint(address, static_cast<std::uint16_t>(port));
    impl_->acceptor.open(endpoint.protocol());
    impl_->acceptor.set_option(asio::socket_base::reuse_address(true));
    impl_->acceptor.bind(endpoint);
    impl_->endpoint = impl_->acceptor.local_endpoint();
  } catch (const boost::system::system_error& error) {
    fail(ErrorCode::io_failure, "cannot listen on port {} of {}: {}", port, host,
         error.code().message());
  }
  impl_->mailbox->server = impl_.get();
}

HttpServer::~HttpServer() {
  const std::lock_guard lock(impl_->mailbox->mutex);
  impl_->mailbox->server = nullptr;
}

std::string HttpServer::url() const {
  const asio::ip::address address = impl_->endpoint.address();
  return fmt::format("http://{}:{}",
                     address.is_v6() ? "[" + address.to_string() + "]" : address.to_string(),
                     impl_->endpoint.port());
}

bool HttpServer::is_loopback() const {
  return impl_->endpoint.address().is_loopback();
}

std::size_t HttpServer::connections() const {
  return impl_->connections.size();
}

void HttpServer::run(HttpHandler& handler, const std::function<void()>& on_listening) {
  impl_->handler = &handler;
  asio::signal_set signals(impl_->context, SIGTERM, SIGINT);
  signals.async_wait([&](Failure, int) {
    // A second signal ends the process.
    signals.clear();
    impl_->drain();
  });
  impl_->acceptor.listen();
  on_listening();
  impl_->sweep();
  impl_->context.run();
}

bool is_ip_address(const std::string& host) {
  Failure failure;
  asio::ip::make_address(host, failure);
  return !failure;
}

}  // namespace treadle::server
