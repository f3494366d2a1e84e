#include "treadle/tokenizer.h"

#include <algorithm>
#include <utility>

#include "core/fail.h"
#include "engine/gguf/vocabulary.h"
#include "engine/support/files.h"
#include "engine/tokenizer/blueprint.h"
#include "engine/tokenizer/decoder.h"
#include "engine/tokenizer/models.h"
#include "engine/tokenizer/normalizer.h"
#include "engine/tokenizer/post_processor.h"
#include "engine/tokenizer/pre_tokenizers.h"
#include "engine/tokenizer/unicode.h"
#include "text/json.h"

namespace treadle {

using namespace engine::tokenizer;

namespace {

void require_utf8(std::string_view text) {
  const std::size_t valid = valid_prefix_length(text);
  if (valid < text.size()) {
    fail_invalid(
        "encode: the text is not valid UTF-8: byte 0x{:02X} at offset {} begins no character",
        static_cast<unsigned char>(text[valid]), valid);
  }
}

// Checks the ranges, and returns them in order, with none empty and none touching another.
std::vector<TextRange> merge_ranges(std::string_view text, std::span<const TextRange> ranges) {
  const auto is_boundary = [&](std::size_t offset) {
    return offset == text.size() || (offset < text.size() && !is_continuation(text[offset]));
  };
  std::vector<TextRange> sorted(ranges.begin(), ranges.end());
  std::sort(sorted.begin(), sorted.end(),
            [](const TextRange& left, const TextRange& right) { return left.begin < right.begin; });
  std::vector<TextRange> merged;
  for (const TextRange& range : sorted) {
    if (range.begin > range.end || !is_boundary(range.begin) || !is_boundary(range.end)) {
      fail_invalid(
          "encode_rendered: [{}, {}) is not a range of whole characters in a text of {} bytes",
          range.begin, range.end, text.size());
    }
    if (!merged.empty() && range.begin <= merged.back().end) {
      merged.back().end = std::max(merged.back().end, range.end);
    } else if (range.begin < range.end) {
      merged.push_back(range);
    }
  }
  return merged;
}

// Those of the ordered `ranges` that overlap [begin, end).
std::span<const TextRange> overlapping(std::span<const TextRange> ranges, std::size_t begin,
                                       std::size_t end) {
  const auto first = std::partition_point(
      ranges.begin(), ranges.end(), [&](const TextRange& range) { return range.end <= begin; });
  const auto last = std::partition_point(first, ranges.end(),
                                         [&](const TextRange& range) { return range.begin < end; });
  return {first, last};
}

// The start of the character that holds the byte at `offset`.
std::size_t character_start(std::string_view text, std::size_t offset) {
  while (offset > 0 && is_continuation(text[offset])) {
    --offset;
  }
  return offset;
}

// One id more than fits shows that a text was cut.
std::size_t ids_needed(const EncodeOptions& options) {
  return options.max_tokens == 0 || options.max_tokens == SIZE_MAX ? SIZE_MAX
                                                                   : options.max_tokens + 1;
}

}  // namespace

struct Tokenizer::Impl {
  explicit Impl(const Blueprint& blueprint)
      : vocabulary(read_vocabulary(blueprint.model)),
        normalizer(blueprint.normalizer, blueprint.lowercases),
        added(blueprint.added_tokens, vocabulary, normalizer, blueprint.splits_special_tokens),
        stages(
            read_pre_tokenizer(blueprint.pre_tokenizer,
                               read_model(blueprint.model, blueprint.model_options, vocabulary))),
        post_processor(make_post_processor(blueprint)),
        decoder(read_decoder(blueprint.decoder, blueprint.cleans_up_spaces)),
        cuts_left(blueprint.cuts_left),
        fill_token(blueprint.fill_token) {}

  PostProcessor make_post_processor(const Blueprint& blueprint) const {
    const std::optional<Frame>& frame = blueprint.frame;
    const auto id_of = [&](const std::string& token) {
      const TokenId id = added.vocabulary().find(token);
      if (id == kNoToken) {
        fail_invalid("the special tokens that go round a text cannot be empty");
      }
      return id;
    };
    PostProcessor result =
        frame
            ? PostProcessor(
                  frame->style, id_of(frame->start),
                  frame->style == Frame::Style::start_only ? kNoToken : id_of(frame->separator))
            : PostProcessor(blueprint.post_processor, static_cast<TokenId>(added.special().size()));
    if (blueprint.cuts_left) {
      result.cut_left();
    }
    if (!blueprint.has_type_ids) {
      result.drop_type_ids();
    }
    return result;
  }

  void check(std::string_view text) const {
    require_utf8(text);
    if (!fill_token.empty() && text.find(fill_token) != std::string_view::npos) {
      fail_unsupported("encode: the text holds {}, but infilling is not supported", fill_token);
    }
  }

  /// The ids of `text`, or at least `enough` of those at the end that truncation keeps. Only a
  /// window of a long text is read, which gives so many more ids that its edge lies far from those.
  std::vector<TokenId> encode_enough(std::string_view text, std::size_t enough) const {
    constexpr std::size_t kFirstWindowBytes = std::size_t{64} << 10;
    constexpr std::size_t kSpareIds = 256;
    for (std::size_t size = kFirstWindowBytes; size < text.size() && enough < text.size();
         size *= 4) {
      const std::size_t edge = character_start(text, cuts_left ? text.size() - size : size);
      const std::size_t ample = 2 * enough + kSpareIds;
      std::vector<TokenId> ids = cuts_left ? encode(text.substr(edge), {}, SIZE_MAX)
                                           : encode(text.substr(0, edge), {}, ample);
      if (ids.size() >= ample) {
        return ids;
      }
    }
    return encode(text, {}, cuts_left ? SIZE_MAX : enough);
  }

  /// The ids of `text`, or at least the first `enough`. `literal` is as merge_ranges() gives it.
  std::vector<TokenId> encode(std::string_view text, std::span<const TextRange> literal,
                              std::size_t enough) const {
    Output output{.enough = enough};
    output.ids.reserve(std::min(text.size() / 3 + 8, enough));
    AddedTokens::Veto veto;
    if (!literal.empty()) {
      veto = [&](std::size_t begin, std::size_t end) {
        return keep_as_text(literal, begin, end, output);
      };
    }
    added.split(text, AddedTokens::Pass::raw, veto,
                [&](std::size_t begin, std::size_t end, TokenId id) {
                  if (id != kNoToken) {
                    output.ids.push_back(id);
                  } else {
                    encode_piece(text.substr(begin, end - begin), begin,
                                 overlapping(literal, begin, end), output);
                  }
                });
    return std::move(output.ids);
  }

  /// Encodes what lies between two raw added tokens, at `offset` in the text.
  void encode_piece(std::string_view piece, std::size_t offset, std::span<const TextRange> literal,
                    Output& output) const {
    std::string storage;
    const std::string_view text = normalizer.apply(piece, storage);
    std::vector<TextRange> moved;
    AddedTokens::Veto veto;
    if (!literal.empty()) {
      veto = [&](std::size_t begin, std::size_t end) {
        if (moved.empty()) {
          moved = normalize_ranges(piece, offset, literal);
        }
        return keep_as_text(moved, begin, end, output);
      };
    }
    added.split(text, AddedTokens::Pass::normalized, veto,
                [&](std::size_t begin, std::size_t end, TokenId id) {
                  if (id != kNoToken) {
                    output.ids.push_back(id);
                  } else {
                    stages->encode(text.substr(begin, end - begin), offset == 0 && begin == 0,
                                   output);
                  }
                });
  }

  /// Where `ranges` of the text lie in the normalised `piece`, which begins at `offset`. The rules
  /// look only at nearby characters, so each stretch is measured behind a little of the one before.
  std::vector<TextRange> normalize_ranges(std::string_view piece, std::size_t offset,
                                          std::span<const TextRange> ranges) const {
    constexpr std::size_t kContextBytes = 32;
    std::string storage;
    const auto size_of = [&](std::size_t begin, std::size_t end) {
      return normalizer.apply(piece.substr(begin, end - begin), storage).size();
    };
    std::size_t measured = 0;  // Of the piece, and what that becomes.
    std::size_t reached = 0;
    std::size_t word_end = 0;  // The context reaches back over white space, which may be stripped.
    const auto move = [&](std::size_t position) {
      const std::size_t end = std::min(std::max(position, offset) - offset, piece.size());
      const std::size_t context =
          character_start(piece, word_end - std::min(word_end, kContextBytes));
      const std::size_t before = size_of(context, measured);
      reached += std::max(size_of(context, end), before) - before;
      if (const std::size_t solid = trimmed_length(piece.substr(measured, end - measured))) {
        word_end = measured + solid;
      }
      measured = end;
      return reached;
    };
    std::vector<TextRange> moved;
    for (const TextRange& range : ranges) {
      moved.push_back({move(range.begin), move(range.end)});
    }
    return moved;
  }

  /// Whether a guarded token at [begin, end) is literal. If so, the model, whose vocabulary may
  /// hold it too, must not put it together again.
  bool keep_as_text(std::span<const TextRange> literal, std::size_t begin, std::size_t end,
                    Output& output) const {
    if (overlapping(literal, begin, end).empty()) {
      return false;
    }
    output.avoided = &added.guarded();
    return true;
  }

  Vocabulary vocabulary;
  Normalizer normalizer;
  AddedTokens added;
  std::unique_ptr<const Stage> stages;
  PostProcessor post_processor;
  std::vector<DecoderStep> decoder;
  bool cuts_left;
  std::string fill_token;
};

Blueprint::Blueprint(const Json& file, std::string origin)
    : origin(std::move(origin)),
      model(Spec(file)["model"]),
      model_options(model),
      normalizer(Spec(file)["normalizer"]),
      pre_tokenizer(Spec(file)["pre_tokenizer"]),
      post_processor(Spec(file)["post_processor"]),
      decoder(Spec(file)["decoder"]) {
  if (const std::optional<Json> entries = file.find("added_tokens")) {
    for (const Json& entry : entries->elements()) {
      added_tokens.push_back(AddedToken::read(Spec(entry)));
    }
  }
}

Tokenizer Blueprint::build() const {
  try {
    return Tokenizer(std::make_shared<const Tokenizer::Impl>(*this));
  } catch (const Error& error) {
    if (std::string_view(error.what()).find(origin) != std::string_view::npos) {
      throw;
    }
    fail(error.code(), "{}: {}", origin, error.what());
  }
}

Tokenizer::Tokenizer(std::shared_ptr<const Impl> impl) : impl_(std::move(impl)) {}

Tokenizer Tokenizer::from_file(const std::string& path) {
  if (engine::gguf::is_gguf_file(path)) {
    return engine::gguf::load_tokenizer(path);
  }
  return Blueprint(engine::load_json(path), path).build();
}

Tokenizer Tokenizer::from_json(std::string_view json) {
  const std::string origin = "tokenizer.json";
  return Blueprint(Json::parse(json, origin), origin).build();
}

Encoding Tokenizer::encode(std::string_view text, const EncodeOptions& options) const {
  impl_->check(text);
  return impl_->post_processor.apply(impl_->encode_enough(text, ids_needed(options)), options);
}

Encoding Tokenizer::encode_pair(std::string_view first, std::string_view second,
                                const EncodeOptions& options) const {
  impl_->check(first);
  impl_->check(second);
  // The cut depends on which text is the longer, and that shows once one of them is whole.
  for (std::size_t enough = ids_needed(options);; enough *= 8) {
    const std::vector<TokenId> first_ids = impl_->encode_enough(first, enough);
    const std::vector<TokenId> second_ids = impl_->encode_enough(second, enough);
    if (std::min(first_ids.size(), second_ids.size()) < enough) {
      return impl_->post_processor.apply(first_ids, second_ids, options);
    }
  }
}

std::vector<std::int32_t> Tokenizer::encode_rendered(std::string_view text,
                                                     std::span<const TextRange> literal) const {
  require_utf8(text);
  return impl_->encode(text, merge_ranges(text, literal), SIZE_MAX);
}

std::string Tokenizer::decode(std::span<const std::int32_t> ids, bool skip_special_tokens) const {
  StreamDecoder decoder(*this, skip_special_tokens);
  std::string text;
  for (const std::int32_t id : ids) {
    text += decoder.push(id);
  }
  text += decoder.finish();
  return text;
}

std::int32_t Tokenizer::vocabulary_size() const noexcept {
  return static_cast<std::int32_t>(impl_->added.special().size());
}

std::optional<std::int32_t> Tokenizer::token_to_id(std::string_view token) const {
  for (const Vocabulary* vocabulary : {&impl_->added.vocabulary(), &impl_->vocabulary}) {
    if (const TokenId id = vocabulary->find(token); id != kNoToken) {
      return id;
    }
  }
  return std::nullopt;
}

std::optional<std::string_view> Tokenizer::id_to_token(std::int32_t id) const {
  const auto token = impl_->added.vocabulary().text_of(id);
  return token ? token : impl_->vocabulary.text_of(id);
}

bool Tokenizer::is_special(std::int32_t id) const noexcept {
  return id >= 0 && id < vocabulary_size() && impl_->added.special()[id];
}

struct StreamDecoder::State {
  Tokenizer tokenizer;
  bool skip_special_tokens;
  Decoding decoding;
};

StreamDecoder::StreamDecoder(const Tokenizer& tokenizer, bool skip_special_tokens)
    : state_(std::make_unique<State>(
          State{tokenizer, skip_special_tokens, Decoding(tokenizer.impl_->decoder)})) {}

StreamDecoder::StreamDecoder(StreamDecoder&&) noexcept = default;
StreamDecoder& StreamDecoder::operator=(StreamDecoder&&) noexcept = default;
StreamDecoder::~StreamDecoder() = default;

std::string StreamDecoder::push(std::int32_t id) {
  std::string text;
  const Tokenizer::Impl& tables = *state_->tokenizer.impl_;
  const auto form = tables.added.forms().text_of(id);
  const auto token = form ? form : tables.vocabulary.text_of(id);
  if (token && !(state_->skip_special_tokens && state_->tokenizer.is_special(id))) {
    state_->decoding.push(*token, text);
  }
  return text;
}

std::string StreamDecoder::finish() {
  std::string text;
  state_->decoding.finish(text);
  return text;
}

}  // namespace treadle
