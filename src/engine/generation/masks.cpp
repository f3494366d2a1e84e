#include "engine/generation/masks.h"

#include <algorithm>
#include <limits>

#include "treadle/error.h"
#include "treadle/layers.h"

namespace treadle::engine {
namespace {

constexpr std::int64_t kBits = grammar::kMaskWordBits;
constexpr std::int64_t kWords = std::int64_t{1} << kBits;

Tensor make_table(Stream& stream) {
  const Tensor staging = Tensor::staging({kWords, kBits}, DType::f32, stream.device());
  auto* entry = static_cast<float*>(staging.host_data());
  for (std::int64_t word = 0; word < kWords; ++word) {
    for (std::int64_t bit = 0; bit < kBits; ++bit) {
      *entry++ = ((word >> bit) & 1) != 0 ? 0 : -std::numeric_limits<float>::infinity();
    }
  }
  Tensor table = Tensor::empty({kWords, kBits}, DType::f32, stream.device());
  copy(staging, table, stream);
  return table;
}

/// `out` is [words, kBits]: the logits' rows, each padded to whole words.
Tensor add_masks(const Tensor& logits, const Tensor& table, const Tensor& words, const Tensor& out,
                 Stream& stream) {
  const std::int64_t rows = logits.size(0);
  Tensor masked = out.reshape({rows, out.element_count() / rows}).slice(1, 0, logits.size(1));
  copy(logits, masked, stream);
  gather(table, words, stream, {.out = out, .accumulate = true});
  return masked;
}

/// Writes the masks that follow each draft, as far as the constraint allows the drafts. Nothing
/// reads what the later rows choose.
void write_draft_masks(const Sequence& sequence, std::int32_t* words) {
  grammar::Matcher matcher = *sequence.matcher;
  for (const std::int32_t draft : sequence.drafts) {
    if (!grammar::is_allowed(matcher.mask(), draft)) {
      return;
    }
    try {
      matcher.advance(draft);
    } catch (const Error&) {
      // If the draft is right, the request's own matcher fails in the same way.
      return;
    }
    words = std::ranges::copy(matcher.mask(), words).out;
  }
}

}  // namespace

Tensor Masks::apply(const Tensor& logits, const Step& step, int turn, Stream& stream) {
  const std::int64_t width = ceil_div(logits.size(1), kBits);
  const std::int64_t count = logits.size(0) * width;
  if (!table_) {
    table_ = make_table(stream);
  }
  if (count > words_.size()) {
    masked_ = Tensor::empty({count, kBits}, DType::f32, stream.device());
    words_ = StepWords(count, stream.device());
  }
  const StepWords::Image image = words_.image(turn);
  std::fill_n(image.at(0), count, kWords - 1);
  for (const Step::Entry& entry : step.entries) {
    const Sequence& sequence = *entry.sequence;
    if (entry.rows > 0 && sequence.matcher && !sequence.ended) {
      std::ranges::copy(sequence.matcher->mask(), image.at(entry.first_row * width));
      if (entry.drafts > 0) {
        write_draft_masks(sequence, image.at((entry.first_row + 1) * width));
      }
    }
  }
  words_.send(turn, 0, count, stream);
  return add_masks(logits, table_, words_.view(0, count), masked_.slice(0, 0, count), stream);
}

void Masks::rehearse(const Tensor& logits, Stream& stream) {
  const std::int64_t count = logits.size(0) * ceil_div(logits.size(1), kBits);
  const Tensor out = Tensor::empty({count, kBits}, DType::f32, stream.device());
  add_masks(logits, Tensor::empty({1, kBits}, DType::f32, stream.device()),
            Tensor::empty({count}, DType::i32, stream.device()), out, stream);
}

}  // namespace treadle::engine
