#include "engine/generation/runner.h"

#include <algorithm>
#include <set>
#include <utility>

#include "treadle/experimental.h"

namespace treadle::engine {
namespace {

// Without padding, a decode step is still recorded while its calls are short enough for their
// checks to count.
constexpr std::int64_t kMaxUnpaddedGraphRows = 4;

std::int64_t allowed_context(const Decoder& decoder, const ModelOptions& options) {
  const std::int64_t context = decoder.backbone.description().max_context;
  return options.max_context > 0 ? std::min(context, options.max_context) : context;
}

}  // namespace

Runner::Work::Work(Kind kind, const BatchShape& shape, bool draws)
    : kind(kind), shape(shape), draws(draws) {
  switch (kind) {
    case Kind::decode:
      break;
    case Kind::load:
      this->shape = {.sequences = shape.sequences, .turn = shape.turn};
      break;
    case Kind::body:
      this->shape = {.tokens = shape.tokens, .sequences = shape.sequences};
      break;
    case Kind::head:
      this->shape = {.rows = shape.rows, .turn = shape.turn};
      break;
  }
}

Runner::Runner(Decoder decoder, const Profile& profile, const ModelOptions& options)
    : decoder_(std::move(decoder)),
      profile_(profile),
      stream_(decoder_.backbone.device()),
      state_(decoder_.backbone, profile.max_step_tokens, profile.max_rows(), profile.pads_shapes,
             stream_),
      logits_(Tensor::empty({profile.max_rows(), decoder_.head.vocabulary()}, DType::f32,
                            stream_.device())),
      cache_(Cache::allocate(decoder_, profile, options.cache_tokens,
                             allowed_context(decoder_, options))),
      max_context_(std::min(allowed_context(decoder_, options), cache_.capacity_tokens())),
      batch_(cache_, limits(), max_context_, stream_),
      sampler_(batch_, profile.max_rows(), stream_.device(), profile.batch_invariant),
      token_buckets_({16, 32, 64, 96, 128, 192, 256, 320, 384, 448, 512}, 128,
                     profile.max_step_tokens),
      sequence_buckets_({1, 16, 64}, profile.max_batch, profile.max_batch),
      row_buckets_(profile.row_buckets()),
      graphs_(stream_.device(), [this](const Work& work, Stream& recorder) {
        experimental::share_workspace(recorder, stream_);
        put(work, recorder);
      }) {
  stream_.synchronize();
}

Runner::~Runner() {
  drain();
}

SchedulerLimits Runner::limits() const {
  return {profile_.max_batch,
          profile_.max_step_tokens,
          decoder_.backbone.description().short_context(),
          profile_.min_shared_tokens,
          profile_.max_drafts,
          profile_.max_rows()};
}

BatchShape Runner::shape_of(const Step& step) const {
  const std::int64_t sequences = std::ssize(step.entries);
  if (step.drafts > 0 && step.tokens == step.rows) {
    return verifying_shape(sequences, step.rows, turn_);
  }
  BatchShape shape{.decodes = step.tokens == sequences && step.rows == sequences,
                   .tokens = step.tokens,
                   .sequences = sequences,
                   .rows = step.rows,
                   .turn = turn_,
                   .shares_prefixes = step.shares_prefixes};
  if (profile_.pads_shapes) {
    shape.rows = step.rows == 0 ? 0 : row_buckets_.round_up(step.rows);
    shape.tokens = shape.decodes ? shape.rows : token_buckets_.round_up(step.tokens);
    shape.sequences = shape.decodes ? shape.rows : sequence_buckets_.round_up(sequences);
  }
  return shape;
}

/// Attention on a GPU gives every sequence the time of the longest span. So where drafts are few,
/// each goes in as a sequence of its own, with the same pages; a recurrent state cannot do that. A
/// sequence that is padding costs little, so the only count that has graphs of its own is one.
BatchShape Runner::verifying_shape(std::int64_t sequences, std::int64_t rows, int turn) const {
  if (profile_.pads_shapes) {
    const bool are_few = sequences > 1 && rows <= 2 * sequences && !cache_.has_states();
    rows = row_buckets_.round_up(rows);
    if (are_few) {
      return {.decodes = true, .tokens = rows, .sequences = rows, .rows = rows, .turn = turn};
    }
    sequences = sequences == 1 ? 1 : std::min(rows - 1, profile_.max_batch);
  }
  return {.decodes = true,
          .tokens = rows,
          .sequences = sequences,
          .rows = rows,
          .turn = turn,
          .span = std::min(rows, 1 + profile_.max_drafts)};
}

std::vector<Runner::Work> Runner::all_work() const {
  std::set<Work> all;
  for (int turn = 0; turn < (profile_.overlaps_steps ? 2 : 1); ++turn) {
    for (const bool draws : {false, true}) {
      for (std::int64_t rows = 1; rows <= profile_.max_rows(); ++rows) {
        const std::int64_t padded = profile_.pads_shapes ? row_buckets_.round_up(rows) : rows;
        const BatchShape shape{true, padded, padded, padded, turn};
        all.emplace(Work::Kind::head, shape, draws);
        if (rows <= profile_.max_batch) {
          all.emplace(Work::Kind::decode, shape, draws);
        }
        if (rows > 1 && rows <= 1 + profile_.max_drafts) {
          all.emplace(Work::Kind::decode, verifying_shape(1, rows, turn), draws);
        }
        if (rows > 2 && profile_.max_drafts > 0 && profile_.max_batch > 1) {
          all.emplace(Work::Kind::decode, verifying_shape(2, rows, turn), draws);
          all.emplace(Work::Kind::decode,
                      verifying_shape(std::min(rows - 1, profile_.max_batch), rows, turn), draws);
        }
      }
    }
    for (const std::int64_t sequences : sequence_buckets_.sizes()) {
      all.emplace(Work::Kind::load, BatchShape{.sequences = sequences, .turn = turn});
    }
  }
  for (const std::int64_t sequences : sequence_buckets_.sizes()) {
    for (const std::int64_t tokens : token_buckets_.sizes()) {
      // Each sequence has a token.
      if (sequences <= sequence_buckets_.round_up(std::min(tokens, profile_.max_batch))) {
        all.emplace(Work::Kind::body, BatchShape{.tokens = tokens, .sequences = sequences});
      }
    }
  }
  return {all.begin(), all.end()};
}

void Runner::warm_up() {
  std::vector<Work> all = all_work();
  std::erase_if(all, [&](const Work& work) { return !is_recorded(work); });
  // The kernels of long prompts take longest to compile, so they start first.
  std::ranges::sort(all, std::greater<>(), [](const Work& work) { return work.shape.tokens; });
  // The others are recorded from inside the rehearsal, so that its kernels compile beside theirs.
  Graph::record(stream_.device(), [&](Stream& stream) {
    sampler_.rehearse_lists(logits_.slice(0, 0, 1), stream);
    graphs_.record_all(all);
  });
}

Runner::Ticket Runner::launch(const Step& step, const std::function<void()>& read_earlier_tokens) {
  turn_ = profile_.overlaps_steps ? 1 - turn_ : 0;
  const BatchShape shape = shape_of(step);
  const SamplingNeeds needs = SamplingNeeds::of(step);
  batch_.write(step, shape);
  if (needs.draws) {
    batch_.write_draws(step, shape);
  }

  const StatePool* states = cache_.states();
  if (states != nullptr) {
    states->run(step.moves.before, stream_);
  }
  const bool graph_draws = needs.draws && !needs.has_lists();
  if (shape.decodes) {
    run({Work::Kind::decode, shape, graph_draws});
  } else {
    run({Work::Kind::load, shape});
    run({Work::Kind::body, shape});
    if (shape.rows > 0) {
      run({Work::Kind::head, shape, graph_draws});
    }
  }
  if (states != nullptr) {
    states->run(step.moves.after, stream_);
  }
  if (needs.masks) {
    read_earlier_tokens();
  }
  if (needs.has_lists()) {
    sampler_.choose_with_lists(logits_.slice(0, 0, shape.rows), step, shape, needs, stream_);
  }
  return {turn_, needs, stream_.record_event()};
}

bool Runner::is_recorded(const Work& work) const {
  return profile_.pads_shapes || (work.kind == Work::Kind::decode && work.shape.span == 1 &&
                                  work.shape.rows <= kMaxUnpaddedGraphRows);
}

void Runner::run(const Work& work) {
  if (is_recorded(work)) {
    graphs_.get(work).replay(stream_);
  } else {
    put(work, stream_);
  }
}

void Runner::put(const Work& work, Stream& stream) const {
  const BatchShape& shape = work.shape;
  const auto does = [&](Work::Kind kind) { return shape.decodes || work.kind == kind; };
  if (does(Work::Kind::load)) {
    batch_.send(shape, stream);
  }
  if (does(Work::Kind::body)) {
    decoder_.backbone.start(batch_.inputs(shape, stream), state_, stream);
  }
  if (does(Work::Kind::head)) {
    const Tensor rows = shape.decodes ? Tensor() : batch_.row_tokens(shape);
    const Tensor logits = logits_.slice(0, 0, shape.rows);
    decoder_.head.run(decoder_.backbone.finish(shape.rows, rows, state_, stream), logits, stream);
    sampler_.choose(logits, shape, work.draws, stream);
  }
}

void Runner::download_logits(std::int64_t first_row, std::int64_t rows, float* target) {
  download(logits_.slice(0, first_row, first_row + rows), target, stream_);
}

void Runner::wait(const Ticket& ticket) {
  ticket.done.synchronize();
  stream_.check();
}

Choice Runner::choice(const Ticket& ticket, const Step::Entry& entry, std::int64_t row) const {
  return {batch_.choice(ticket.turn, entry.first_row + row),
          sampler_.likeliest(ticket.turn, ticket.needs, entry.first_row + row,
                             entry.sequence->sampling.top_logprobs)};
}

void Runner::drain() noexcept {
  try {
    stream_.synchronize();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): a failure is already known.
  }
}

}  // namespace treadle::engine
