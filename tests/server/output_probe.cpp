// Parses texts as a model's output. Usage: output_probe MODEL
//
// The input has "tools" and "texts". The output lists each text's segments, with neighbours of one
// kind joined. It fails if they depend on how the text is cut into pieces.
#include <iostream>
#include <sstream>

#include "server/output_parser.h"

namespace {

using namespace treadle::server;
using treadle::Json;

std::string parse(OutputParser parser, std::string_view text, std::size_t piece_bytes) {
  Segments all;
  for (bool is_last = false; !is_last; text.remove_prefix(std::min(piece_bytes, text.size()))) {
    is_last = text.empty();
    for (const Segment& segment : parser.push(text.substr(0, piece_bytes), is_last)) {
      if (!all.empty() && all.back().kind == segment.kind && segment.kind != Segment::Kind::call) {
        all.back().text += segment.text;
      } else {
        all.push_back(segment);
      }
    }
  }
  const char* const names[] = {"content", "reasoning", "call", "arguments"};
  treadle::JsonWriter list;
  list.begin_array();
  for (const Segment& segment : all) {
    list.begin_array()
        .string(names[static_cast<int>(segment.kind)])
        .string(segment.text)
        .end_array();
  }
  return list.end_array().text();
}

}  // namespace

int main(int, char** arguments) {
  std::ostringstream input;
  input << std::cin.rdbuf();
  const Json body = Json::parse(input.str(), "the input");
  const ModelForms forms = ModelForms::of(treadle::Model(arguments[1], {.device = "cpu"}));
  const OutputParser parser(forms, start_of(forms, "<|start|>assistant"),
                            std::make_shared<ToolUse>(ToolUse::read(body)));
  std::string results;
  for (const Json& each : body.at("texts").elements()) {
    const std::string_view text = each.as_string();
    const std::string whole = parse(parser, text, text.size());
    for (std::size_t piece_bytes = 1; piece_bytes < text.size(); ++piece_bytes) {
      if (const std::string cut = parse(parser, text, piece_bytes); cut != whole) {
        std::cerr << whole << ", but in pieces of " << piece_bytes << ": " << cut << '\n';
        return 1;
      }
    }
    append_element(results, whole);
  }
  std::cout << '[' << results << "]\n";
}
