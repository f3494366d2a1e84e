// JSON, files and checkpoints. One file, because each costs seconds of GoogleTest's headers.
#include <fcntl.h>
#include <gtest/gtest.h>

#include <cmath>
#include <cstdlib>
#include <filesystem>
#include <functional>
#include <random>

#include "core/fail.h"
#include "engine/checkpoint/stored_tensors.h"
#include "engine/hub/model_source.h"
#include "engine/support/files.h"
#include "engine/template/chat_template.h"
#include "text/json.h"

namespace treadle::engine {
namespace {

testing::AssertionResult fails_with(std::string_view part, const std::function<void()>& action) {
  try {
    action();
  } catch (const Error& error) {
    if (std::string_view(error.what()).find(part) != std::string_view::npos) {
      return testing::AssertionSuccess();
    }
    return testing::AssertionFailure() << "wanted \"" << part << "\" in: " << error.what();
  }
  return testing::AssertionFailure() << "no error; wanted \"" << part << "\"";
}

class Folder : public testing::Test {
 protected:
  void SetUp() override { ASSERT_NE(::mkdtemp(folder.data()), nullptr); }
  void TearDown() override { std::filesystem::remove_all(folder); }

  std::string write(std::string_view name, std::string_view contents) const {
    std::string path = join_path(folder, name);
    File(path, O_WRONLY | O_CREAT | O_TRUNC).write(contents);
    return path;
  }

  StoredTensors open() const {
    ModelSource source(folder);
    return StoredTensors::open(source);
  }

  std::string folder = testing::TempDir() + "treadle formats é-XXXXXX";
};

TEST(Json, DumpKeepsTheKindAndTheDigitsOfNumbers) {
  const std::string text = "[1,1.0,1e+30,18446744073709551615,-123456789012345678901234567890]";
  EXPECT_EQ(Json::parse(text, "f").dump(), text);
}

TEST(Json, KeepsOrderAndKinds) {
  const Json json = Json::parse(
      "\xef\xbb\xbf{\"z\": [1, 2.5, true],\r\n\"a\": null, \"s\": \"\\ud83d\\ude42\"}", "f");
  EXPECT_EQ(json.dump(), R"({"z":[1,2.5,true],"a":null,"s":"🙂"})");
  EXPECT_TRUE(json.contains("a"));
  EXPECT_EQ(json.int_or("a", 7), 7);
  EXPECT_EQ(Json::parse(R"({"a": 1, "a": 4096.0})", "f").at("a").as_int(), 4096);
}

TEST(Json, ReadsPythonsConstantsOutsideStrings) {
  const Json json = Json::parse(R"([-Infinity, NaN, "\"NaN", Infinity])", "f");
  EXPECT_EQ(json.at(0).as_double(), -INFINITY);
  EXPECT_TRUE(std::isnan(json.at(1).as_double()));
  EXPECT_EQ(json.at(2).as_string(), "\"NaN");
  EXPECT_EQ(json.at(3).as_double(), INFINITY);
}

TEST(Json, ErrorsNameTheFileAndTheKey) {
  const Json rope = Json::parse(R"({"rope": {"f": [0, 1.5]}})", "config.json").at("rope");
  EXPECT_TRUE(fails_with("config.json: rope.f[1] must be an integer, but is 1.5",
                         [&] { rope.at("f").at(1).as_int(); }));
  EXPECT_TRUE(fails_with("must be from 1 to 9", [&] { rope.at("f").at(0).as_int(1, 9); }));
  EXPECT_TRUE(fails_with("at least 3 elements", [&] { rope.at("f").at(2); }));
  EXPECT_TRUE(fails_with("config.json: rope lacks the key \"type\"", [&] { rope.at("type"); }));
}

TEST(Json, RefusesBadText) {
  const std::vector<std::pair<std::string, std::string>> cases{
      {"", "f is not valid JSON"},
      {"{\n\"a\": 1,\n}", "line 3"},
      {"[1] 2", "not valid JSON"},
      {"[\"\xff\"]", "UTF-8"},
      {std::string("1\0002", 3), "byte 1 is zero"},
      {"\xff\xfe{", "UTF-16"},
      {std::string(1'000'000, '['), "limit of 128"},
  };
  for (const auto& each : cases) {
    EXPECT_TRUE(fails_with(each.second, [&] { Json::parse(each.first, "f"); }));
  }
}

TEST(Json, LimitsCountWhatIsOutsideStrings) {
  const auto nested = [](std::size_t depth, const std::string& inside) {
    return std::string(depth, '[') + inside + std::string(depth, ']');
  };
  const std::string brackets = R"("\\", "\")" + std::string(200, '[') + '"';
  EXPECT_EQ(Json::parse(nested(kMaxJsonDepth, brackets), "f").size(), 1U);
  EXPECT_TRUE(fails_with("limit of 128", [&] { Json::parse(nested(kMaxJsonDepth + 1, ""), "f"); }));
  const std::string commas(kMaxJsonValues, ',');
  EXPECT_EQ(Json::parse('"' + commas + '"', "f").as_string().size(), commas.size());
}

TEST(JsonWriter, IsValidForAnyBytes) {
  EXPECT_EQ(JsonWriter().begin_array().number(0.1F).number(NAN).string("\x01\n\xed\xa0").text(),
            "[0.1,null,\"\\u0001\\n\uFFFD\uFFFD\"");
  std::mt19937 random(0);
  for (int round = 0; round < 5000; ++round) {
    std::string bytes(random() % 9, ' ');
    for (char& byte : bytes) {
      byte = static_cast<char>(random());
    }
    ASSERT_TRUE(Json::parse(JsonWriter().string(bytes).text(), "f").is_string());
  }
}

TEST_F(Folder, ReadingHasALimit) {
  const std::string path = write("a", std::string(100'000, 'x'));
  EXPECT_EQ(read_file(path, 100'000).size(), 100'000);
  EXPECT_TRUE(fails_with("limit of 99999", [&] { read_file(path, 99'999); }));
  EXPECT_TRUE(fails_with("cannot open " + path + "b", [&] { read_file(path + "b", 1); }));
}

TEST(File, ReportsAFullDisk) {
  if (!std::filesystem::exists("/dev/full")) {
    GTEST_SKIP() << "needs /dev/full";
  }
  File file("/dev/full", O_WRONLY);
  EXPECT_TRUE(fails_with("the disk is full", [&] { file.write("x"); }));
}

/// A file whose data starts `misalignment` bytes past a multiple of 8.
std::string safetensors(std::string header, std::string_view data, std::size_t misalignment = 0) {
  header.resize((header.size() + 7) / 8 * 8 + misalignment, ' ');
  const std::uint64_t length = header.size();
  return std::string(reinterpret_cast<const char*>(&length), 8) + header + std::string(data);
}

std::string one_tensor(std::string_view name, std::string_view data, std::size_t misalignment = 0) {
  return safetensors(
      fmt::format(R"({{"{}": {{"dtype": "F32", "shape": [1], "data_offsets": [0, 4]}}}})", name),
      data, misalignment);
}

std::string_view text_of(const StoredTensor& tensor) {
  return {reinterpret_cast<const char*>(tensor.bytes.data()), tensor.bytes.size()};
}

std::vector<StoredTensor> parse(const std::string& file) {
  return parse_safetensors(std::as_bytes(std::span(file)), "f");
}

const std::string& sample_file() {
  static const std::string file = safetensors(R"({"__metadata__": {"format": "pt"},
      "w": {"dtype": "BF16", "shape": [2, 1], "data_offsets": [8, 12]},
      "empty": {"dtype": "F32", "shape": [0, 3], "data_offsets": [8, 8]},
      "scalar": {"dtype": "I64", "shape": [], "data_offsets": [0, 8]}})",
                                              "12345678abcd");
  return file;
}

TEST_F(Folder, TensorsOutliveTheCheckpointAndTheirPages) {
  write("model.safetensors", sample_file());
  EXPECT_EQ(open().tensors().size(), 3);
  const StoredTensor tensor = open().load("w");
  tensor.drop_pages();
  EXPECT_EQ(text_of(tensor), "abcd");
  EXPECT_EQ(tensor.type, StoredType::bf16);
  EXPECT_EQ(tensor.shape, (std::vector<std::int64_t>{2, 1}));
  EXPECT_NE(tensor.mapping, nullptr);
  EXPECT_TRUE(fails_with("lack the tensor lm_head.weight", [&] { open().load("lm_head.weight"); }));
}

TEST_F(Folder, UnalignedTensorIsCopied) {
  write("model.safetensors", one_tensor("w", "abcd", 1));
  const StoredTensor tensor = open().load("w");
  EXPECT_EQ(reinterpret_cast<std::uintptr_t>(tensor.bytes.data()) % 4, 0);
  EXPECT_EQ(text_of(tensor), "abcd");
}

TEST_F(Folder, OnlyTheIndexedShardsCount) {
  write("model.safetensors.index.json", R"({"weight_map": {"a": "1.safetensors", "b": "2"}})");
  write("1.safetensors", one_tensor("a", "AAAA"));
  write("consolidated.safetensors", one_tensor("c", "XXXX"));
  EXPECT_TRUE(fails_with("has no 2", [&] { open(); }));
  write("2", one_tensor("a", "XXXX"));
  EXPECT_TRUE(fails_with("places b in 2, which lacks it", [&] { open(); }));
  write("2", one_tensor("b", "BBBB"));
  EXPECT_EQ(open().tensors().size(), 2);
  EXPECT_EQ(text_of(open().load("a")), "AAAA");
  EXPECT_EQ(text_of(open().load("b")), "BBBB");
}

TEST_F(Folder, SingleFileWinsOverAnIndexThatDoesNotListIt) {
  write("model.safetensors.index.json", R"({"weight_map": {"a": "1", "b": "2"}})");
  write("model.safetensors", one_tensor("a", "AAAA"));
  EXPECT_EQ(text_of(open().load("a")), "AAAA");
  write("2", one_tensor("b", "BBBB"));
  EXPECT_EQ(open().tensors().size(), 1);
  write("model.safetensors.index.json", R"({"weight_map": {"a": "model.safetensors", "b": "2"}})");
  EXPECT_EQ(open().tensors().size(), 2);
}

TEST_F(Folder, IndexCannotLeaveTheFolder) {
  const std::string absolute = write("a", one_tensor("a", "AAAA"));
  for (const std::string& name : {absolute, std::string("x/../../a"), std::string("a\\u0000")}) {
    write("model.safetensors.index.json", R"({"weight_map": {"a": ")" + name + "\"}}");
    EXPECT_TRUE(fails_with("outside the model's folder", [&] { open(); }));
  }
}

TEST_F(Folder, SaysWhatStandsInPlaceOfTheWeights) {
  EXPECT_TRUE(fails_with("has no model.safetensors", [&] { open(); }));
  write("pytorch_model.bin", "");
  EXPECT_TRUE(fails_with("convert it to safetensors", [&] { open(); }));
  write("model.safetensors", "");
  EXPECT_TRUE(fails_with("cut short", [&] { open(); }));
  write("model.safetensors", "version https://git-lfs.github.com/spec/v1\noid sha256:0\n");
  EXPECT_TRUE(fails_with("Git LFS pointer", [&] { open(); }));
  write("model.safetensors", "GGUF and so on");
  EXPECT_TRUE(fails_with("a GGUF file", [&] { open(); }));
}

TEST(Safetensors, EveryTruncationIsReported) {
  for (std::size_t size = 0; size < sample_file().size(); ++size) {
    ASSERT_TRUE(fails_with("cut short", [&] { parse(sample_file().substr(0, size)); })) << size;
  }
  EXPECT_TRUE(fails_with("1 bytes after", [&] { parse(sample_file() + "x"); }));
  EXPECT_TRUE(fails_with("limit of 100000000", [&] { parse(std::string(8, '\xff') + "{}"); }));
}

TEST(Safetensors, BadEntriesAreRefused) {
  const std::vector<std::pair<std::string, std::string>> cases{
      {R"("b": {"dtype": "F4", "shape": [8], "data_offsets": [4, 8]})", "\"F4\", which is not"},
      {R"("b": {"dtype": "U8", "shape": [5], "data_offsets": [4, 8]})", "span 4 bytes"},
      {R"("b": {"dtype": "U8", "shape": [-2, -2], "data_offsets": [4, 8]})", "b.shape[0]"},
      {R"("b": {"dtype": "U8", "shape": [4], "data_offsets": [8, 4]})", "b.data_offsets[1]"},
      {R"("b": {"dtype": "U8", "shape": [5], "data_offsets": [3, 8]})", "before the previous"},
      {R"("b": {"dtype": "U8", "shape": [3], "data_offsets": [5, 8]})", "a gap"},
      {R"("a": {"dtype": "U8", "shape": [4], "data_offsets": [4, 8]})", "twice"},
      {R"("b": {"dtype": "F32", "shape": [4611686018427387905], "data_offsets": [4, 8]})",
       "too large"},
      {R"("b": {"dtype": "U8", "shape": [4]})", "lacks the key \"data_offsets\""},
  };
  const std::string first = R"({"a": {"dtype": "U8", "shape": [4], "data_offsets": [0, 4]},)";
  for (const auto& each : cases) {
    EXPECT_TRUE(
        fails_with(each.second, [&] { parse(safetensors(first + each.first + "}", "12345678")); }));
  }
}

TEST(ChatTemplate, TakesPlainTurnsAndRefusesBadBytes) {
  const ChatTemplate chat("{{ messages[0].role }}:{{ messages[0].content }}.", "t");
  const RenderedChat rendered = chat.render(std::vector<Message>{{"user", {"\"é\0", 4}}}, {});
  EXPECT_EQ(rendered.text, std::string("user:\"é\0.", 10));
  ASSERT_EQ(rendered.message_ranges.size(), 1);
  EXPECT_EQ(rendered.message_ranges[0].begin, 5);
  EXPECT_EQ(rendered.message_ranges[0].end, 9);
  EXPECT_TRUE(fails_with("message 1 is not valid UTF-8 at byte 2",
                         [&] { chat.render(std::vector<Message>{{"user", "ab\xe9"}}, {}); }));
}

}  // namespace
}  // namespace treadle::engine
