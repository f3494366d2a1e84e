// Writes completions in the forms of the three generating endpoints, streamed or whole.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "server/output_parser.h"
#include "server/replies.h"
#include "text/token_bytes.h"
#include "treadle/model.h"

namespace treadle::server {

struct Usage {
  std::int64_t prompt_tokens = 0;
  std::int64_t cached_tokens = 0;
  std::int64_t completion_tokens = 0;
  std::int64_t reasoning_tokens = 0;
};

struct AnswerSettings {
  Json request;
  std::string model;
  Tokenizer tokenizer;
  std::size_t choices = 1;
  bool streams = false;
  bool streams_usage = false;
  bool logprobs = false;
  /// Empty, or for each prompt the text that goes before its completions.
  std::vector<std::string> echoes;
};

/// Each method appends to `out`: events if the answer is streamed, and else at the end all of it.
class AnswerWriter {
 public:
  virtual ~AnswerWriter() = default;
  virtual void begin(std::string& out) = 0;
  /// `segments` stand for the piece's text.
  virtual void add(std::size_t choice, const Completion& piece, const Segments& segments,
                   std::string& out) = 0;
  virtual void end(const Usage& usage, std::string& out) = 0;
  /// For a stream that has begun, in place of end().
  virtual void fail(const ApiError& error, std::string& out) = 0;
};

std::unique_ptr<AnswerWriter> write_chat(const AnswerSettings& settings);
std::unique_ptr<AnswerWriter> write_completion(const AnswerSettings& settings);
std::unique_ptr<AnswerWriter> write_response(const AnswerSettings& settings);

/// The elements of a list of log-probabilities, as chats and responses have it.
std::string logprob_entries(const Completion& piece, const Tokenizer& tokenizer);

}  // namespace treadle::server
