#include "backends/cpu/matmul_pipeline.h"

#include <fmt/format.h>

#include "backends/cpu/prefetch_queue.h"

namespace treadle::backend::cpu {
namespace {

/// The rows of a strip whose source does not run along k: whole cache lines of it.
constexpr int64_t kCrossStripRows = 48;
constexpr int64_t kCrossStripDepth = 128;
/// Says what a thread's scratch holds staged, so that its next task can use that again.
struct StagedBlock {
  const std::byte* source = nullptr;
  int64_t first_column = 0;
  int64_t first_depth = 0;
  int64_t size = 0;
  int64_t depth = 0;

  friend bool operator==(const StagedBlock&, const StagedBlock&) = default;
};

bool runs_along(int64_t stride, int64_t other_stride) {
  return stride == 1 || other_stride != 1;
}

MatmulShape shape_of(const MatmulSpec& spec, bool b_is_packed) {
  int64_t batch = 1;
  for (const int64_t size : spec.batch) {
    batch *= size;
  }
  return {.batch = batch,
          .m = spec.m,
          .n = spec.n,
          .k = spec.k,
          .a_runs_along_k = runs_along(spec.a.column_stride, spec.a.row_stride),
          .b_runs_along_k = runs_along(spec.b.row_stride, spec.b.column_stride),
          .gated = spec.up.has_value(),
          .b_is_packed = b_is_packed};
}

/// One method and one set of cuts in k then serve any number of rows and threads. That is
/// streaming, since tiles waste most of their work on a few rows; but packed weights are streamed
/// in an order that depends on the rows.
const ForcedConfig& choices_for(const MatmulSpec& spec, bool b_is_packed) {
  if (!spec.batch_invariant()) {
    return spec.forced();
  }
  constexpr int64_t kStreamedDepth = 4096;
  return spec.forced().with(fmt::format(
      "route={},transposed=0,splits=1,depth_block={}", b_is_packed ? "tiled" : "wide_gemv",
      even_block(spec.k, b_is_packed ? kStripDepth : kStreamedDepth, 2 * kLineFloats)));
}

bool same_strides(const MatrixLayout& one, const MatrixLayout& other) {
  return one.batch_strides == other.batch_strides && one.row_stride == other.row_stride &&
         one.column_stride == other.column_stride;
}

/// Queues as large a share of the block's output as these rows are of its sums.
void announce_output(const ProductBlock& block, int64_t row, int64_t rows,
                     PrefetchQueue& upcoming) {
  if (block.out.column_stride == 1) {
    upcoming.add(block.out.from(row, 0), rows, block.columns);
    return;
  }
  const int64_t first = block.columns * row / block.rows;
  const int64_t end = block.columns * (row + rows) / block.rows;
  upcoming.add(block.out.from(0, first).transposed(), end - first, block.rows);
}

}  // namespace

MatrixView matrix_of(const Operand& operand, const MatrixLayout& layout, const Dims& batch,
                     int64_t entry) {
  int64_t offset = 0;
  for (int axis = batch.size() - 1; entry > 0; --axis) {
    offset += entry % batch[axis] * layout.batch_strides[axis];
    entry /= batch[axis];
  }
  return {operand.address() + offset * size_of(layout.dtype), layout.dtype, layout.row_stride,
          layout.column_stride};
}

void finish_rows(const MatmulSpec& spec, const Simd& simd, const ProductBlock& block,
                 const BlockSums& source) {
  Epilogue epilogue{.alpha = spec.alpha, .beta = spec.beta, .activation = spec.activation};
  const bool is_plain = spec.alpha == 1.0F && spec.beta == 0.0F && !spec.bias && !spec.up &&
                        spec.activation == Activation::none;
  if (spec.bias && block.bias.row_stride == 0) {
    simd.widen(block.bias, 1, block.columns, source.biases, 0);
    epilogue.biases = source.biases;
  }
  for (int64_t row = 0; row < block.rows; ++row) {
    float* const sums = source.sums + row * source.stride;
    const MatrixView out = block.out.from(row, 0);
    if (spec.bias && block.bias.row_stride != 0) {
      simd.widen(block.bias.from(row, 0), 1, 1, &epilogue.bias, 0);
    }
    if (spec.beta != 0.0F) {
      simd.widen(out, 1, block.columns, source.old, 0);
      epilogue.old = source.old;
    }
    if (spec.up) {
      epilogue.up = sums + source.part_size;
    }
    if (!is_plain) {
      simd.finish(epilogue, sums, block.columns);
    }
    simd.narrow(sums, block.columns, out);
  }
}

MatmulPipeline::MatmulPipeline(const MatmulSpec& spec, const Operands& operands)
    : spec_(spec),
      operands_(operands),
      simd_(choose_simd(spec.forced())),
      config_(choose_matmul_config(shape_of(spec, operands.b_is_packed),
                                   machine_for(simd_, operands.serial),
                                   choices_for(spec, operands.b_is_packed))),
      parts_(spec.up ? 2 : 1),
      rows_(config_.transposed ? spec.n : spec.m),
      columns_(config_.transposed ? spec.m : spec.n),
      row_blocks_(ceil_div(rows_, config_.row_block)),
      column_blocks_(std::ssize(config_.column_cuts) - 1),
      blocks_(shape_of(spec, operands.b_is_packed).batch * row_blocks_ * column_blocks_),
      threads_(static_cast<int>(std::min<int64_t>(config_.threads, blocks_ * config_.splits))),
      sums_stride_(std::min(config_.column_block, padded(columns_)) + kLineFloats),
      part_sums_(config_.row_block * sums_stride_),
      staged_stride_(config_.depth_block + kLineFloats),
      part_staged_(config_.tiled ? config_.column_block * config_.depth_block
                                 : config_.row_block * staged_stride_),
      stages_parts_(spec.up && (config_.tiled != config_.transposed || operands.up_has_own_a)) {
  const int64_t longest_row = padded(std::max(config_.row_block, config_.column_block));
  scratch_.add(sizeof(StagedBlock) / sizeof(float));
  staged_ = scratch_.add(part_staged_ * (stages_parts_ ? 2 : 1));
  strip_ = scratch_.add(std::max(kTileRows * kStripStride, kCrossStripRows * kCrossStripDepth));
  sums_ = scratch_.add(config_.splits == 1 || operands.serial ? parts_ * part_sums_ : 0);
  turned_sums_ = scratch_.add(parts_ * kLineFloats * padded(config_.row_block));
  old_ = scratch_.add(longest_row);
  biases_ = scratch_.add(longest_row);
}

int64_t MatmulPipeline::workspace_bytes() const {
  const int64_t partials = config_.splits == 1 ? 0 : blocks_ * config_.splits * parts_;
  return (threads_ * scratch_.size() + partials * part_sums_) * size_of(DType::f32);
}

std::vector<Launch> MatmulPipeline::launches() const {
  const std::string route(config_.route);
  std::vector<Launch> launches{
      {.kernel = fmt::format("{}matmul_{}", operands_.b_is_packed ? "quantized_" : "",
                             config_.tiled ? "tiled" : "streamed"),
       .route = route,
       .grid = {blocks_, config_.splits, 1},
       .config = fmt::format(
           "simd={},transposed={:d},row_block={},column_block={},depth_block={},splits={}",
           simd_.name, config_.transposed, config_.row_block, config_.column_block,
           config_.depth_block, config_.splits)}};
  if (config_.splits > 1) {
    launches.push_back({.kernel = "matmul_reduce", .route = route, .grid = {blocks_, 1, 1}});
  }
  return launches;
}

void MatmulPipeline::run(Stream& /*stream*/, const Arguments& arguments) const {
  auto* const workspace = arguments.workspace.address<float>();
  const auto scratch_of = [&](int thread) { return workspace + thread * scratch_.size(); };
  const auto partial_sums = [&](int64_t block, int64_t split) {
    return scratch_of(threads_) + (split * blocks_ + block) * parts_ * part_sums_;
  };
  for (int thread = 0; thread < threads_; ++thread) {
    new (scratch_of(thread)) StagedBlock;
  }
  ThreadPool& pool = ThreadPool::shared();
  if (config_.splits == 1) {
    pool.run(blocks_, threads_, [&](int64_t number, int thread) {
      float* const scratch = scratch_of(thread);
      const ProductBlock block = locate(arguments, number, 0);
      if (block.columns > 0) {
        multiply(block, scratch + sums_, scratch);
        finish(block, scratch + sums_, scratch);
      }
    });
    return;
  }
  pool.run(blocks_ * config_.splits, threads_, [&](int64_t task, int thread) {
    const int64_t number = task % blocks_;
    const int64_t split = task / blocks_;
    multiply(locate(arguments, number, split), partial_sums(number, split), scratch_of(thread));
  });
  pool.run(blocks_, threads_, [&](int64_t number, int thread) {
    const ProductBlock block = locate(arguments, number, 0);
    float* const sums = partial_sums(number, 0);
    for (int64_t split = 1; split < config_.splits; ++split) {
      for (int64_t row = 0; row < parts_ * block.rows; ++row) {
        const int64_t offset = row % parts_ * part_sums_ + row / parts_ * sums_stride_;
        simd_.add_scaled(sums + offset, partial_sums(number, split) + offset, block.columns, 1.0F);
      }
    }
    finish(block, sums, scratch_of(thread));
  });
}

void MatmulPipeline::run_part(const Part& part, float* scratch) const {
  new (scratch) StagedBlock;
  const bool turns = config_.transposed;
  const MatrixView b = part.b.from(0, part.first_column);
  const MatrixView left = turns ? b.transposed() : part.a;
  const MatrixView right = turns ? part.a.transposed() : b;
  const MatrixView out = turns ? part.out.transposed() : part.out;
  const int64_t rows = turns ? part.columns : part.rows;
  const int64_t columns = turns ? part.rows : part.columns;
  for (int64_t column = 0; column < columns; column += config_.column_block) {
    for (int64_t row = 0; row < rows; row += config_.row_block) {
      const ProductBlock block{.rows = std::min(config_.row_block, rows - row),
                               .columns = std::min(config_.column_block, columns - column),
                               .depth = spec_.k,
                               .first_column = (turns ? 0 : part.first_column) + column,
                               .left = {left.from(row, 0)},
                               .right = {right.from(0, column)},
                               .out = out.from(row, column)};
      multiply(block, scratch + sums_, scratch);
      finish(block, scratch + sums_, scratch);
    }
  }
}

/// Neighbouring blocks share the operand that is staged.
ProductBlock MatmulPipeline::locate(const Arguments& arguments, int64_t number,
                                    int64_t split) const {
  const int64_t entry = number / (row_blocks_ * column_blocks_);
  const int64_t place = number % (row_blocks_ * column_blocks_);
  const int64_t row =
      (config_.tiled ? place % row_blocks_ : place / column_blocks_) * config_.row_block;
  const int64_t cut = config_.tiled ? place / row_blocks_ : place % column_blocks_;
  const int64_t column = config_.column_cuts[cut];
  const int64_t depth = split * config_.split_depth;

  const auto view = [&](int slot, const MatrixLayout& layout) {
    const MatrixView matrix = matrix_of(arguments[slot], layout, spec_.batch, entry);
    return config_.transposed ? matrix.transposed() : matrix;
  };
  ProductBlock block{.rows = std::min(config_.row_block, rows_ - row),
                     .columns = config_.column_cuts[cut + 1] - column,
                     .depth = std::min(config_.split_depth, spec_.k - depth),
                     .first_column = column,
                     .first_depth = depth,
                     .out = view(MatmulSpec::kOut, spec_.out).from(row, column)};
  if (spec_.bias) {
    block.bias = view(MatmulSpec::kBias, *spec_.bias).from(row, column);
  }
  for (int part = 0; part < parts_ && block.depth > 0; ++part) {
    const MatrixView a = view(part == 1 && operands_.up_has_own_a ? kUpA : MatmulSpec::kA, spec_.a);
    const MatrixView b =
        part == 0 ? view(MatmulSpec::kB, spec_.b) : view(MatmulSpec::kUp, *spec_.up);
    block.left[part] = (config_.transposed ? b : a).from(row, depth);
    block.right[part] = (config_.transposed ? a : b).from(depth, column);
  }
  return block;
}

void MatmulPipeline::multiply(const ProductBlock& block, float* sums, float* scratch) const {
  if (block.depth == 0) {
    std::fill_n(sums, parts_ * part_sums_, 0.0F);
  }
  for (int64_t first = 0; first < block.depth; first += config_.depth_block) {
    const int64_t depth = std::min(config_.depth_block, block.depth - first);
    stage(block, first, depth, scratch);
    for (int part = 0; part < parts_; ++part) {
      float* const staged = scratch + staged_ + (stages_parts_ ? part * part_staged_ : 0);
      float* const part_sums = sums + part * part_sums_;
      if (config_.tiled) {
        multiply_strips(block, part, first, staged, part_sums, scratch + strip_);
      } else {
        stream(block, part, first,
               {.left = staged,
                .left_stride = staged_stride_,
                .matrix = block.right[part].from(first, 0),
                .rows = block.rows,
                .columns = block.columns,
                .depth = depth,
                .sums = part_sums,
                .sums_stride = sums_stride_,
                .accumulate = first > 0},
               scratch + strip_);
      }
    }
  }
}

/// Packs the panels of `right`, or widens the rows of `left`, unless they are there already.
void MatmulPipeline::stage(const ProductBlock& block, int64_t first, int64_t depth,
                           float* scratch) const {
  auto& held = *reinterpret_cast<StagedBlock*>(scratch);
  const StagedBlock wanted =
      config_.tiled
          ? StagedBlock{block.right[0].data, block.first_column, block.first_depth + first,
                        block.columns, depth}
          : StagedBlock{block.left[0].data, 0, block.first_depth + first, block.rows, depth};
  // One address of the gate may go with several of `up`, if only the gate is broadcast.
  if (held == wanted && (!stages_parts_ || same_strides(spec_.b, *spec_.up))) {
    return;
  }
  held = wanted;
  for (int part = 0; part < (stages_parts_ ? 2 : 1); ++part) {
    float* const target = scratch + staged_ + part * part_staged_;
    if (config_.tiled) {
      pack_panels(block, part, first, depth, target);
    } else {
      simd_.widen(block.left[part].from(0, first), block.rows, depth, target, staged_stride_);
    }
  }
}

/// Multiplies by the panels that were packed from `start` of the block's depth on.
void MatmulPipeline::multiply_strips(const ProductBlock& block, int part, int64_t start,
                                     const float* panels, float* sums, float* strip) const {
  const MatrixView left = block.left[part].from(0, start);
  const int64_t depth = std::min(config_.depth_block, block.depth - start);
  const bool along_k = spec_.batch_invariant() || runs_along(left.column_stride, left.row_stride);
  const bool in_place = left.dtype == DType::f32 && left.column_stride == 1;
  const int64_t strip_rows = along_k ? kTileRows : kCrossStripRows;
  const int64_t strip_depth = along_k ? kStripDepth : kCrossStripDepth;
  const int64_t panel_count = ceil_div(block.columns, simd_.panel_width);
  PrefetchQueue upcoming;
  TileProduct product{.left = strip,
                      .left_row_stride = along_k ? kStripStride : 1,
                      .left_depth_stride = along_k ? 1 : kCrossStripRows,
                      .sums_stride = sums_stride_,
                      .upcoming = &upcoming};
  for (int64_t row = 0; row < block.rows; row += strip_rows) {
    product.rows = std::min(strip_rows, block.rows - row);
    for (int64_t first = 0; first < depth; first += strip_depth) {
      product.depth = std::min(strip_depth, depth - first);
      product.accumulate = start + first > 0;
      const MatrixView source = left.from(row, first);
      if (in_place) {
        product.left = reinterpret_cast<const float*>(source.data);
        product.left_row_stride = source.row_stride;
      } else if (along_k) {
        simd_.widen(source, product.rows, product.depth, strip, kStripStride);
      } else {
        simd_.widen(source.transposed(), product.depth, product.rows, strip, kCrossStripRows);
      }
      const int64_t next = first + strip_depth < depth ? first + strip_depth : 0;
      const MatrixView next_strip = left.from(next == 0 ? row + strip_rows : row, next);
      const int64_t next_depth = std::min(strip_depth, depth - next);
      upcoming.clear();
      if (along_k) {
        upcoming.add(next_strip, strip_rows, next_depth);
      } else {
        upcoming.add(next_strip.transposed(), next_depth, strip_rows);
      }
      if (next == 0 && start + depth == block.depth && part == parts_ - 1) {
        announce_output(block, row, product.rows, upcoming);
      }
      upcoming.spread_over(panel_count * product.rows * product.depth);
      for (int64_t column = 0; column < block.columns; column += simd_.panel_width) {
        product.panel = panels + column * depth + first * simd_.panel_width;
        product.width = std::min(simd_.panel_width, block.columns - column);
        product.sums = sums + row * sums_stride_ + column;
        simd_.multiply_tiles(product);
      }
    }
  }
}

/// Turns the sums first if the output is contiguous along their rows' axis.
void MatmulPipeline::finish(const ProductBlock& block, float* sums, float* scratch) const {
  if (block.out.column_stride == 1 || block.out.row_stride != 1) {
    finish_rows(spec_, simd_, block,
                {sums, sums_stride_, part_sums_, scratch + old_, scratch + biases_});
    return;
  }
  const int64_t stride = padded(config_.row_block);
  const int64_t part_size = kLineFloats * stride;
  for (int64_t column = 0; column < block.columns; column += kLineFloats) {
    for (int part = 0; part < parts_; ++part) {
      const MatrixView source = MatrixView::of(sums + part * part_sums_ + column, sums_stride_);
      simd_.widen(source.transposed(), kLineFloats, block.rows,
                  scratch + turned_sums_ + part * part_size, stride);
    }
    ProductBlock slice{.rows = block.rows,
                       .columns = std::min(kLineFloats, block.columns - column),
                       .out = block.out.from(0, column),
                       .bias = block.bias.from(0, column)};
    slice.transpose_output();
    finish_rows(spec_, simd_, slice,
                {scratch + turned_sums_, stride, part_size, scratch + old_, scratch + biases_});
  }
}

}  // namespace treadle::backend::cpu
