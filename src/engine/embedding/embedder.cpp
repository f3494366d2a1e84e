#include "engine/embedding/embedder.h"

#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <memory>
#include <utility>

#include "core/fail.h"
#include "engine/support/parallel.h"
#include "engine/support/warning.h"
#include "text/utf8.h"

namespace treadle::engine {
namespace {

constexpr std::size_t kTextsTokenizedAtOnce = 256;
constexpr std::size_t kTextsForAThread = 16;

void check_ids(const char* what, std::span<const std::int32_t> ids, std::int64_t rows) {
  for (const std::int32_t id : ids) {
    if (id < 0 || id >= rows) {
      fail_invalid("the tokenizer gives the {} {}, but the model has {}", what, id, rows);
    }
  }
}

double sum_of_squares(std::span<const float> values) {
  double sum = 0;
  for (const double value : values) {
    sum += value * value;
  }
  return sum;
}

/// Finishes the rows of one call on the host, and keeps them.
struct RowWriter {
  void operator()(std::size_t text, std::span<const float> row) const {
    const float margin = row.front() - row.back();
    if (subtracts && row.size() == 2) {
      row = {&margin, 1};
    }
    const std::span<const float> kept = row.first(width);
    const double squares = sum_of_squares(normalizes_after_cut ? kept : row);
    if (!std::isfinite(squares)) {
      fail(ErrorCode::device_failure,
           "text {}: the result is not finite: the weights are damaged, or the activations "
           "overflow their type (try the dtype bf16 or f32)",
           text);
    }
    const auto scale = static_cast<float>(normalizes ? 1 / std::max(std::sqrt(squares), 1e-12) : 1);
    float* target = values->data() + text * width;
    for (const float value : kept) {
      *target++ = sigmoid ? 1 / (1 + std::exp(-value)) : value * scale;
    }
  }

  std::shared_ptr<std::vector<float>> values;
  std::size_t width;
  bool normalizes;
  /// A model's own Normalize comes before the cut to `truncate_dim`, and a caller's after it.
  bool normalizes_after_cut;
  bool sigmoid;
  /// See Pipeline::judges.
  bool subtracts;
};

}  // namespace

Embedder::Embedder(Backbone backbone, PoolingHead head, Pipeline pipeline, Tokenizer tokenizer,
                   const Profile& profile, std::optional<PairTemplate> pair_template)
    : encoder_{std::move(backbone), std::move(head), pipeline.max_tokens},
      pipeline_(std::move(pipeline)),
      tokenizer_(std::move(tokenizer)),
      profile_(profile),
      pair_template_(std::move(pair_template)) {
  batcher();  // A lack of memory shows at loading.
}

Embedder::~Embedder() {
  if (ProcessBatcher* const current = current_; current->process == ::getpid()) {
    delete current;
  }
}

Batcher& Embedder::batcher() {
  ProcessBatcher* current = current_;
  if (current == nullptr || current->process != ::getpid()) {
    std::unique_ptr<ProcessBatcher> fresh(new ProcessBatcher{::getpid(), {encoder_, profile_}});
    if (current_.compare_exchange_strong(current, fresh.get())) {
      current = fresh.release();
    }
  }
  return current->batcher;
}

Embeddings Embedder::run(std::optional<std::string_view> query,
                         std::span<const std::string_view> texts, const EmbedOptions& options) {
  if (options.prompt && options.prompt_name) {
    warn({}, "prompt_name is not used, since a prompt was given as well");
  }
  const std::string_view prompt = pipeline_.choose_prompt(options.prompt, options.prompt_name);
  if (valid_utf8_size(prompt) < prompt.size()) {
    fail_invalid("the prompt is not valid UTF-8 at byte {}", valid_utf8_size(prompt));
  }
  const std::size_t unpooled = count_unpooled_tokens(prompt);
  Embeddings result;
  const auto tokenize = [&](std::size_t first) {
    std::vector<TokenizedText> group(std::min(kTextsTokenizedAtOnce, texts.size() - first));
    const auto tokenize_one = [&](std::size_t offset) {
      try {
        auto& [encoding, prefix] = group[offset];
        encoding = encode(prompt, query, texts[first + offset]);
        prefix = static_cast<std::int32_t>(std::min(unpooled, encoding.ids.size()));
      } catch (const Error& error) {
        fail(error.code(), "text {}: {}", first + offset, error.what());
      }
    };
    parallel_for(group.size(), tokenize_one, kTextsForAThread);
    for (std::size_t offset = 0; offset < group.size(); ++offset) {
      if (group[offset].encoding.truncated) {
        result.truncated.push_back(first + offset);
      }
    }
    return group;
  };

  const auto width = static_cast<std::size_t>(pipeline_.width);
  const RowWriter writer{.values = std::make_shared<std::vector<float>>(texts.size() * width),
                         .width = width,
                         .normalizes = options.normalize.value_or(pipeline_.normalize),
                         .normalizes_after_cut = options.normalize.has_value(),
                         .sigmoid = pipeline_.sigmoid,
                         .subtracts = pipeline_.judges};
  batcher().run({.texts = texts.size(),
                 .pooling = options.pooling.value_or(pipeline_.pooling),
                 .tokenize = tokenize,
                 .on_progress = options.on_progress},
                writer);
  result.values = std::move(*writer.values);
  return result;
}

Encoding Embedder::encode(std::string_view prompt, std::optional<std::string_view> query,
                          std::string_view text) const {
  std::string first(prompt);
  first += query.value_or(text);
  const EncodeOptions options{.add_special_tokens = pipeline_.add_special_tokens,
                              .max_tokens = static_cast<std::size_t>(pipeline_.max_tokens)};
  Encoding encoding = pair_template_
                          ? pair_template_->encode(prompt, *query, text, options.max_tokens)
                      : query ? tokenizer_.encode_pair(first, text, options)
                              : tokenizer_.encode(first, options);
  const InputDescription& input = encoder_.backbone.description().input;
  const std::int64_t types = input.token_types ? input.token_types->rows : 1;
  if (types == 1) {
    encoding.type_ids.assign(encoding.ids.size(), 0);
  }
  check_ids("token id", encoding.ids, input.tokens.rows);
  check_ids("token type", encoding.type_ids, types);
  return encoding;
}

/// sentence-transformers measures a prompt on its own, less a closing special token.
std::size_t Embedder::count_unpooled_tokens(std::string_view prompt) const {
  if (pipeline_.pools_prompt || prompt.empty()) {
    return 0;
  }
  const std::vector<std::int32_t> ids = encode(prompt, std::nullopt, "").ids;
  return ids.size() - (!ids.empty() && tokenizer_.is_special(ids.back()) ? 1 : 0);
}

}  // namespace treadle::engine
