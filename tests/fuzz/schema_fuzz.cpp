// Any schema is refused, or gives a grammar in which every walk that ends has written JSON.
#include <cstdint>
#include <random>

#include "engine/grammar/json_grammar.h"
#include "fuzz/fuzzing.h"
#include "text/json.h"

namespace {

using namespace treadle::engine::grammar;

/// False if it has not ended after some steps.
bool walk(const Grammar& grammar, std::minstd_rand& random, std::string& text) {
  std::vector<Rule> stack{grammar.start};
  for (int steps = 0; steps < 2000 && !stack.empty(); ++steps) {
    const Rule rule = stack.back();
    stack.pop_back();
    if (rule == kDone) {
      continue;
    }
    const std::vector<Edge>& edges = grammar.nodes[rule].edges;
    treadle::fuzz::require(!edges.empty());
    const Edge& edge = edges[random() % edges.size()];
    stack.push_back(edge.next);
    if (edge.kind == Edge::Kind::bytes) {
      text += static_cast<char>(edge.low + random() % (edge.high - edge.low + 1));
    } else {
      const int count = edge.kind == Edge::Kind::repeat ? std::min(edge.low, 2001) : 1;
      stack.insert(stack.end(), count, edge.callee);
    }
  }
  return stack.empty();
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using namespace treadle;
  Grammar grammar;
  const bool compiles = fuzz::succeeds([&] {
    GrammarBuilder builder;
    const auto schema = Json::parse({reinterpret_cast<const char*>(data), size}, "schema");
    const Rule start = add_json(schema, "#", {}, builder);
    grammar = std::move(builder).finish(start);
  });
  std::minstd_rand random(size);
  for (int count = 0; compiles && count < 4; ++count) {
    if (std::string text; walk(grammar, random, text) && text.size() < kMaxJsonDepth) {
      Json::parse(text, "the output");
    }
  }
  return 0;
}
