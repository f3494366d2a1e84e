// Usage: tokenizer_probe TOKENIZER_JSON|MODEL REQUESTS_JSON
//
// Answers each request of the array with one line of JSON. A request encodes ("text", with "pair",
// "literal", "special" and "max_tokens" as options), decodes ("ids", "skip") or times the encoding
// of a list of texts ("time").

#include <fmt/format.h>

#include <chrono>
#include <cstdio>
#include <vector>

#include "engine/hub/model_source.h"
#include "engine/support/files.h"
#include "engine/tokenizer/load.h"
#include "text/json.h"
#include "treadle/error.h"
#include "treadle/tokenizer.h"

namespace {

using treadle::Json;
using treadle::JsonWriter;
using treadle::Tokenizer;

Tokenizer load(const std::string& name) {
  if (name.ends_with(".json")) {
    return Tokenizer::from_file(name);
  }
  treadle::engine::ModelSource source(name);
  return treadle::engine::load_tokenizer(source, source.require_json("config.json"))
      .tokenizer.value();
}

void write_list(JsonWriter& answer, std::string_view key, const std::vector<std::int32_t>& values) {
  answer.key(key).begin_array();
  for (const std::int32_t value : values) {
    answer.integer(value);
  }
  answer.end_array();
}

void encode(const Tokenizer& tokenizer, const Json& request, JsonWriter& answer) {
  const std::string_view text = request.at("text").as_string();
  if (const auto literal = request.find("literal")) {
    std::vector<treadle::TextRange> ranges;
    for (const Json& range : literal->elements()) {
      ranges.push_back({static_cast<std::size_t>(range.at(0).as_int()),
                        static_cast<std::size_t>(range.at(1).as_int())});
    }
    write_list(answer, "ids", tokenizer.encode_rendered(text, ranges));
    return;
  }
  const treadle::EncodeOptions options{
      .add_special_tokens = request.bool_or("special", true),
      .max_tokens = static_cast<std::size_t>(request.int_or("max_tokens", 0))};
  const auto pair = request.find("pair");
  const treadle::Encoding encoding = pair ? tokenizer.encode_pair(text, pair->as_string(), options)
                                          : tokenizer.encode(text, options);
  write_list(answer, "ids", encoding.ids);
  write_list(answer, "type_ids", encoding.type_ids);
  answer.key("truncated").boolean(encoding.truncated);
}

void decode(const Tokenizer& tokenizer, const Json& request, JsonWriter& answer) {
  const bool skip = request.bool_or("skip", true);
  treadle::StreamDecoder stream(tokenizer, skip);
  std::vector<std::int32_t> ids;
  answer.key("chunks").begin_array();
  for (const Json& id : request.at("ids").elements()) {
    ids.push_back(static_cast<std::int32_t>(id.as_int()));
    answer.string(stream.push(ids.back()));
  }
  answer.string(stream.finish()).end_array();
  answer.key("text").string(tokenizer.decode(ids, skip));
}

void time_encoding(const Tokenizer& tokenizer, const Json& texts, JsonWriter& answer) {
  const auto start = std::chrono::steady_clock::now();
  std::size_t tokens = 0;
  for (const Json& text : texts.elements()) {
    tokens += tokenizer.encode(text.as_string()).ids.size();
  }
  const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
  answer.key("tokens").integer(static_cast<std::int64_t>(tokens));
  answer.key("seconds").number(elapsed.count());
}

}  // namespace

int main(int count, char** arguments) {
  if (count != 3) {
    fmt::print(stderr, "usage: tokenizer_probe TOKENIZER_JSON|MODEL REQUESTS_JSON\n");
    return 2;
  }
  try {
    const Tokenizer tokenizer = load(arguments[1]);
    for (const Json& request : treadle::engine::load_json(arguments[2]).elements()) {
      JsonWriter answer;
      answer.begin_object();
      if (request.contains("ids")) {
        decode(tokenizer, request, answer);
      } else if (request.contains("time")) {
        time_encoding(tokenizer, request.at("time"), answer);
      } else {
        encode(tokenizer, request, answer);
      }
      fmt::print("{}\n", answer.end_object().text());
    }
  } catch (const treadle::Error& error) {
    fmt::print(stderr, "{}\n", error.what());
    return 1;
  }
  return 0;
}
