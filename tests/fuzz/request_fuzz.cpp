// Any JSON is refused, or gives a request with one prompt, whose messages and id are JSON.
#include "treadle/request.h"

#include <cstdint>

#include "fuzz/fuzzing.h"
#include "text/json.h"

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using namespace treadle;
  const std::string_view json(reinterpret_cast<const char*>(data), size);
  const auto is_json = [](const std::string& text) {
    return text.empty() || fuzz::succeeds([&] { Json::parse(text, "part"); });
  };
  GenerateRequest request;
  if (fuzz::succeeds([&] { read_request(json, request); })) {
    fuzz::require(int{request.text.has_value()} + int{request.tokens.has_value()} +
                      int{request.messages_json.has_value()} ==
                  1);
    fuzz::require(is_json(request.messages_json.value_or("")));
  }
  EmbedRequest embedding;
  fuzz::succeeds([&] { read_request(json, embedding); });
  fuzz::require(is_json(request.id_json) && is_json(embedding.id_json));
  return 0;
}
