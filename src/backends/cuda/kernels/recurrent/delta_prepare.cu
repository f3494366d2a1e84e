// The part of the chunked delta rule that needs no state, for all chunks at once.
//
// Within a chunk of 64 tokens, let G be the running sum of log_decay, S the state before the chunk,
// and q and k normalised. The rows u that the tokens add to the state, and the outputs, are
//   U = T (V - exp(G) K S)      T = (I + A)^-1 diag(beta)
//   O = exp(G) Q S + M U        A[i, j] = beta[i] exp(G[i] - G[j]) k[i].k[j], for j < i
//                               M[i, j] = exp(G[i] - G[j]) q[i].k[j], for j <= i
// A block leaves T, M and the factors of one chunk and value head in a ChunkRecord. Each of its
// warps takes 16 rows of A and M, and then of T. It inverts its diagonal tile of I + A, and finds
// the other tiles from right to left, by products that are nearly as exact as f32.
#include "recurrent/chunks.cuh"

namespace treadle::backend::cuda {

constexpr int kMatrixStride = PrepareLayout::kMatrixStride;
constexpr float kEpsilon = 1e-6F;
constexpr float kLog2E = 1.4426950408889634F;
/// A decay beyond this is as good as 0, and would only cost G its precision.
constexpr float kLowestLogDecay = -60.0F;
static_assert(PrepareLayout::kThreads == kCopiers);

struct TokenScalars {
  float sums[kChunk];  ///< G, in bits.
  float betas[kChunk];
  float inverse_lengths[2][kChunk];  ///< Of keys, and of queries with their scale.
};

/// One warp calls it. Tokens beyond the sequence neither decay nor add anything.
__device__ __forceinline__ void read_gates(const DeltaRuleParams& params, int first_token,
                                           int tokens, int head, TokenScalars& scalars) {
  float steps[2] = {};
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int token = 2 * lane_index() + i;
    float beta = 0.0F;
    if (token < tokens) {
      const float step =
          load_float<Config::DecayElement>(params.log_decay, first_token + token, head);
      steps[i] = (step < kLowestLogDecay ? kLowestLogDecay : step) * kLog2E;
      beta = load_float<Config::BetaElement>(params.beta, first_token + token, head);
    }
    scalars.betas[token] = beta;
  }
  const float sum = warp_running_sum(steps[0] + steps[1]);
  const float before = __shfl_up_sync(kAllLanes, sum, 1);
  scalars.sums[2 * lane_index()] = (lane_index() > 0 ? before : 0.0F) + steps[0];
  scalars.sums[2 * lane_index() + 1] = sum;
}

__device__ __forceinline__ float inverse_length(const uint8_t* row) {
  float squares[2] = {};
#pragma unroll
  for (int chunk = 0; chunk < kKeyDim / 8; ++chunk) {
    const uint4 eight = reinterpret_cast<const uint4*>(row)[chunk];
    const uint32_t pairs[4] = {eight.x, eight.y, eight.z, eight.w};
#pragma unroll
    for (const uint32_t pair : pairs) {
      const float2 values = unpack_two<Element>(pair);
      squares[0] = fmaf(values.x, values.x, squares[0]);
      squares[1] = fmaf(values.y, values.y, squares[1]);
    }
  }
  return rsqrtf(squares[0] + squares[1] + kEpsilon);
}

/// This warp's rows of K K^T and of Q K^T, up to the diagonal.
__device__ __forceinline__ void multiply(unsigned keys, int warp, SumTile (&by_keys)[kTokenTiles],
                                         SumTile (&by_queries)[kTokenTiles]) {
  const unsigned own_keys = keys + 16 * warp * kKeyRowBytes + lane_offset_down<kKeyRowBytes>();
  const unsigned other_keys = keys + lane_offset_across<kKeyRowBytes>();
#pragma unroll
  for (int step = 0; step < kKeyDim / 16; ++step) {
    unsigned k[4];
    unsigned q[4];
    load_matrices(k, own_keys + 32 * step);
    load_matrices(q, own_keys + kChunk * kKeyRowBytes + 32 * step);
#pragma unroll
    for (int tile = 0; tile < kTokenTiles; ++tile) {
      if (tile <= warp) {
        unsigned other[4];
        load_matrices(other, other_keys + 16 * tile * kKeyRowBytes + 32 * step);
        multiply_tile(by_keys[tile], k, other);
        multiply_tile(by_queries[tile], q, other);
      }
    }
  }
}

/// Turns one tile of each product into A, in `matrix`, and M, in the record.
__device__ __forceinline__ void finish_tile(const SumTile& by_keys, const SumTile& by_queries,
                                            const TokenScalars& scalars, int tile_row,
                                            int tile_column, float* matrix, ChunkRecord& record) {
  const int lane = lane_index();
  auto* const mixer = reinterpret_cast<uint32_t*>(
      record.mixer + ChunkRecord::tile(tile_row, tile_column) * ChunkRecord::kTileElements);
#pragma unroll
  for (int quarter = 0; quarter < 4; ++quarter) {
    const int row = 16 * tile_row + quarter / 2 * 8 + lane / 4;
    const int first_column = 16 * tile_column + quarter % 2 * 8 + lane % 4 * 2;
    float a[2];
    float m[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int column = first_column + i;
      const float factor =
          exp2f(scalars.sums[row] - scalars.sums[column]) * scalars.inverse_lengths[0][column];
      const int value = quarter / 2 * 2 + i;
      a[i] = column < row ? by_keys[quarter % 2][value] * factor *
                                (scalars.inverse_lengths[0][row] * scalars.betas[row])
                          : 0.0F;
      m[i] = column <= row
                 ? by_queries[quarter % 2][value] * factor * scalars.inverse_lengths[1][row]
                 : 0.0F;
    }
    *reinterpret_cast<float2*>(matrix + row * kMatrixStride + first_column) = {a[0], a[1]};
    mixer[quarter * kWarpSize + lane] = pack_two<Element>(m[0], m[1]);
  }
}

/// Replaces a diagonal tile of A by that of (I + A)^-1: forward substitution, a column to a lane.
__device__ __forceinline__ void invert_diagonal(float* tile) {
  const int column = lane_index() % 16;
  float solution[16];
#pragma unroll
  for (int row = 0; row < 16; ++row) {
    float sum = row == column ? 1.0F : 0.0F;
#pragma unroll
    for (int first = 0; first < row; first += 4) {
      const float4 four = *reinterpret_cast<const float4*>(tile + row * kMatrixStride + first);
      const float a[4] = {four.x, four.y, four.z, four.w};
#pragma unroll
      for (int i = 0; i < min(4, row - first); ++i) {
        sum = fmaf(-a[i], solution[first + i], sum);
      }
    }
    solution[row] = sum;
  }
  __syncwarp();
  if (lane_index() < 16) {
#pragma unroll
    for (int row = 0; row < 16; ++row) {
      tile[row * kMatrixStride + column] = solution[row];
    }
  }
}

/// sums += left * right. The terms are taken in the order in which `left` holds them.
__device__ __forceinline__ void add_product(SumTile& sums, const SumTile& left,
                                            const float* right) {
  const float* const own = right + lane_index() % 4 * 2 * kMatrixStride + lane_index() / 4;
#pragma unroll
  for (int step = 0; step < 2; ++step) {
    Tf32Parts<4> a;
    Tf32Parts<4> b;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      a.set(i % 2 * 2 + i / 2, left[step][i]);
      b.set(i, own[(8 * step + i % 2) * kMatrixStride + i / 2 * 8]);
    }
    mma_in_parts(sums[0], sums[0], a, b);
    mma_in_parts(sums[1], sums[1], a, b, 2);
  }
}

/// A warp's rows of T, once `matrix` has the inverses of its diagonal tiles.
__device__ __forceinline__ void solve(const float* matrix, const TokenScalars& scalars, int warp,
                                      ChunkRecord& record) {
  const int lane = lane_index();
  // The identity, less what the tiles found so far give when multiplied by A.
  SumTile remainders[kTokenTiles] = {};
#pragma unroll
  for (int tile = kTokenTiles - 1; tile >= 0; --tile) {
    if (tile > warp) {
      continue;
    }
    if (tile == warp) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        remainders[tile][0][i] = remainders[tile][1][2 + i] =
            lane / 4 == lane % 4 * 2 + i ? 1.0F : 0.0F;
      }
    }
    const float* const rows = matrix + 16 * tile * kMatrixStride;
    SumTile inverse = {};
    add_product(inverse, remainders[tile], rows + 16 * tile);
    auto* const solver = reinterpret_cast<uint32_t*>(
        record.solver + ChunkRecord::tile(warp, tile) * ChunkRecord::kTileElements);
#pragma unroll
    for (int quarter = 0; quarter < 4; ++quarter) {
      const float* const betas = scalars.betas + 16 * tile + quarter % 2 * 8 + lane % 4 * 2;
      float* const pair = &inverse[quarter % 2][quarter / 2 * 2];
      solver[quarter * kWarpSize + lane] =
          pack_two<Element>(pair[0] * betas[0], pair[1] * betas[1]);
      pair[0] = -pair[0];
      pair[1] = -pair[1];
    }
#pragma unroll
    for (int earlier = 0; earlier < tile; ++earlier) {
      add_product(remainders[earlier], inverse, rows + 16 * earlier);
    }
  }
}

extern "C" __global__ void __launch_bounds__(PrepareLayout::kThreads, 5)
    delta_prepare(const __grid_constant__ DeltaRuleParams params) {
  extern __shared__ __align__(16) uint8_t shared_memory[];
  __shared__ TokenScalars scalars;
  // Later rows are more work. Who has them differs between blocks, so that all schedulers get some.
  const int warp = (threadIdx.x / kWarpSize + __popc(blockIdx.x * 0x9e3779b1U)) % kTokenTiles;
  const int head = blockIdx.x % params.value_heads;
  int chunk = blockIdx.x / params.value_heads;
  allow_next_kernel();
  wait_for_previous_kernel();
  if (has_bad_starts(params.sequences)) {
    return;
  }
  const StatefulSequence sequence =
      Pieces<kChunk>{params.sequences, params.longest_stepped}.find(chunk);
  if (sequence.length == 0) {
    return;
  }
  const int first_token = sequence.start + chunk * kChunk;
  const int tokens = sequence.length - chunk * kChunk;
  const int key_head = head / params.heads_per_key_head;
  const unsigned keys = __cvta_generic_to_shared(shared_memory);
  copy_chunk_rows<kKeyDim>(keys, params.k, first_token, tokens, key_head);
  copy_chunk_rows<kKeyDim>(keys + kChunk * kKeyRowBytes, params.q, first_token, tokens, key_head);
  commit_copies();
  if (warp == 0) {
    read_gates(params, first_token, tokens, head, scalars);
  }
  wait_for_copies<0>();
  __syncthreads();

  ChunkRecord& record = params.records[blockIdx.x];
  const int token = threadIdx.x % kChunk;
  const bool is_query = threadIdx.x >= kChunk;
  const float inverse = inverse_length(shared_memory + threadIdx.x * kKeyRowBytes) *
                        (is_query ? Config::kQueryScale : 1.0F);
  scalars.inverse_lengths[is_query][token] = inverse;
  (is_query ? record.query_factors : record.key_factors)[token] =
      exp2f(scalars.sums[token]) * inverse;
  if (!is_query) {
    record.update_factors[token] = exp2f(scalars.sums[kChunk - 1] - scalars.sums[token]) * inverse;
  } else if (token == 0) {
    record.decay = exp2f(scalars.sums[kChunk - 1]);
  }

  SumTile by_keys[kTokenTiles] = {};
  SumTile by_queries[kTokenTiles] = {};
  multiply(keys, warp, by_keys, by_queries);
  __syncthreads();  // The matrix takes the place of the keys.
  auto* const matrix = reinterpret_cast<float*>(shared_memory);
#pragma unroll
  for (int tile = 0; tile < kTokenTiles; ++tile) {
    if (tile <= warp) {
      finish_tile(by_keys[tile], by_queries[tile], scalars, warp, tile, matrix, record);
    }
  }
  __syncwarp();
  invert_diagonal(matrix + 16 * warp * (kMatrixStride + 1));
  __syncthreads();
  solve(matrix, scalars, warp, record);
}

}  // namespace treadle::backend::cuda
