// Compiles every CUDA kernel file for the GPU that the fake driver pretends to be, and checks each
// launch against that GPU's limits. It fails if these calls reach some file in no way, or if the
// compiler warns. Files with "hopper" in their names are for sm_90 alone.
#include <fmt/format.h>
#include <unistd.h>

#include <cstdlib>
#include <fstream>
#include <set>

#include "core/embedded_file.h"
#include "treadle/experimental.h"
#include "treadle/kernels.h"

namespace treadle {
std::span<const EmbeddedFile> cuda_kernel_files();
}

namespace {

using namespace treadle;
using enum DType;

class Calls {
 public:
  bool is_hopper() const { return stream_.device().info().description.ends_with("(sm_90)"); }

  void run_all() {
    copies();
    layers();
    sampling();
    products();
    quantized_products();
    expert_layers();
    dense_attention();
    decode_attention();
    encoders();
    attention_variants();
    recurrent_mixers();
  }

 private:
  Tensor tensor(const Dims& shape, DType dtype = bf16) {
    return Tensor::empty(shape, dtype, stream_);
  }

  void copies() {
    fill(tensor({3, 5}, i64), 1, stream_);
    copy(tensor({64, 64}), tensor({64, 64}, f32), stream_);
    copy(tensor({3, 301}).slice(1, 0, 300), tensor({3, 300}), stream_);
    copy(tensor({64, 64}, f32).transpose(), tensor({64, 64}, f16), stream_);
  }

  void layers() {
    const Tensor x = tensor({3, 4096});
    rms_norm(x, tensor({4096}), stream_, {.residual = tensor({3, 4096}), .sum = x});
    layer_norm(tensor({3, 67}, f16), tensor({67}, f32), stream_, {.bias = tensor({67}, f16)});
    layer_norm(tensor({3, 40000}, f32), tensor({40000}, f32), stream_);
    gather(x, tensor({2}, i32), stream_, {.out = tensor({2, 4096}, f32), .accumulate = true});
    experimental::elementwise(x, x, stream_,
                              {.shift = tensor({4096}, f32),
                               .function = experimental::Function::softplus,
                               .factor = tensor({1}, f16)});
    pool(x, tensor({3}, i32), stream_, {.normalize = true});
    append_kv(tensor({3, 2, 128}), tensor({3, 2, 128}), tensor({4, 16, 2, 128}),
              tensor({4, 16, 2, 128}), tensor({3}, i32), stream_,
              {.q = tensor({3, 8, 128}),
               .positions = tensor({3}, i32),
               .frequencies = tensor({64}, f32),
               .q_norm = tensor({128}),
               .k_norm = tensor({128}, f32)});
    merge_attention(std::array{tensor({3, 8, 128}), tensor({3, 8, 128}, f32)},
                    std::array{tensor({3, 8}, f32), tensor({3, 8}, f32)}, stream_);
  }

  void sampling() {
    const Tensor real = tensor({2}, f32);
    const Tensor whole = tensor({2}, i32);
    sample(tensor({2, 128256}, f32), stream_,
           {.logprobs = tensor({2}, f32),
            .temperature = real,
            .top_k = whole,
            .top_p = real,
            .min_p = real,
            .seeds = tensor({2}, i64),
            .steps = whole,
            .history = tensor({100}, i32),
            .history_starts = tensor({3}, i32),
            .repetition_penalty = real,
            .top_tokens = tensor({2, 5}, i32),
            .top_logprobs = tensor({2, 5}, f32)});
    sample(tensor({2, 128256}), stream_, {.logprobs = real});
  }

  void products() {
    const Tensor weight = tensor({4096, 4096});
    const Tensor up = tensor({4096, 4096});
    for (const std::int64_t rows : {1, 16, 2048}) {
      const Tensor x = tensor({rows, 4096});
      linear(x, weight, stream_, {.bias = tensor({4096}), .activation = Activation::gelu});
      matmul(tensor({rows, 4096}, f16), tensor({4096, 4096}, f16), stream_);
      experimental::normalized_gated_linear(
          x, {tensor({4096})}, weight, up, stream_,
          {.activation = Activation::silu, .constant_weights = true});
    }
    matmul(tensor({4096}, f32), tensor({4096}, f32), stream_);
    for (const bool tf32 : {false, true}) {
      matmul(tensor({512, 512}, f32), tensor({512, 512}, f32), stream_, {.tf32 = tf32});
    }
    matmul(tensor({128, 512}, f32), tensor({512, 512}), stream_);
    const experimental::ForceConfig forced("family=portable,route=split_k");
    linear(tensor({128, 4096}), weight, stream_);
  }

  QuantizedWeight quantized(WeightFormat format) {
    Stream cpu(Device::open("cpu"));
    const Tensor dense = Tensor::empty({256, 1024}, bf16, cpu);
    fill(dense, 1, cpu);
    return quantize(dense, format, stream_);
  }

  void quantized_products() {
    const QuantizedWeight int4 = quantized(WeightFormat::int4);
    const QuantizedWeight nvfp4 = quantized(WeightFormat::nvfp4);
    for (const std::int64_t rows : {1, 300}) {
      experimental::normalized_gated_linear(tensor({rows, 1024}), {tensor({1024})}, int4, int4,
                                            stream_, {.activation = Activation::silu});
      linear(tensor({rows, 1024}, f32), nvfp4, stream_);
    }
    const QuantizedWeight fp8 = quantized(WeightFormat::fp8_block);
    for (const std::int64_t rows : {64, 4096}) {
      experimental::normalized_gated_linear(
          tensor({rows, 1024}), {tensor({1024})}, fp8, fp8, stream_,
          {.activation = Activation::silu, .round_activations = true});
    }
    gather(int4, tensor({2}, i32), stream_);
    const experimental::ForceConfig forced("family=portable");
    linear(tensor({300, 1024}), int4, stream_);
  }

  void expert_layers() {
    const auto layer = [&](DType dtype, DType up_type) {
      const Routing routing = route(tensor({100, 16}), 2, stream_);
      experts(tensor({100, 256}, dtype), tensor({16, 128, 256}), tensor({16, 128, 256}, up_type),
              tensor({16, 256, 128}), routing.ids, routing.weights, stream_);
    };
    layer(bf16, bf16);
    layer(f32, f16);
    const experimental::ForceConfig forced("family=portable");
    layer(bf16, bf16);
  }

  void dense_attention() {
    for (const std::int64_t head_dim : {64, 128, 256}) {
      const Tensor keys = tensor({2, 2048, 4, head_dim});
      attention(tensor({2, 2048, 16, head_dim}), keys, keys, stream_, {.causal = true});
    }
    const Tensor packed = tensor({3000, 4, 80}, f16);
    const Tensor starts = tensor({5}, i32);
    attention(packed, packed, packed, stream_,
              {.window = {255, 0}, .softcap = 30.0F, .q_starts = starts, .kv_starts = starts});
    for (const DType dtype : {f32, bf16}) {
      const Tensor x = tensor({1, 200, 2, 128}, dtype);
      attention(x, x, x, stream_,
                {.lse = tensor({1, 200, 2}, f32), .mask = tensor({200, 200}, boolean)});
      attention(x, x, x, stream_, {.mask = tensor({200, 200}, f32).transpose()});
    }
  }

  void decode_attention() {
    const Tensor table = tensor({4, 256}, i32);
    const Tensor lengths = tensor({4}, i32);
    const std::array pools{tensor({64, 16, 8, 128}), tensor({32, 16, 8, 128})};
    const PagedKv shared{pools[0], pools[0], table, lengths};
    paged_attention(tensor({4, 32, 128}), shared, stream_);
    paged_attention(tensor({2048, 32, 128}), shared, stream_, {.q_starts = tensor({5}, i32)});
    paged_attention(tensor({4, 32, 128}),
                    {.page_table = table,
                     .kv_lens = lengths,
                     .k_pools = pools,
                     .v_pools = pools,
                     .pool_index = lengths},
                    stream_);
    const Tensor one_head = tensor({1, 32768, 1, 128});
    attention(tensor({1, 1, 8, 128}), one_head, one_head, stream_);
    const Tensor wide_pages = tensor({64, 1, 2, 256}, f32);
    paged_attention(tensor({4, 4, 256}, f32), {wide_pages, wide_pages, table, lengths}, stream_);
  }

  void encoders() {
    encoder_attention(tensor({4096, 3, 12, 64}, f16), stream_,
                      {.starts = tensor({33}, i32), .max_len = 128});
    encoder_attention(tensor({8192, 3, 12, 64}, f16), stream_);
    encoder_attention(tensor({100, 3, 2, 32}, f32), stream_);
  }

  void attention_variants() {
    const Tensor table = tensor({4, 256}, i32);
    const Tensor lengths = tensor({4}, i32);
    const Tensor narrow = tensor({64, 16, 2, 128}, e4m3);
    const Tensor per_head = tensor({8}, f32);
    append_kv(tensor({3, 2, 128}), tensor({3, 2, 128}), narrow, tensor({64, 16, 2, 128}, e4m3),
              tensor({3}, i32), stream_);
    paged_attention(tensor({4, 8, 128}), {narrow, narrow, table, lengths}, stream_,
                    {.sinks = per_head,
                     .alibi_slopes = per_head,
                     .relative_bias = tensor({8, 33}),
                     .tree_mask = tensor({4, 4}, boolean),
                     .shared_prefixes = true});
    paged_attention(tensor({4, 8, 128}), {narrow, narrow, table, lengths}, stream_,
                    {.batch_invariant = true});
    const Tensor x = tensor({1, 200, 8, 32});
    attention(x, x, x, stream_,
              {.causal = true, .alibi_slopes = per_head, .relative_bias = tensor({8, 33})});
    if (is_hopper()) {
      const Tensor pages = tensor({64, 16, 2, 128});
      paged_attention(tensor({4, 8, 128}), {pages, pages, table, lengths}, stream_,
                      {.shared_prefixes = true});
      const Tensor latent = tensor({64, 64, 1, 576});
      paged_attention(tensor({512, 16, 576}), {latent, latent.slice(-1, 0, 512), table, lengths},
                      stream_, {.q_starts = tensor({5}, i32)});
    }
  }

  void recurrent_mixers() {
    const Tensor x = tensor({100, 2, 32});
    const Tensor gates = tensor({100, 2}, f32);
    gated_delta_rule(x, x, x, gates, gates, tensor({1, 2, 32, 32}, f32), stream_);
    causal_conv1d(tensor({100, 64}), tensor({64, 4}), tensor({1, 3, 64}), stream_,
                  {.activation = Activation::silu});
  }

  Stream stream_{Device::open("cuda")};
};

/// Prints what is wrong in the log that TREADLE_CUDA_LOG asked for, and returns how much that is.
int count_problems(const std::string& log_path, bool is_hopper) {
  constexpr std::string_view kHeading = "treadle: ";
  std::set<std::string, std::less<>> compiled;
  std::string file;
  int problems = 0;
  std::ifstream log(log_path);
  for (std::string line; std::getline(log, line);) {
    if (line.starts_with(kHeading)) {
      file = line.substr(kHeading.size(), line.find(' ', kHeading.size()) - kHeading.size());
      compiled.insert(file);
    } else if ((line.find("warning") != std::string::npos && !line.starts_with("Remark")) ||
               line.find("are serialized") != std::string::npos) {
      fmt::print("{}: {}\n", file, line);
      ++problems;
    }
  }
  for (const EmbeddedFile& source : cuda_kernel_files()) {
    const bool applies = is_hopper || source.name.find("hopper") == std::string_view::npos;
    if (source.name.ends_with(".cu") && applies && !compiled.contains(source.name)) {
      fmt::print("{} was never compiled: add a call that reaches it\n", source.name);
      ++problems;
    }
  }
  fmt::print("{} files compiled, {} problems\n", compiled.size(), problems);
  return problems;
}

}  // namespace

int main() {
  const std::string log_path = fmt::format("cuda_compile_{}.log", getpid());
  setenv("TREADLE_CUDA_LOG", log_path.c_str(), 1);
  int problems = 1;
  try {
    Calls calls;
    calls.run_all();
    problems = count_problems(log_path, calls.is_hopper());
  } catch (const Error& error) {
    fmt::print("{}\n", error.what());
  }
  unlink(log_path.c_str());
  return problems == 0 ? 0 : 1;
}
