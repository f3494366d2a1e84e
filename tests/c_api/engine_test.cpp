// The C functions of the engine, on real checkpoints.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <future>
#include <memory>
#include <string>
#include <vector>

#include "treadle/model.h"
#include "treadle/treadle.h"

namespace {

using ::testing::HasSubstr;
using ModelHandle = std::unique_ptr<treadle_model, decltype(&treadle_model_free)>;
using CompletionHandle = std::unique_ptr<treadle_completion, decltype(&treadle_completion_free)>;

using Ids = std::vector<std::int32_t>;

constexpr const char* kGenerator = "HuggingFaceTB/SmolLM2-135M-Instruct";

void ok(treadle_status status) {
  EXPECT_EQ(status, TREADLE_OK) << treadle_last_error();
}

/// These two free what they are given.
Ids ids_from(treadle_encoding* encoding) {
  std::size_t count = 0;
  const std::int32_t* first = treadle_encoding_ids(encoding, &count);
  Ids ids(first, first + count);
  treadle_encoding_free(encoding);
  return ids;
}

std::string string_from(treadle_text* text) {
  std::size_t bytes = 0;
  const char* first = treadle_text_data(text, &bytes);
  std::string result(first, bytes);
  treadle_text_free(text);
  return result;
}

Ids tokens_of(const treadle_completion* completion) {
  std::size_t count = 0;
  const std::int32_t* first = treadle_completion_tokens(completion, &count);
  return {first, first + count};
}

ModelHandle load(const char* name) {
  treadle_model_options options = TREADLE_MODEL_OPTIONS;
  options.device = "cpu";
  treadle_model* model = nullptr;
  EXPECT_EQ(treadle_model_load(name, &options, &model), TREADLE_OK) << treadle_last_error();
  return {model, treadle_model_free};
}

CompletionHandle generate(const ModelHandle& model, const char* prompt,
                          const treadle_generate_options& options) {
  treadle_completion* completion = nullptr;
  if (treadle_generate(model.get(), prompt, &options, &completion) != TREADLE_OK) {
    throw std::runtime_error(treadle_last_error());
  }
  return {completion, treadle_completion_free};
}

std::string text_of(const CompletionHandle& completion) {
  return treadle_completion_text(completion.get(), nullptr);
}

TEST(CEngineTest, GeneratesStreamsStopsAndCancels) {
  const ModelHandle model = load(kGenerator);
  std::string streamed;
  treadle_generate_options options = TREADLE_GENERATE_OPTIONS;
  options.temperature = 0;
  options.max_tokens = 7;
  options.user_data = &streamed;
  options.on_text = [](const char* text, std::size_t bytes, void* user_data) {
    static_cast<std::string*>(user_data)->append(text, bytes);
    return 0;
  };
  const CompletionHandle answer = generate(model, "What is the capital of France?", options);
  EXPECT_THAT(text_of(answer), HasSubstr("Paris"));
  EXPECT_EQ(text_of(answer), streamed);
  EXPECT_STREQ(treadle_completion_finish_reason(answer.get()), "length");
  std::size_t count = 0;
  EXPECT_NE(treadle_completion_tokens(answer.get(), &count), nullptr);
  EXPECT_EQ(count, 7U);

  options.prompt_format = TREADLE_PROMPT_CHAT_JSON;
  const char* chat = R"([{"role": "user", "content": "What is the capital of France?"}])";
  EXPECT_EQ(text_of(generate(model, chat, options)), text_of(answer));

  const char* stop[] = {" 7"};
  options.prompt_format = TREADLE_PROMPT_RAW;
  options.max_tokens = 500;
  options.stop = stop;
  options.stop_count = 1;
  EXPECT_EQ(text_of(generate(model, "1, 2, 3, 4, 5,", options)), " 6,");

  options.stop_count = 0;
  options.on_text = [](const char*, std::size_t, void*) { return 1; };
  EXPECT_STREQ(treadle_completion_finish_reason(generate(model, "1, 2, 3, 4, 5,", options).get()),
               "cancelled");

  float value = 0;
  EXPECT_EQ(treadle_embed(model.get(), stop, 1, &value, 1, nullptr), TREADLE_INVALID_ARGUMENT);
  EXPECT_EQ(treadle_generate(model.get(), "\xff", nullptr, nullptr), TREADLE_INVALID_ARGUMENT);
  EXPECT_THAT(treadle_last_error(), HasSubstr("UTF-8"));
}

TEST(CEngineTest, ConstrainsItsText) {
  const ModelHandle model = load(kGenerator);
  treadle_generate_options options = TREADLE_GENERATE_OPTIONS;
  options.json_schema = R"({"const": [1]})";
  EXPECT_THAT(text_of(generate(model, "A list", options)), testing::MatchesRegex(R"(\[\s*1\s*])"));
  const char* choices[] = {"Rome", "Paris"};
  options.choices = choices;
  options.choice_count = 2;
  EXPECT_EQ(treadle_generate(model.get(), "a", &options, nullptr), TREADLE_INVALID_ARGUMENT);
  options.json_schema = nullptr;
  EXPECT_EQ(text_of(generate(model, "Name the capital of France.", options)), "Paris");
}

TEST(CEngineTest, TokenizesAsTheCppApiDoes) {
  treadle_tokenizer* tokenizer = nullptr;
  constexpr const char* kName = "cross-encoder/ms-marco-MiniLM-L6-v2";
  ok(treadle_model_tokenizer(load(kName).get(), &tokenizer));
  const treadle::Tokenizer same = treadle::Model(kName, {.device = "cpu"}).tokenizer();

  treadle_encoding* encoding = nullptr;
  ok(treadle_tokenizer_encode(tokenizer, "a\0loom", 6, nullptr, &encoding));
  EXPECT_EQ(treadle_encoding_truncated(encoding), 0);
  const Ids ids = ids_from(encoding);
  EXPECT_EQ(ids, same.encode({"a\0loom", 6}).ids);
  const treadle_encode_options options{sizeof options, 0, 2};
  ok(treadle_tokenizer_encode_pair(tokenizer, "a b", 3, "c", 1, &options, &encoding));
  EXPECT_EQ(treadle_encoding_truncated(encoding), 1);
  EXPECT_EQ(treadle_encoding_type_ids(encoding, nullptr)[1], 1);
  EXPECT_EQ(ids_from(encoding), same.encode_pair("a b", "c", {false, 2}).ids);
  const treadle_text_range second = {5, 10};
  ok(treadle_tokenizer_encode_rendered(tokenizer, "[SEP][SEP]", 10, &second, 1, &encoding));
  EXPECT_EQ(ids_from(encoding), same.encode_rendered("[SEP][SEP]", {{{5, 10}}}));

  treadle_text* text = nullptr;
  ok(treadle_tokenizer_decode(tokenizer, ids.data(), ids.size(), 0, &text));
  EXPECT_EQ(string_from(text), same.decode(ids, false));
  treadle_stream_decoder* decoder = nullptr;
  ok(treadle_stream_decoder_create(tokenizer, 1, &decoder));
  std::string streamed;
  for (const std::int32_t id : ids) {
    ok(treadle_stream_decoder_push(decoder, id, &text));
    streamed += string_from(text);
  }
  ok(treadle_stream_decoder_finish(decoder, &text));
  EXPECT_EQ(streamed + string_from(text), same.decode(ids));
  treadle_stream_decoder_free(decoder);

  std::size_t bytes = 0;
  const char* token = treadle_tokenizer_id_to_token(tokenizer, 102, &bytes);
  EXPECT_EQ(std::string_view(token, bytes), "[SEP]");
  EXPECT_EQ(treadle_tokenizer_id_to_token(tokenizer, -1, &bytes), nullptr);
  EXPECT_EQ(treadle_tokenizer_token_to_id(tokenizer, "[SEP]", 5), 102);
  EXPECT_EQ(treadle_tokenizer_token_to_id(tokenizer, "[SEP]", 4), -1);
  EXPECT_EQ(treadle_tokenizer_is_special(tokenizer, 102), 1);
  EXPECT_EQ(treadle_tokenizer_vocabulary_size(tokenizer), 30522);
  EXPECT_EQ(treadle_tokenizer_encode(tokenizer, "\xff", 1, nullptr, &encoding),
            TREADLE_INVALID_ARGUMENT);
  treadle_tokenizer_free(tokenizer);

  const std::string_view json = R"({"model": {"type": "BPE", "vocab": {"a": 0}, "merges": []}})";
  ok(treadle_tokenizer_from_json(json.data(), json.size(), &tokenizer));
  EXPECT_EQ(treadle_tokenizer_vocabulary_size(tokenizer), 1);
  treadle_tokenizer_free(tokenizer);
  EXPECT_NE(treadle_tokenizer_from_file("/no/such/file", &tokenizer), TREADLE_OK);
  EXPECT_THAT(treadle_last_error(), HasSubstr("/no/such/file"));
}

TEST(CEngineTest, DescribesAModelAndItsChats) {
  const ModelHandle model = load(kGenerator);
  treadle_model_info loaded = TREADLE_MODEL_INFO;
  treadle_model_info inspected = TREADLE_MODEL_INFO;
  ok(treadle_model_get_info(model.get(), &loaded));
  ok(treadle_model_inspect(kGenerator, nullptr, &inspected));
  for (const treadle_model_info& info : {loaded, inspected}) {
    EXPECT_STREQ(info.architecture, "llama");
    EXPECT_THAT((std::vector{info.layers, info.hidden_size, info.mlp_size, info.heads,
                             info.kv_heads, info.head_dim, info.vocabulary_size}),
                ::testing::ElementsAre(30, 576, 1536, 9, 3, 64, 49152));
    EXPECT_TRUE(info.kind == TREADLE_MODEL_GENERATOR && info.has_chat_template == 1);
  }
  treadle_device* device = nullptr;
  ok(treadle_model_device(model.get(), &device));
  EXPECT_STREQ(treadle_device_name(device), "cpu");
  treadle_device_free(device);

  const treadle_message messages[] = {{"system", "Rhyme."}, {"assistant", "A loom"}};
  const char* json =
      R"([{"role": "system", "content": "Rhyme."}, {"role": "assistant", "content": "A loom"}])";
  treadle_chat_options chat = TREADLE_CHAT_OPTIONS;
  chat.continue_final_message = 1;
  treadle_text* text = nullptr;
  ok(treadle_render_chat(model.get(), messages, 2, &chat, &text));
  EXPECT_EQ(string_from(text),
            "<|im_start|>system\nRhyme.<|im_end|>\n<|im_start|>assistant\nA loom");
  chat.continue_final_message = chat.add_generation_prompt = 0;
  ok(treadle_render_chat_json(model.get(), json, &chat, &text));
  EXPECT_THAT(string_from(text), ::testing::EndsWith("A loom<|im_end|>\n"));
  treadle_encoding *listed = nullptr, *parsed = nullptr;
  ok(treadle_encode_chat(model.get(), messages, 2, &chat, &listed));
  ok(treadle_encode_chat_json(model.get(), json, &chat, &parsed));
  EXPECT_EQ(ids_from(listed), ids_from(parsed));
  chat.allow_special_tokens = 1;
  ok(treadle_encode_prompt(model.get(), "<|endoftext|>", &chat, &parsed));
  EXPECT_THAT(ids_from(parsed), ::testing::Contains(0));

  std::string warnings;
  chat.variables_json = R"({"tools": [{"type": "function", "function": {"name": "weave"}}]})";
  chat.on_warning = [](const char* warning, void* all) {
    *static_cast<std::string*>(all) += warning;
  };
  chat.user_data = &warnings;
  treadle_generate_options options = TREADLE_GENERATE_OPTIONS;
  options.max_tokens = 1;
  options.chat = &chat;
  generate(model, "Hello", options);
  EXPECT_THAT(warnings, HasSubstr("tools"));
  chat.max_prompt_tokens = 3;
  EXPECT_EQ(treadle_generate(model.get(), "Hello", &options, nullptr), TREADLE_INVALID_ARGUMENT);
  options.prompt_format = TREADLE_PROMPT_RAW;
  EXPECT_EQ(treadle_generate(model.get(), "Hello", &options, nullptr), TREADLE_INVALID_ARGUMENT);
  EXPECT_THAT(treadle_last_error(), HasSubstr("`chat`"));
  options.chat = nullptr;
  EXPECT_EQ(treadle_generate(model.get(), std::string(9000, '7').c_str(), &options, nullptr),
            TREADLE_INVALID_ARGUMENT);
  EXPECT_THAT(treadle_last_error(), HasSubstr("longer than the context"));
}

/// A small model with random weights, once through each interface.
class CRequestTest : public ::testing::Test {
 protected:
  static constexpr const char* kConfig = R"({
    "model_type": "llama", "architectures": ["LlamaForCausalLM"], "hidden_size": 32,
    "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2,
    "vocab_size": 20, "max_position_embeddings": 128, "eos_token_id": 2})";

  CRequestTest() {
    treadle_model_options settings = TREADLE_MODEL_OPTIONS;
    settings.device = "cpu";
    settings.max_step_tokens = 8;
    settings.reuse_prefixes = 0;
    ok(treadle_model_with_random_weights(kConfig, &settings, &model));
    options.max_tokens = 40;
    options.temperature = 1;
    options.seed = &seed;
    options.ignore_end_tokens = 1;
  }
  ~CRequestTest() override { treadle_model_free(model); }

  const Ids prompt = Ids(40, 3);
  const std::uint64_t seed = 7;
  treadle_model* model = nullptr;
  treadle_generate_options options = TREADLE_GENERATE_OPTIONS;
  treadle::Model same = treadle::Model::with_random_weights(
      kConfig, {.device = "cpu", .max_step_tokens = 8, .reuse_prefixes = false});
  treadle::GenerateOptions same_options{
      .max_tokens = 40, .temperature = 1, .seed = seed, .ignore_end_tokens = true};
};

TEST_F(CRequestTest, QuantisesAsItLoads) {
  treadle_model_options settings = TREADLE_MODEL_OPTIONS;
  settings.device = "cpu";
  settings.quantize = TREADLE_WEIGHT_INT4;
  settings.quantize_group_size = 32;
  const treadle::Model expected = treadle::Model::with_random_weights(
      kConfig,
      {.device = "cpu", .quantize = treadle::WeightFormat::int4, .quantize_group_size = 32});
  treadle_model* quantized = nullptr;
  ok(treadle_model_with_random_weights(kConfig, &settings, &quantized));
  treadle_model_info info = TREADLE_MODEL_INFO;
  ok(treadle_model_get_info(quantized, &info));
  EXPECT_STREQ(info.quantization, "int4");
  EXPECT_EQ(info.weight_bytes, expected.info().weight_bytes);
  EXPECT_EQ(info.weight_bytes_per_step, expected.info().weight_bytes_per_step);
  treadle_model_free(quantized);

  ok(treadle_model_get_info(model, &info));
  EXPECT_STREQ(info.quantization, "");
  settings.quantize = 6;
  EXPECT_EQ(treadle_model_with_random_weights(kConfig, &settings, &quantized),
            TREADLE_INVALID_ARGUMENT);
}

TEST_F(CRequestTest, PenalisesBiasesAndReportsProbabilities) {
  const std::int32_t biased[] = {4, 5};
  const float biases[] = {-INFINITY, 2};
  options.repetition_penalty = *(same_options.repetition_penalty = 3.0F);
  options.presence_penalty = same_options.presence_penalty = -1;
  options.frequency_penalty = same_options.frequency_penalty = 0.5F;
  options.top_logprobs = same_options.top_logprobs = 3;
  options.logit_bias_count = 2;
  options.logit_bias_tokens = biased;
  options.logit_bias_values = biases;
  same_options.logit_bias = {{4, -INFINITY}, {5, 2}};
  const treadle::Completion expected = same.submit(prompt, same_options).result();
  ASSERT_EQ(expected.top_logprobs.size(), 40U);

  treadle_completion* completion = nullptr;
  ok(treadle_generate_from_ids(model, prompt.data(), prompt.size(), &options, &completion));
  EXPECT_EQ(tokens_of(completion), expected.tokens);
  std::size_t count = 0;
  EXPECT_EQ(treadle_completion_logprobs(completion, &count)[39], expected.logprobs[39]);
  EXPECT_EQ(count, 40U);
  const treadle_token_logprob* likeliest = treadle_completion_top_logprobs(completion, 39, &count);
  ASSERT_EQ(count, 3U);
  EXPECT_EQ(likeliest[2].token, expected.top_logprobs[39][2].token);
  EXPECT_EQ(likeliest[2].logprob, expected.top_logprobs[39][2].logprob);
  EXPECT_EQ(treadle_completion_top_logprobs(completion, 40, &count), nullptr);
  EXPECT_EQ(treadle_completion_prompt_tokens(completion), 40);
  EXPECT_GT(treadle_completion_prefill_seconds(completion) *
                treadle_completion_decode_seconds(completion),
            0);
  treadle_completion_free(completion);

  options.stop_token_count = 1;
  options.stop_token_ids = expected.tokens.data();
  ok(treadle_generate_from_ids(model, prompt.data(), prompt.size(), &options, &completion));
  EXPECT_EQ(tokens_of(completion), Ids{expected.tokens[0]});
  EXPECT_EQ(treadle_completion_cached_tokens(completion), 0);
  treadle_completion_free(completion);
}

TEST_F(CRequestTest, CountsDrafts) {
  treadle_model_options settings = TREADLE_MODEL_OPTIONS;
  settings.device = "cpu";
  settings.draft = kConfig;
  settings.max_drafts = 2;
  treadle_model* drafting = nullptr;
  ok(treadle_model_with_random_weights(kConfig, &settings, &drafting));
  treadle_completion* completion = nullptr;
  ok(treadle_generate_from_ids(drafting, prompt.data(), prompt.size(), &options, &completion));
  EXPECT_EQ(tokens_of(completion), same.submit(prompt, same_options).result().tokens);
  treadle_model_stats stats = TREADLE_MODEL_STATS;
  ok(treadle_model_get_stats(drafting, &stats));
  EXPECT_GT(stats.accepted_tokens, 20);
  EXPECT_EQ(treadle_completion_drafted_tokens(completion), stats.drafted_tokens);
  EXPECT_EQ(treadle_completion_accepted_tokens(completion), stats.accepted_tokens);
  treadle_completion_free(completion);
  treadle_model_free(drafting);
}

TEST_F(CRequestTest, RunsInTheBackground) {
  ok(treadle_model_warm_up(model));
  treadle_generation* generations[2] = {};
  options.n = same_options.n = 2;
  EXPECT_EQ(treadle_submit_all(model, prompt.data(), 40, &options, generations, 1),
            TREADLE_INVALID_ARGUMENT);
  EXPECT_EQ(treadle_submit(model, prompt.data(), 40, &options, generations),
            TREADLE_INVALID_ARGUMENT);
  ok(treadle_submit_all(model, prompt.data(), 40, &options, generations, 2));
  std::vector<treadle::Generation> expected = same.submit_all(prompt, same_options);

  static std::promise<void> ready;
  ready = {};
  ok(treadle_generation_on_ready(
      generations[0], [](void* promise) { static_cast<std::promise<void>*>(promise)->set_value(); },
      &ready));
  ready.get_future().wait();
  Ids streamed;
  treadle_completion* completion = nullptr;
  for (std::string reason = "none"; reason == "none"; treadle_completion_free(completion)) {
    ASSERT_EQ(treadle_generation_read(generations[0], -1, &completion), TREADLE_OK);
    std::ranges::copy(tokens_of(completion), std::back_inserter(streamed));
    reason = treadle_completion_finish_reason(completion);
  }
  EXPECT_EQ(streamed, expected[0].result().tokens);

  std::int32_t finished = 0;
  ok(treadle_generation_wait(generations[1], 60'000, &finished));
  EXPECT_EQ(finished, 1);
  ok(treadle_generation_cancel(generations[1]));
  ok(treadle_generation_result(generations[1], &completion));
  EXPECT_EQ(tokens_of(completion), expected[1].result().tokens);
  treadle_completion_free(completion);
  treadle_generation_free(generations[0]);
  treadle_generation_free(generations[1]);

  treadle_model_stats stats = TREADLE_MODEL_STATS;
  ok(treadle_model_get_stats(model, &stats));
  EXPECT_GE(stats.steps, 44);
  options.n = 1;
  options.on_text = [](const char*, std::size_t, void*) { return 0; };
  EXPECT_EQ(treadle_submit(model, prompt.data(), 40, &options, generations),
            TREADLE_INVALID_ARGUMENT);
  EXPECT_THAT(treadle_last_error(), HasSubstr("on_text"));
}

TEST_F(CRequestTest, GivesLogits) {
  std::vector<float> logits(40 * 20);
  EXPECT_EQ(treadle_logits(model, prompt.data(), 40, logits.data(), 799, nullptr),
            TREADLE_INVALID_ARGUMENT);
  ok(treadle_logits(model, prompt.data(), 40, logits.data(), 800, nullptr));
  EXPECT_EQ(logits, same.logits(prompt));
}

TEST(CEngineTest, EmbedsAsTheCppApiDoes) {
  constexpr const char* kName = "sentence-transformers/all-MiniLM-L6-v2";
  const ModelHandle model = load(kName);
  ASSERT_EQ(treadle_model_embedding_size(model.get()), 384U);
  const std::string long_text(400, '!');
  const char* texts[] = {"a loom", long_text.c_str()};
  std::vector<float> values(768);
  std::uint8_t truncated[] = {9, 9};
  EXPECT_EQ(treadle_embed(model.get(), texts, 2, values.data(), 767, truncated),
            TREADLE_INVALID_ARGUMENT);
  EXPECT_THAT(treadle_last_error(), HasSubstr("room for 2 embeddings of 384 floats, got 767"));
  ASSERT_EQ(treadle_embed(model.get(), texts, 2, values.data(), 768, truncated), TREADLE_OK);
  EXPECT_THAT(truncated, ::testing::ElementsAre(0, 1));
  const std::string_view views[] = {texts[0], texts[1]};
  treadle::Model same(kName, {.device = "cpu"});
  EXPECT_EQ(values, same.embed(views).values);

  treadle_embed_options options = TREADLE_EMBED_OPTIONS;
  options.pooling = TREADLE_POOLING_MAX;
  options.normalize = 0;
  options.prompt = "query: ";
  const auto embed = [&] {
    return treadle_embed_with_options(model.get(), texts, 2, values.data(), 768, nullptr, &options);
  };
  ok(embed());
  EXPECT_EQ(
      values,
      same.embed(views, {.pooling = treadle::Pooling::max, .normalize = false, .prompt = "query: "})
          .values);
  options.on_progress = [](std::size_t, void*) {
    return treadle_fail(TREADLE_IO_FAILURE, "enough");
  };
  EXPECT_EQ(embed(), TREADLE_IO_FAILURE);
  EXPECT_STREQ(treadle_last_error(), "enough");
  options.prompt = nullptr;
  options.prompt_name = "riddle";
  EXPECT_EQ(embed(), TREADLE_INVALID_ARGUMENT);
  EXPECT_THAT(treadle_last_error(), HasSubstr("riddle"));
}

TEST(CEngineTest, Reranks) {
  const ModelHandle model = load("cross-encoder/ms-marco-MiniLM-L6-v2");
  const char* texts[] = {"Bananas are yellow.", "Paris is the capital of France."};
  float scores[2] = {};
  ASSERT_EQ(treadle_rerank(model.get(), "capital of France", texts, 2, scores, nullptr),
            TREADLE_OK);
  EXPECT_GT(scores[1], scores[0]);

  std::size_t done = 0;
  treadle_rerank_options options = TREADLE_RERANK_OPTIONS;
  options.user_data = &done;
  options.on_progress = [](std::size_t now, void* latest) -> treadle_status {
    *static_cast<std::size_t*>(latest) = now;
    return TREADLE_OK;
  };
  ok(treadle_rerank_with_options(model.get(), "fruit", texts, 2, scores, nullptr, &options));
  EXPECT_EQ(done, 2U);
}

TEST(CEngineTest, ReportsAModelThatIsNotThere) {
  treadle_model* model = nullptr;
  EXPECT_NE(treadle_model_load("/no/such/folder", nullptr, &model), TREADLE_OK);
  EXPECT_THAT(treadle_last_error(), HasSubstr("/no/such/folder"));
  EXPECT_EQ(model, nullptr);
}

}  // namespace
