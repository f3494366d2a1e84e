#include <numeric>
#include <optional>
#include <random>
#include <set>
#include <thread>

#include "cuda/support.h"
#include "treadle/cuda.h"

namespace treadle::test {
namespace {

using testing::Each;
using testing::ElementsAre;

constexpr const char* kAxpy = R"(
using namespace treadle::cuda;
struct Bounds { int first; int64_t end; };
extern "C" __global__ void axpy(float scale, const Config::Element* x, float* y, Bounds bounds) {
  wait_for_previous_kernel();
  const int64_t index = blockIdx.x * Config::kThreads + threadIdx.x;
  if (index >= bounds.first && index < bounds.end) {
    y[index] += scale * to_float(x[index]) + Config::kOffset;
  }
})";

struct Bounds {
  int first;
  std::int64_t end;
};

/// Copies after a tenth of a second or so.
constexpr const char* kSlowCopy = R"(
extern "C" __global__ void slow_copy(const float* source, float* target) {
  for (const long long start = clock64(); clock64() - start < 200000000;) {}
  target[threadIdx.x] = *static_cast<const volatile float*>(source + threadIdx.x);
})";

/// Lets the next kernel start, and only much later writes what that one needs.
constexpr const char* kLateWrite = R"(
extern "C" __global__ void late_write(const int* source, int* target) {
  treadle::cuda::allow_next_kernel();
  for (const long long start = clock64(); clock64() - start < 1000000;) {}
  target[threadIdx.x] = source[threadIdx.x];
})";

class Gpu : public testing::Test {
 protected:
  void SetUp() override {
    const Device found = Device::open("auto");
    if (found.info().kind != DeviceKind::cuda) {
      GTEST_SKIP() << "no usable GPU";
    }
    stream_.emplace(found);
  }

  Stream& stream() { return *stream_; }
  Device device() { return stream_->device(); }

  static Tensor filled(std::int64_t count, double value, Stream& on, DType dtype = DType::f32) {
    const Tensor tensor = Tensor::empty({count}, dtype, on);
    fill(tensor, value, on);
    return tensor;
  }

  static std::vector<float> values_of(const Tensor& tensor, Stream& on) {
    std::vector<float> values(tensor.element_count());
    download(tensor, values.data(), on);
    return values;
  }

  cuda::Kernel<float, const cuda::bf16*, float*, Bounds> axpy() {
    return {device(),
            {.text = kAxpy,
             .constants = {{"Element", DType::bf16}, {"kThreads", 2}, {"kOffset", 0.25F}}},
            "axpy"};
  }

  cuda::Kernel<const float*, float*> slow_copy() { return {device(), {kSlowCopy}, "slow_copy"}; }

 private:
  std::optional<Stream> stream_;
};

TEST_F(Gpu, UserKernelGetsItsConstantsAndArguments) {
  const Tensor y = filled(5, 1, stream());
  axpy().launch(stream(), {.grid = {3}, .block = {2}, .dependent = true}, 2.0F,
                filled(5, 3, stream(), DType::bf16), y, {1, 4});
  EXPECT_THAT(values_of(y, stream()), ElementsAre(1, 7.25, 7.25, 7.25, 1));
}

TEST_F(Gpu, UserKernelReplaysInAGraphThatKeepsItsTensors) {
  const Tensor y = filled(4, 0, stream());
  const Graph graph = Graph::record(device(), [&](Stream& recording) {
    const Tensor x = filled(4, 3, recording, DType::bf16);
    axpy().launch(recording, {.grid = {2}, .block = {2}}, 1.0F, x, y, {0, 4});
    axpy().launch(recording, {.grid = {2}, .block = {2}, .dependent = true}, 2.0F, x, y, {0, 2});
  });
  graph.replay(stream());
  graph.replay(stream());
  EXPECT_THAT(values_of(y, stream()), ElementsAre(19, 19, 6.5, 6.5));
}

TEST_F(Gpu, UserKernelGetsClustersAndLargeSharedMemory) {
  if (!backend_of(device()).gpu().has_clusters()) {
    GTEST_SKIP() << "this GPU has no clusters";
  }
  const cuda::Kernel<float*> kernel(device(), {R"(
    extern "C" __global__ void rank(float* out) {
      extern __shared__ volatile float shared[];
      unsigned rank;
      asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
      shared[20000] = rank;
      out[blockIdx.x] = shared[20000];
    })"},
                                    "rank");
  const Tensor out = filled(4, -1, stream());
  kernel.launch(stream(), {.grid = {4}, .block = {1}, .shared_bytes = 90000, .cluster = {2}}, out);
  EXPECT_THAT(values_of(out, stream()), ElementsAre(0, 1, 0, 1));
}

TEST_F(Gpu, DroppedMemoryIsNotReusedUnderAnotherStreamsWork) {
  const auto kernel = slow_copy();
  Stream other(device());
  const Tensor target = filled(32, 0, stream());
  {
    const Tensor source = filled(32, 5, stream());
    other.wait(stream().record_event());
    kernel.launch(other, {.block = {32}}, source, target);
  }
  const Event copied = other.record_event();
  std::vector<Tensor> newer;
  newer.reserve(16);
  for (int count = 0; count < 16; ++count) {
    newer.push_back(filled(32, -1, stream()));
  }
  stream().synchronize();
  EXPECT_FALSE(copied.done());
  EXPECT_THAT(values_of(target, other), Each(5));
}

TEST_F(Gpu, DecodeUsesLengthsThatThePreviousKernelWritesLate) {
  constexpr std::int64_t kTokens = 2048;
  constexpr std::int64_t kPages = kTokens / 16;
  constexpr std::int64_t kDim = 64;
  const auto counting = [&]<typename Value>(std::vector<Value> values, DType dtype) {
    std::iota(values.begin(), values.end(), Value{0});
    Tensor tensor = Tensor::empty({std::ssize(values)}, dtype, stream());
    upload(values.data(), tensor, stream());
    return tensor;
  };
  // With equal scores, and values that count the keys, a result is half of its last key's index.
  const Tensor values = Tensor::empty({kPages, 16, 1, kDim}, DType::f16, stream());
  copy(counting(std::vector<float>(kTokens), DType::f32).reshape({kPages, 16, 1, 1}), values,
       stream());
  const Tensor q = filled(3 * kDim, 0, stream(), DType::f16).reshape({3, 1, kDim});
  const Tensor table = Tensor::empty({3, kPages}, DType::i32, stream());
  copy(counting(std::vector<int>(kPages), DType::i32), table, stream());
  const PagedKv kv{values, values, table, filled(3, 1, stream(), DType::i32)};
  const Tensor new_lengths = filled(3, 1, stream(), DType::i32);
  const Tensor firsts = filled(3, 0, stream());
  const cuda::Kernel<const int*, int*> late_write(device(), {kLateWrite}, "late_write");
  const Graph step = Graph::record(device(), [&](Stream& on) {
    late_write.launch(on, {.block = {3}}, new_lengths, kv.kv_lens);
    copy(paged_attention(q, kv, on).slice(2, 0, 1), firsts.reshape({3, 1, 1}), on);
  });
  for (const std::vector<int>& lengths :
       {std::vector{2047, 5, 301}, {2047, 5, 301}, {3, 1025, 2001}, {3, 1025, 2003}}) {
    upload(lengths.data(), new_lengths, stream());
    step.replay(stream());
    EXPECT_THAT(values_of(firsts, stream()),
                ElementsAre(lengths[0] / 2, lengths[1] / 2, lengths[2] / 2));
  }
}

TEST_F(Gpu, PinnedSourceOfAnUploadMayBeReusedAtOnce) {
  const Tensor pinned = Tensor::staging({1024}, DType::f32, device());
  auto* source = static_cast<float*>(pinned.host_data());
  const Tensor target = filled(1024, 0, stream());
  slow_copy().launch(stream(), {.block = {32}}, target, target);
  std::fill_n(source, 1024, 1.0F);
  upload(source, target, stream());
  std::fill_n(source, 1024, 2.0F);
  EXPECT_THAT(values_of(target, stream()), Each(1));
}

TEST_F(Gpu, RunsOutOfMemoryAndRecovers) {
  const std::int64_t before = device().free_memory_bytes();
  {
    const Buffer most = Buffer::allocate(device(), before / 16);
    EXPECT_LE(device().free_memory_bytes(), before - before / 17);
    expect_error([&] { Buffer::allocate(stream(), before); }, ErrorCode::out_of_memory,
                 "MiB are free");
    EXPECT_GE(bytes_free_for_others(device()), before / 2);
  }
  EXPECT_THAT(values_of(filled(8, 2, stream()), stream()), Each(2));
  EXPECT_GE(device().free_memory_bytes(), before - before / 64);
}

TEST_F(Gpu, FirstUseOfEverythingWorksInsideTheCallersCapture) {
  constexpr std::int64_t kVocabulary = 20002;
  const Tensor logits = filled(kVocabulary, 0, stream());
  const Tensor chosen = Tensor::staging({1}, DType::i32, device());
  const Graph clear = Graph::record(device(), [&](Stream& on) { fill(chosen, -7, on); });
  stream().synchronize();

  ForeignStream foreign(device());
  foreign.capture([&] {
    Stream borrowed = Stream::borrow(device(), foreign.handle());
    clear.replay(borrowed);
    const Tensor halves = Tensor::empty({1, kVocabulary}, DType::f16, borrowed);
    copy(logits, halves, borrowed);
    copy(sample(halves, borrowed), chosen, borrowed);
    Tensor::staging({8}, DType::f32, device());
  });
  for (const int best : {19000, 3}) {
    fill(logits, 0, stream());
    fill(logits.slice(0, best, best + 1), 1, stream());
    const Tensor newer = filled(kVocabulary, 9, stream(), DType::f16);
    stream().synchronize();
    foreign.replay();
    EXPECT_EQ(*static_cast<int*>(chosen.host_data()), best);
    const Tensor widened = Tensor::empty({kVocabulary}, DType::f32, stream());
    copy(newer, widened, stream());
    EXPECT_THAT(values_of(widened, stream()), Each(9));
  }
}

TEST_F(Gpu, DefaultStreamWorksFromAThreadWithNoContext) {
  std::thread([&] {
    Stream legacy = Stream::borrow(device(), nullptr);
    EXPECT_THAT(values_of(filled(8, 4, legacy), legacy), Each(4));
    void* current = &legacy;
    backend::cuda::driver().current_context(&current);
    EXPECT_EQ(current, nullptr);
  }).join();
}

TEST_F(Gpu, WrapsOnlyWhatTheGpuCanAddress) {
  const Tensor owned = filled(8, 6, stream());
  EXPECT_THAT(values_of(Tensor::wrap(device(), owned.data(), DType::f32, {8}), stream()), Each(6));
  const Tensor pinned = Tensor::staging({8}, DType::f32, device());
  EXPECT_EQ(Buffer::wrap(device(), pinned.data(), 32).host_data(), pinned.host_data());
  std::vector<float> pageable(8);
  expect_error([&] { Buffer::wrap(device(), pageable.data(), 32); }, ErrorCode::invalid_argument,
               "neither GPU memory nor pinned");
}

TEST_F(Gpu, SamplingDoesNotDependOnHowManyBlocksShareARow) {
  constexpr std::int64_t kRows = 1024;
  constexpr std::int64_t kVocabulary = 128256;
  std::vector<float> row(kVocabulary);
  std::mt19937 generator(1);
  std::normal_distribution<float> normal(0.0F, 2.0F);
  std::generate(row.begin(), row.end(), [&] { return normal(generator); });
  std::vector<int> steps(kRows);
  std::iota(steps.begin(), steps.end(), 0);
  const Tensor all_steps = Tensor::empty({kRows}, DType::i32, stream());
  const Tensor wide = Tensor::empty({kVocabulary}, DType::f32, stream());
  upload(steps.data(), all_steps, stream());
  upload(row.data(), wide, stream());

  for (const DType dtype : {DType::f32, DType::bf16}) {
    const Tensor logits = Tensor::empty({kVocabulary}, dtype, stream());
    copy(wide, logits, stream());
    const auto tokens_in_calls_of = [&](std::int64_t rows) {
      const Tensor out = Tensor::empty({kRows}, DType::i32, stream());
      for (std::int64_t first = 0; first < kRows; first += rows) {
        sample(logits.broadcast_to({rows, kVocabulary}), stream(),
               {.out = out.slice(0, first, first + rows),
                .temperature = filled(rows, 1.2, stream()),
                .top_k = filled(rows, 3000, stream(), DType::i32),
                .top_p = filled(rows, 0.6, stream()),
                .seeds = filled(rows, 7, stream(), DType::i64),
                .steps = all_steps.slice(0, first, first + rows)});
      }
      std::vector<int> tokens(kRows);
      download(out, tokens.data(), stream());
      return tokens;
    };
    const std::vector<int> tokens = tokens_in_calls_of(kRows);
    EXPECT_GT(std::set(tokens.begin(), tokens.end()).size(), 100U);
    EXPECT_EQ(tokens_in_calls_of(64), tokens);
    EXPECT_EQ(tokens_in_calls_of(1), tokens);
  }
}

}  // namespace
}  // namespace treadle::test
