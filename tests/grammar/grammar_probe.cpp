// Drives the constraints without a model. Usage: grammar_probe TOKENIZER.JSON
//
// Each line of input is a request, with "texts" to try and a number of random "walks" to make. Its
// line of output says which texts are allowed, what the walks that ended wrote, and what that took.

#include <ctime>
#include <iostream>
#include <random>

#include "engine/grammar/constraints.h"
#include "text/json.h"
#include "treadle/error.h"
#include "treadle/request.h"

namespace {

using namespace treadle;
using engine::grammar::Matcher;

bool allows(const Matcher& matcher, std::int32_t token) {
  return engine::grammar::is_allowed(matcher.mask(), token);
}

bool accepts(Matcher matcher, const std::vector<std::int32_t>& tokens) {
  for (const std::int32_t token : tokens) {
    if (!allows(matcher, token)) {
      return false;
    }
    matcher.advance(token);
  }
  return matcher.may_end();
}

/// It favours the tokens that close things, or few walks would end.
std::optional<std::string> walk(Matcher matcher, const Tokenizer& tokenizer, std::mt19937& random) {
  std::vector<std::int32_t> tokens;
  while (!matcher.must_end() && (!matcher.may_end() || random() % 3 != 0)) {
    if (tokens.size() == 400) {
      return std::nullopt;
    }
    std::int32_t token = *tokenizer.token_to_id(std::string(1, "\"\"]},"[random() % 5]));
    for (bool is_kept = random() % 2 == 0; !is_kept || !allows(matcher, token); is_kept = true) {
      token = static_cast<std::int32_t>(random() % tokenizer.vocabulary_size());
    }
    matcher.advance(tokens.emplace_back(token));
  }
  return tokenizer.decode(tokens, false);
}

/// Of the processor's time, which other work on the machine does not add to.
double milliseconds() {
  return 1000.0 * static_cast<double>(std::clock()) / CLOCKS_PER_SEC;
}

}  // namespace

int main(int, char** arguments) {
  const Tokenizer tokenizer = Tokenizer::from_file(arguments[1]);
  engine::grammar::Constraints constraints(tokenizer, tokenizer.vocabulary_size());
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): a test must repeat.
  for (std::string line; std::getline(std::cin, line);) {
    const Json input = Json::parse(line, "the line");
    JsonWriter output;
    try {
      GenerateRequest request;
      read_request(line, request);
      const double start = milliseconds();
      const Matcher matcher = constraints.matcher_for(request.options, {}).value();
      const double compiled = milliseconds();
      output.begin_object().key("compile_ms").number(compiled - start).key("accepts").begin_array();
      for (const Json& text : input.at("texts").elements()) {
        output.boolean(accepts(
            matcher, tokenizer.encode(text.as_string(), {.add_special_tokens = false}).ids));
      }
      output.end_array().key("texts_ms").number(milliseconds() - compiled);
      output.key("walks").begin_array();
      for (std::int64_t count = input.int_or("walks", 0); count > 0; --count) {
        if (const auto text = walk(matcher, tokenizer, random)) {
          output.string(*text);
        }
      }
      output.end_array();
    } catch (const Error& error) {
      output = {};
      output.begin_object().key("error").string(error.what());
    }
    std::cout << output.end_object().text() << '\n' << std::flush;
  }
}
