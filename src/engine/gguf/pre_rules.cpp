#include "engine/gguf/pre_rules.h"

#include <string>

#include "core/fail.h"
#include "engine/support/warning.h"

namespace treadle::engine::gguf {
namespace {

// The patterns are those of the models' own tokenizer.json.

#define CONTRACTION R"((?i:'s|'t|'re|'ve|'m|'ll|'d))"
#define LEAD R"([^\r\n\p{L}\p{N}]?)"
#define UPPER R"([\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}])"
#define LOWER R"([\p{Ll}\p{Lm}\p{Lo}\p{M}])"
#define SYMBOLS R"(| ?[^\s\p{L}\p{N}]+)"
#define SPACES R"(|\s*[\r\n]+|\s+(?!\S)|\s+)"

constexpr std::string_view kGpt2 =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";
constexpr std::string_view kLlama3 =
    CONTRACTION "|" LEAD R"(\p{L}+|\p{N}{1,3})" SYMBOLS R"([\r\n]*)" SPACES;
constexpr std::string_view kQwen2 =
    CONTRACTION "|" LEAD R"(\p{L}+|\p{N})" SYMBOLS R"([\r\n]*)" SPACES;
constexpr std::string_view kQwen35 =
    CONTRACTION "|" LEAD R"([\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*)" SPACES;
constexpr std::string_view kSeedCoder =
    CONTRACTION "|" LEAD R"(\p{L}+|\p{N}| ?[^\s\p{L}\p{N}\r\n]+)" SPACES;
constexpr std::string_view kTekken =
    LEAD UPPER "*" LOWER "+|" LEAD UPPER "+" LOWER R"(*|\p{N})" SYMBOLS R"([\r\n/]*)" SPACES;
constexpr std::string_view kGpt4o =
    LEAD UPPER "*" LOWER "+" CONTRACTION "?|" LEAD UPPER "+" LOWER "*" CONTRACTION
               R"(?|\p{N}{1,3})" SYMBOLS R"([\r\n/]*)" SPACES;
constexpr std::string_view kDeepSeek3 =
    R"([!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*)" SPACES;

#undef CONTRACTION
#undef LEAD
#undef UPPER
#undef LOWER
#undef SYMBOLS
#undef SPACES

constexpr std::string_view kDigit = R"(\p{N})";
constexpr std::string_view kNumber = R"(\p{N}+)";
constexpr std::string_view kThreeDigits = "[0-9][0-9][0-9]";
constexpr std::string_view kLineBreak = R"([\r\n])";
constexpr std::string_view kBloom = R"( ?[^(\s|.,!?…。，、।۔،)]+)";
constexpr std::string_view kDeepSeekScripts = R"([\u4E00-\u9FA5\u0800-\u4E00\uAC00-\uD7FF]+)";
constexpr std::string_view kDeepSeekSymbols =
    R"(\s?[!-/:-~\uFF01-\uFF0F\uFF1A-\uFF5E\u2018-\u201F\u3000-\u3002]+)";
/// The letters that have a case, but for some scripts and the mathematical alphabets.
constexpr std::string_view kDeepSeekLetters =
    R"(\s?(?:(?![\u0560-\u0588\u10C7-\u10FF\u1C80-\u1C88\u2D00-\u2D2D\uA790-\uAB68)"
    R"(\x{10570}-\x{105BC}\x{16E40}-\x{1DFFF}])[\p{Lu}\p{Ll}\p{Lt}])++)";

constexpr PreRule kRules[] = {
    {"default", {R"([\p{P}$+<=>^~|]+)", kGpt2, kNumber, kThreeDigits}},
    {"llama-bpe llama3 llama-v3 falcon3 falcon-h1 lfm2 midm-2.0", {kLlama3}, true, true},
    {"dbrx smaug-bpe chatglm-bpe", {kLlama3}},
    {"qwen2 deepseek-r1-qwen stablelm2 megrez hunyuan grok-2", {kQwen2}},
    {"qwen35", {kQwen35}},
    {"seed-coder", {kSeedCoder}},
    {"tekken pixtral", {kTekken}, true, true},
    {"gpt-4o llama4 minimax-m2", {kGpt4o}},
    {"gpt-2 phi-2 mpt olmo jais roberta-bpe mellum gigachat trillion exaone4 granite-docling",
     {kGpt2}},
    {"modern-bert", {kGpt2}},
    {"smollm starcoder refact command-r codeshell exaone minerva-7b", {kDigit, kGpt2}},
    {"falcon", {R"([\p{P}$+<=>^~|`]+)", kGpt2, kThreeDigits}},
    {"deepseek-llm",
     {kLineBreak, kDeepSeekLetters, kDeepSeekSymbols, R"(\s+$)", kDeepSeekScripts, kNumber}},
    {"deepseek-coder", {kLineBreak, R"(\s?\p{L}+)", R"(\s?\p{P}+)", kDeepSeekScripts, kDigit}},
    {"deepseek-v3 hunyuan-dense",
     {R"(\p{N}{1,3})", R"([\u4E00-\u9FA5\u3040-\u30FF]+)", kDeepSeek3}},
    {"bloom poro-chat gpt3-finnish", {kBloom}},
    {"viking", {kBloom, kDigit}},
};

}  // namespace

const PreRule& find_pre_rule(const Json& keys) {
  const std::string_view name = keys.string_or("tokenizer.ggml.pre", "");
  if (name.empty()) {
    warn({}, fmt::format("{} has no tokenizer.ggml.pre, so its text may be split unlike that which "
                         "the model was trained on; convert the model again",
                         keys.where()));
    return kRules[0];
  }
  for (const PreRule& rule : kRules) {
    if (name.find(' ') == std::string_view::npos &&
        fmt::format(" {} ", rule.names).find(fmt::format(" {} ", name)) != std::string::npos) {
      return rule;
    }
  }
  const Json key = keys.at("tokenizer.ggml.pre");
  fail_unsupported("{}: the rule {} for splitting text is not supported", key.where(), key.dump());
}

}  // namespace treadle::engine::gguf
