// The endpoints that answer in one piece: embeddings, scores and token ids.
#include <fmt/ranges.h>
#include <openssl/evp.h>

#include <algorithm>
#include <numeric>

#include "core/fail.h"
#include "server/endpoints.h"
#include "server/parameters.h"

namespace treadle::server {
namespace {

constexpr std::size_t kMaxTexts = 2048;
constexpr std::size_t kMaxTokenized = std::size_t{1} << 20;

/// The views last as long as `input`'s document.
std::vector<std::string_view> read_texts(const Json& input) {
  if (!input.is_array()) {
    return {input.as_string()};
  }
  if (input.size() == 0 || input.size() > kMaxTexts) {
    input.reject(fmt::format("must have from 1 to {} texts, but has {}", kMaxTexts, input.size()));
  }
  std::vector<std::string_view> texts;
  for (const Json& text : input.elements()) {
    if (text.is_object()) {
      refuse_others(text, {"text"});
    }
    texts.push_back((text.is_object() ? text.at("text") : text).as_string());
  }
  return texts;
}

template <typename Options>
Options read_options(const Json& body, const std::atomic<bool>& has_left) {
  Options options{.on_progress = [&has_left](std::size_t) {
    if (has_left) {
      throw ApiError(kClientLeft, "the client has left");
    }
  }};
  if (const auto name = body.find("prompt_name")) {
    options.prompt_name = name->as_string();
  }
  return options;
}

void check_truncation(const Call& call, std::span<const std::size_t> truncated) {
  if (!truncated.empty() && !call.body.bool_or("truncate", false)) {
    throw ApiError(400,
                   fmt::format("text {} is longer than the model's {} tokens; shorten it, or set "
                               "\"truncate\" to true",
                               truncated.front(), call.served.model.info().max_context),
                   "context_length_exceeded");
  }
}

/// Counts the texts' tokens, each with the query if there is one. A text that is too long is thus
/// refused before any is run, unless it is the model's own prompt that makes it so.
Object usage_of(const Call& call, std::span<const std::string_view> texts,
                std::optional<std::string_view> query = {}) {
  const Model& model = call.served.model;
  const EncodeOptions options{.max_tokens = static_cast<std::size_t>(model.info().max_context)};
  std::int64_t tokens = 0;
  for (std::size_t index = 0; index < texts.size(); ++index) {
    const Encoding encoding = query ? model.tokenizer().encode_pair(*query, texts[index], options)
                                    : model.tokenizer().encode(texts[index], options);
    check_truncation(call, {&index, encoding.truncated ? 1U : 0U});
    tokens += std::ssize(encoding.ids);
  }
  return Object().integer("prompt_tokens", tokens).integer("total_tokens", tokens);
}

std::string as_base64(std::span<const float> values) {
  std::string text((values.size_bytes() + 2) / 3 * 4, '\0');
  EVP_EncodeBlock(reinterpret_cast<unsigned char*>(text.data()),
                  reinterpret_cast<const unsigned char*>(values.data()),
                  static_cast<int>(values.size_bytes()));
  return "\"" + text + "\"";
}

std::string as_numbers(std::span<const float> values) {
  JsonWriter list;
  list.begin_array();
  for (const float value : values) {
    list.number(value);
  }
  return list.end_array().text();
}

Object embed(const Call& call, const std::atomic<bool>& has_left) {
  const Json& body = call.body;
  refuse_others(body, {"input", "encoding_format", "dimensions", "prompt_name", "truncate"});
  const std::int64_t size = call.served.model.info().embedding_size;
  if (body.int_or("dimensions", size) != size) {
    refuse_parameter("dimensions", fmt::format("this model's embeddings have {}", size));
  }
  const std::string_view format = body.string_or("encoding_format", "float");
  if (format != "float" && format != "base64") {
    body.at("encoding_format").reject("must be float or base64");
  }
  const std::vector<std::string_view> texts = read_texts(body.at("input"));
  const Object usage = usage_of(call, texts);
  const Embeddings rows =
      call.served.model.embed(texts, read_options<EmbedOptions>(body, has_left));
  check_truncation(call, rows.truncated);
  std::string data;
  for (std::int64_t index = 0; index < std::ssize(texts); ++index) {
    const auto row = std::span(rows.values).subspan(index * size, size);
    append_element(data,
                   Object()
                       .string("object", "embedding")
                       .integer("index", index)
                       .json("embedding", format == "float" ? as_numbers(row) : as_base64(row))
                       .text());
  }
  return Object().string("object", "list").list("data", data).object("usage", usage);
}

Object rerank(const Call& call, const std::atomic<bool>& has_left) {
  const Json& body = call.body;
  refuse_others(body,
                {"query", "documents", "top_n", "return_documents", "prompt_name", "truncate"});
  const std::string_view query = body.at("query").as_string();
  const std::vector<std::string_view> texts = read_texts(body.at("documents"));
  limit_repetition("the query", query.size(), texts.size());
  const std::size_t top = body.find("top_n") ? body.at("top_n").as_int(1, 1 << 30) : texts.size();
  const bool returns_documents = body.bool_or("return_documents", false);
  const Object usage = usage_of(call, texts, query);
  const Scores scores =
      call.served.model.rerank(query, texts, read_options<RerankOptions>(body, has_left));
  check_truncation(call, scores.truncated);
  std::vector<std::int64_t> order(texts.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {},
                    [&](std::int64_t index) { return std::pair(-scores.values[index], index); });
  order.resize(std::min(top, order.size()));
  std::string results;
  for (const std::int64_t index : order) {
    Object result =
        Object().integer("index", index).number("relevance_score", scores.values[index]);
    if (returns_documents) {
      result.object("document", Object().string("text", texts[index]));
    }
    append_element(results, result.text());
  }
  return Object().string("id", make_id("rerank-")).list("results", results).object("usage", usage);
}

std::unique_ptr<Responder> on_own_workers(const Call& call, decltype(embed) run) {
  return call.served.workers->defer(
      [call, run](const std::atomic<bool>& has_left) {
        return respond_with({.body = run(call, has_left).string("model", call.served.name).text()});
      },
      call.wake);
}

std::vector<std::int32_t> tokenize(const Json& body, const ServedModel& served) {
  const Model& model = served.model;
  if (body.find("messages")) {
    GenerateRequest request = read_chat(body, served.forms).prompts.front();
    request.chat.max_prompt_tokens = kMaxTokenized;
    return encode_request(model, request);
  }
  refuse_others(body, {"prompt", "add_special_tokens"});
  const Encoding encoding =
      model.tokenizer().encode(body.at("prompt").as_string(),
                               {.add_special_tokens = body.bool_or("add_special_tokens", true),
                                .max_tokens = kMaxTokenized});
  if (encoding.truncated) {
    fail_invalid("the prompt has more than {} tokens, which is the limit", kMaxTokenized);
  }
  return encoding.ids;
}

}  // namespace

std::unique_ptr<Responder> answer_embeddings(const Call& call) {
  return on_own_workers(call, embed);
}

std::unique_ptr<Responder> answer_rerank(const Call& call) {
  return on_own_workers(call, rerank);
}

std::unique_ptr<Responder> answer_tokenize(const Call& call) {
  const std::vector<std::int32_t> ids = tokenize(call.body, call.served);
  return respond_with({.body = Object()
                                   .list("tokens", fmt::format("{}", fmt::join(ids, ",")))
                                   .integer("count", std::ssize(ids))
                                   .integer("max_model_len", call.served.model.info().max_context)
                                   .text()});
}

}  // namespace treadle::server
