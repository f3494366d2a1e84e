// Drafts, with random weights on the CPU. An accelerator's profile runs there too, so that its
// padding, graphs and overlapped steps are tested without one.
#include <gmock/gmock.h>

#include <algorithm>
#include <numeric>
#include <random>

#include "engine/drafts/lookup_drafter.h"
#include "engine/generation/generator.h"
#include "engine/models/architectures.h"

namespace treadle::engine {
namespace {

using testing::Each;
using testing::ElementsAre;
using testing::FloatNear;
using testing::Pointwise;
using Ids = std::vector<std::int32_t>;

std::vector<std::int64_t> counts_for(const std::vector<double>& chances, const DraftCosts& costs,
                                     std::int64_t room = 1000) {
  std::vector<DraftChance> all;
  for (std::int64_t sequence = 0; sequence < std::ssize(chances); ++sequence) {
    for (DraftChance draft{sequence, 1, chances[sequence]}; draft.depth <= 7; ++draft.depth) {
      all.push_back(draft);
      draft.chance *= chances[sequence];
    }
  }
  return choose_draft_counts(all, std::ssize(chances), room, costs);
}

TEST(DraftCounts, FollowTheChancesTheCostsAndTheLoad) {
  const DraftCosts costs{.token = 0.1};
  EXPECT_THAT(counts_for({0.95}, costs), ElementsAre(7));
  EXPECT_THAT(counts_for({0.5}, costs), ElementsAre(2));
  EXPECT_THAT(counts_for({0.05}, costs), ElementsAre(0));
  EXPECT_THAT(counts_for({0.05, 1, 0.8}, costs, 8), ElementsAre(0, 7, 1));
  EXPECT_THAT(counts_for(std::vector(64, 0.5), costs), Each(0));
  EXPECT_THAT(counts_for({0.5}, {.token = 0.1, .round = 0.3}), ElementsAre(1));
  EXPECT_THAT(counts_for({0.5}, {.token = 0.1, .experts = 12, .active_experts = 0.06}),
              ElementsAre(0));
}

TEST(LookupDrafter, TakesTheLongestMatchAndLearnsItsChance) {
  LookupDrafter drafter;
  Sequence sequence{.tokens = {1, 2, 3, 4, 50, 51, 9, 3, 4, 60, 1, 2, 3, 4}, .prompt_length = 14};
  const auto draft = [&](std::int64_t count) {
    drafter.draft({{{&sequence, count}}});
    return std::exchange(sequence.drafts, {});
  };
  const auto chance = [&] {
    double first = 0;
    drafter.estimate(sequence, {&first, 1});
    return first;
  };
  EXPECT_THAT(draft(3), ElementsAre(50, 51, 9));
  sequence.tokens.push_back(70);
  EXPECT_EQ(chance(), 0);
  sequence.tokens.insert(sequence.tokens.end(), {71, 70});
  EXPECT_THAT(draft(5), ElementsAre(71, 70, 71, 70, 71));

  std::mt19937 random(0);
  std::generate_n(std::back_inserter(sequence.tokens), 2000, [&] { return random() % 64; });
  EXPECT_LT(chance(), 0.1);
  const Ids passage(sequence.tokens.begin() + 500, sequence.tokens.begin() + 540);
  sequence.tokens.insert(sequence.tokens.end(), passage.begin(), passage.end());
  EXPECT_GT(chance(), 0.9);
  EXPECT_THAT(draft(2), ElementsAre(sequence.tokens[540], sequence.tokens[541]));
  // It goes on after a token has been replaced by two.
  sequence.tokens.insert(sequence.tokens.end(), {80, 81, sequence.tokens[541]});
  EXPECT_THAT(draft(2), ElementsAre(sequence.tokens[542], sequence.tokens[543]));
}

struct Family {
  const char* name;
  const char* config;
};

constexpr Family kFamilies[] = {
    {"plain", R"("model_type": "qwen3")"},
    {"sliding", R"("model_type": "qwen3", "use_sliding_window": true, "sliding_window": 12,
        "layer_types": ["sliding_attention", "full_attention"])"},
    {"recurrent", R"("model_type": "qwen3_5_text", "linear_key_head_dim": 16,
        "linear_value_head_dim": 16, "linear_num_key_heads": 2, "linear_num_value_heads": 2,
        "layer_types": ["linear_attention", "full_attention"])"},
    {"long_rope", R"("model_type": "phi3", "original_max_position_embeddings": 64,
        "rope_scaling": {"type": "longrope", "short_factor": [1, 1, 1, 1, 1, 1, 1, 1],
        "long_factor": [9, 9, 9, 9, 9, 9, 9, 9]})"},
};

/// Whether the profile is an accelerator's, whether a model drafts, and the family.
class Drafts : public testing::TestWithParam<std::tuple<bool, bool, Family>> {
 protected:
  static Decoder decoder(DType cache_dtype) {
    const std::string config = std::string("{") + std::get<Family>(GetParam()).config +
                               R"(, "num_hidden_layers": 2, "hidden_size": 64, "head_dim": 16,
        "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2,
        "vocab_size": 5, "max_position_embeddings": 256})";
    const auto weights = Weights::random(Device::open("cpu"), DType::f32, DType::f32);
    return {describe_model(Json::parse(config, "config")), *weights, cache_dtype};
  }

  /// The small model is the same but for a coarse cache, so it is often right, and not always.
  static std::unique_ptr<Generator> make(bool drafts, const ModelOptions& options) {
    Profile profile = drafts && std::get<0>(GetParam()) ? Profile::accelerator() : Profile::host();
    profile.page_size = 8;
    profile.max_batch = 6;
    profile.max_step_tokens = 40;
    profile.max_drafts = drafts ? 5 : 0;
    DraftSource source;
    if (drafts && std::get<1>(GetParam())) {
      source.decoder.emplace(decoder(DType::e4m3));
    }
    const auto tokenizer = Tokenizer::from_json(R"({"decoder": {"type": "Fuse"}, "model": {
        "type": "BPE", "merges": [], "vocab": {"a": 0, "b": 1, "c": 2, "ab": 3, "-": 4}}})");
    return std::make_unique<Generator>(decoder(DType::f32), GenerationConfig(), tokenizer, profile,
                                       options, std::move(source));
  }
};
INSTANTIATE_TEST_SUITE_P(Engine, Drafts,
                         testing::Combine(testing::Bool(), testing::Bool(),
                                          testing::ValuesIn(kFamilies)),
                         [](const auto& instance) {
                           return std::string(std::get<0>(instance.param) ? "accelerator"
                                                                          : "host") +
                                  (std::get<1>(instance.param) ? "_model_" : "_lookup_") +
                                  std::get<2>(instance.param).name;
                         });

GenerateOptions varied_options(std::uint64_t seed, std::mt19937& random) {
  const auto one_in = [&](unsigned count) { return random() % count == 0; };
  GenerateOptions options{.max_tokens = static_cast<std::int64_t>(1 + random() % 90),
                          .temperature = one_in(2) ? 0.0F : 0.2F,
                          .seed = seed,
                          .logprobs = !one_in(4),
                          .top_logprobs = one_in(4) ? 2 : 0};
  options.repetition_penalty = one_in(4) ? 1.2F : 1.0F;
  options.frequency_penalty = one_in(3) ? 0.02F : 0;
  options.presence_penalty = one_in(4) ? 0.1F : 0;
  if (one_in(5)) {
    options.logit_bias[1] = 0.1F;
  }
  if (one_in(4)) {
    options.regex = "([ab]{3}-[bc]){8}";
  } else if (one_in(4)) {
    options.stop = {"cc-", "aaaaaaaaa", "--a"};
  } else if (one_in(8)) {
    options.stop_token_ids = {2};
  }
  return options;
}

TEST_P(Drafts, ChangeNoAnswerInACrowdThatIsCachedAndPreempted) {
  const auto plain = make(false, {.reuse_prefixes = false});
  const auto drafting = make(true, {.cache_tokens = 256});
  drafting->warm_up();
  const std::int64_t graphs = drafting->stats().recorded_graphs;

  std::mt19937 random(1);
  std::vector<Ids> texts(1);
  std::int64_t drafted = 0;
  std::int64_t accepted = 0;
  std::int64_t cached = 0;
  for (std::uint64_t wave = 0; wave < 16; ++wave) {
    std::vector<std::tuple<Ids, GenerateOptions, std::shared_ptr<Request>>> requests;
    for (std::uint64_t index = 0; index <= wave % 8; ++index) {
      // Some go on from an earlier answer, and so read the pages that its drafts wrote.
      Ids prompt = texts[random() % texts.size()];
      prompt.resize(prompt.size() < 100 ? prompt.size() : 0);
      std::generate_n(std::back_inserter(prompt), 1 + random() % 20, [&] { return random() % 5; });
      const GenerateOptions options = varied_options(8 * wave + index, random);
      requests.emplace_back(prompt, options, drafting->submit(prompt, options));
    }
    drafting->submit(texts.back().empty() ? Ids{1} : texts.back(), {})->cancel();
    for (auto& [prompt, options, request] : requests) {
      const Completion expected = plain->submit(prompt, options)->result();
      const Completion actual = request->result();
      ASSERT_EQ(actual.tokens, expected.tokens) << *options.seed;
      EXPECT_EQ(actual.text, expected.text);
      EXPECT_EQ(actual.finish_reason, expected.finish_reason);
      EXPECT_THAT(actual.logprobs, Pointwise(FloatNear(1e-5F), expected.logprobs));
      ASSERT_EQ(actual.top_logprobs.size(), expected.top_logprobs.size());
      for (std::size_t index = 0; index < actual.top_logprobs.size(); ++index) {
        EXPECT_NEAR(actual.top_logprobs[index][0].logprob, expected.top_logprobs[index][0].logprob,
                    1e-5F);
      }
      EXPECT_LT(actual.accepted_tokens, std::ssize(actual.tokens));
      drafted += actual.drafted_tokens;
      accepted += actual.accepted_tokens;
      cached += actual.cached_tokens;
      prompt.insert(prompt.end(), actual.tokens.begin(), actual.tokens.end());
      texts.push_back(prompt);
    }
  }
  drafting->submit(Ids{1}, {.max_tokens = 2})->result();
  const ModelStats stats = drafting->stats();
  EXPECT_GT(accepted, 100);
  EXPECT_GT(drafted, accepted + 10);
  EXPECT_GE(stats.accepted_tokens, accepted);
  EXPECT_GT(cached, 0);
  EXPECT_GT(stats.preemptions, 0);
  EXPECT_EQ(stats.free_cache_tokens, stats.cache_tokens);
  EXPECT_EQ(stats.recorded_graphs, graphs);
}

}  // namespace
}  // namespace treadle::engine
