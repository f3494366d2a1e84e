// Streams, memory, graphs and captures, on the fake driver. It refuses a call with no context, and
// any call that would ruin a capture; no test may provoke a refusal.
#include <optional>
#include <thread>

#include "backends/cuda/tensor_map.h"
#include "cuda/fake/controls.h"
#include "cuda/support.h"
#include "treadle/experimental.h"

namespace treadle::test {
namespace {

constexpr std::uint32_t kBadRow = backend::fault_report(backend::kBadRowId, 7);

class Runtime : public testing::Test {
 protected:
  ~Runtime() override {
    fake_cuda_set_busy(false);
    EXPECT_EQ(fake_cuda_refusals(), refusals_);
  }

  Tensor floats() { return Tensor::empty({64}, DType::f32, device_); }

  /// A launch that is given the fault word.
  void gather_on(Stream& stream) {
    gather(floats().reshape({8, 8}), Tensor::empty({1}, DType::i32, device_), stream);
  }

  Device device_ = Device::open("cuda");
  Stream stream_{device_};
  std::int64_t refusals_ = fake_cuda_refusals();
};

TEST_F(Runtime, WorksFromAnyThreadAndLeavesItsContextAlone) {
  std::thread([&] {
    const std::vector<float> written(64, 2.5F);
    std::vector<float> read(64);
    const Tensor tensor = Tensor::empty({64}, DType::f32, stream_);
    upload(written.data(), tensor, stream_);
    copy(tensor, floats(), stream_);
    stream_.record_event().synchronize();
    download(tensor, read.data(), stream_);
    EXPECT_EQ(read, written);
    void* current = &read;
    backend::cuda::driver().current_context(&current);
    EXPECT_EQ(current, nullptr);
  }).join();
}

TEST_F(Runtime, PutsEverythingOnTheBorrowedStream) {
  const ForeignStream foreign(device_);
  for (void* handle : {foreign.handle(), static_cast<void*>(nullptr)}) {
    Stream borrowed = Stream::borrow(device_, handle);
    EXPECT_EQ(fake_cuda_last_stream(), handle) << "the counters' memset";
    std::optional<Tensor> tensor = floats();
    fill(*tensor, 1, borrowed);
    EXPECT_EQ(fake_cuda_last_stream(), handle);
    fill(floats(), 1, stream_);
    tensor.reset();
    EXPECT_EQ(fake_cuda_last_stream(), handle) << "the free";
  }
}

TEST_F(Runtime, LaunchesAreDependent) {
  const std::int64_t before = fake_cuda_dependent_launches();
  fill(floats(), 1, stream_);
  EXPECT_EQ(fake_cuda_dependent_launches(), before + 1);
}

TEST_F(Runtime, MemoryOfTwoStreamsLastsUntilTheirWorkHasRun) {
  Stream other(device_);
  std::optional<Tensor> tensor = floats();
  const void* address = tensor->data();
  fake_cuda_set_busy(true);
  fill(*tensor, 1, stream_);
  fill(*tensor, 2, other);
  tensor.reset();
  EXPECT_TRUE(fake_cuda_is_allocated(address));
  stream_.synchronize();
  EXPECT_FALSE(fake_cuda_is_allocated(address));
}

TEST_F(Runtime, MemoryOutlastsItsStream) {
  std::optional<Tensor> staged = Tensor::staging({64}, DType::f32, device_);
  std::optional<Tensor> tensor = floats();
  const std::array addresses{staged->data(), tensor->data()};
  {
    Stream brief(device_);
    fake_cuda_set_busy(true);
    copy(*staged, *tensor, brief);
  }
  staged.reset();
  tensor.reset();
  EXPECT_THAT(addresses, testing::Each(testing::Truly(fake_cuda_is_allocated)));
  stream_.synchronize();
  EXPECT_THAT(addresses, testing::Each(testing::Not(testing::Truly(fake_cuda_is_allocated))));
}

TEST_F(Runtime, MemoryOfADroppedGraphLastsUntilItsReplaysHaveRun) {
  Stream other(device_);
  const void* address = nullptr;
  {
    const Graph graph = Graph::record(device_, [&](Stream& recording) {
      const Tensor tensor = floats();
      address = tensor.data();
      fill(tensor, 1, recording);
    });
    const std::int64_t launches = fake_cuda_launches();
    fake_cuda_set_busy(true);
    graph.replay(stream_);
    graph.replay(other);
    EXPECT_EQ(fake_cuda_launches(), launches) << "a replay is one graph launch";
  }
  EXPECT_TRUE(fake_cuda_is_allocated(address));
  other.synchronize();
  EXPECT_FALSE(fake_cuda_is_allocated(address));
}

TEST_F(Runtime, StreamsAndGraphsLeakNoMemory) {
  const std::int64_t before = device_.free_memory_bytes();
  for (int round = 0; round < 20; ++round) {
    Stream brief(device_);
    Graph::record(device_, [&](Stream& recording) { gather_on(recording); }).replay(brief);
  }
  EXPECT_EQ(device_.free_memory_bytes(), before);
}

TEST_F(Runtime, ReportsAFaultOnce) {
  gather_on(stream_);
  fake_cuda_report_fault(kBadRow);
  expect_error([&] { stream_.synchronize(); }, ErrorCode::invalid_argument, "in ids, at row 7");
  stream_.synchronize();
}

TEST_F(Runtime, GraphsThatShareAWorkspaceTakeTheMemoryOfOne) {
  const Tensor logits = Tensor::empty({1, 1 << 17}, DType::f32, device_);
  const Tensor out = Tensor::empty({1}, DType::i32, device_);
  std::vector<Graph> graphs;
  const auto bytes_of_another = [&](bool shares) {
    const std::int64_t before = bytes_free_for_others(device_);
    graphs.push_back(Graph::record(device_, [&](Stream& recording) {
      if (shares) {
        experimental::share_workspace(recording, stream_);
      }
      sample(logits, recording, {.out = out});
    }));
    graphs.back().replay(stream_);
    return before - bytes_free_for_others(device_);
  };
  const std::int64_t alone = bytes_of_another(false);
  EXPECT_EQ(bytes_of_another(true), alone);
  EXPECT_LT(bytes_of_another(true), alone);
  expect_error([&] { experimental::share_workspace(stream_, stream_); },
               ErrorCode::invalid_argument, "a stream that records");
}

TEST_F(Runtime, FaultOfADroppedGraphGoesToTheStreamThatReplayedItLast) {
  Stream other(device_);
  {
    const Graph graph = Graph::record(device_, [&](Stream& recording) { gather_on(recording); });
    graph.replay(stream_);
    graph.replay(other);
    fake_cuda_report_fault(kBadRow);
  }
  stream_.synchronize();
  expect_error([&] { other.check(); }, ErrorCode::invalid_argument, "gather met an id");
  other.check();
}

TEST_F(Runtime, OutOfMemoryGivesTheNumbersAndLeavesAllUsable) {
  const std::int64_t free = device_.free_memory_bytes();
  for (const std::int64_t bytes : {free + 1024, std::int64_t{1} << 62}) {
    const std::string words = std::to_string(bytes) + " bytes were asked for";
    expect_error([&] { Buffer::allocate(device_, bytes); }, ErrorCode::out_of_memory, words);
    expect_error([&] { Buffer::allocate(stream_, bytes); }, ErrorCode::out_of_memory, words);
    EXPECT_EQ(bytes_free_for_others(device_), free);
  }
  expect_error([&] { Buffer::staging(device_, std::int64_t{1} << 50); }, ErrorCode::out_of_memory,
               "pinning");
  fill(floats(), 1, stream_);
  EXPECT_EQ(device_.free_memory_bytes(), free);
}

TEST_F(Runtime, WaitsForDroppedMemoryBeforeItRunsOut) {
  Stream other(device_);
  const Dims most{device_.free_memory_bytes() / 3 * 2};
  {
    const Tensor tensor = Tensor::empty(most, DType::boolean, device_);
    fake_cuda_set_busy(true);
    fill(tensor, 1, stream_);
    fill(tensor, 1, other);
  }
  EXPECT_NO_THROW(Tensor::empty(most, DType::boolean, stream_));
}

TEST_F(Runtime, CallersCaptureHoldsWhatItUsesAndTakesNoFree) {
  ForeignStream foreign(device_);
  Stream borrowed = Stream::borrow(device_, foreign.handle());
  std::optional<Tensor> earlier = floats();
  fill(*earlier, 1, borrowed);
  const void* earlier_address = earlier->data();
  const void* captured_address = nullptr;
  foreign.capture([&] {
    earlier.reset();
    const Tensor logits = Tensor::empty({1, 30000}, DType::f16, borrowed);
    captured_address = logits.data();
    sample(logits, borrowed, {.out = Tensor::staging({1}, DType::i32, device_)});
    Graph::record(device_, [&](Stream& recording) { gather_on(recording); }).replay(borrowed);
    expect_error([&] { borrowed.synchronize(); }, ErrorCode::invalid_argument, "being captured");
    EXPECT_TRUE(fake_cuda_is_allocated(earlier_address));
  });
  borrowed.synchronize();
  EXPECT_FALSE(fake_cuda_is_allocated(earlier_address));
  EXPECT_TRUE(fake_cuda_is_allocated(captured_address));
  foreign.drop_graph();
  borrowed.synchronize();
  EXPECT_FALSE(fake_cuda_is_allocated(captured_address));
}

TEST_F(Runtime, StreamBorrowedDuringACaptureWorksAfterIt) {
  ForeignStream foreign(device_);
  std::optional<Stream> borrowed;
  foreign.capture([&] {
    borrowed = Stream::borrow(device_, foreign.handle());
    fill(floats(), 1, *borrowed);
  });
  const std::int64_t launches = fake_cuda_launches();
  fill(floats(), 1, *borrowed);
  EXPECT_EQ(fake_cuda_launches(), launches + 1);
}

TEST_F(Runtime, RefusesWhatIsNotTheDevices) {
  std::array<float, 4> pageable{};
  expect_error([&] { Buffer::wrap(device_, pageable.data(), 16); }, ErrorCode::invalid_argument,
               "neither GPU memory nor pinned");
  expect_error([&] { Stream::borrow(device_, reinterpret_cast<void*>(2)); }, ErrorCode::unsupported,
               "cudaStreamPerThread");
  expect_error([] { Device::open("cuda:3"); }, ErrorCode::invalid_argument, "finds 1 GPU");
}

TEST_F(Runtime, FakeDriverRefusesBadTensorMaps) {
  using backend::cuda::TensorMapLayout;
  const Tensor tensor = floats();
  const backend::cuda::ContextScope scope(backend_of(device_).context());
  const TensorMapLayout good{.shape = {64, 8}, .strides = {1, 64}, .box = {64, 8}};
  encode_tensor_map(good, tensor.data());
  std::array bad{good, good, good};
  bad[0].strides[1] = 68;
  bad[1].box[0] = 128;
  bad[2].shape[1] = 0;
  for (const TensorMapLayout& layout : bad) {
    expect_error([&] { encode_tensor_map(layout, tensor.data()); }, ErrorCode::device_failure,
                 "cuTensorMapEncodeTiled");
    ++refusals_;
  }
}

}  // namespace
}  // namespace treadle::test
