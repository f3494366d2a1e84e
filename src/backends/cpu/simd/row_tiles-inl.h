// How the rows of a PanelProduct are cut into register tiles, for any kind of dot product.

/// The vectors of columns in a tile.
constexpr int kTileVectors = 2;

/// Serves `count` tiles of `rows` rows, at most kRows, from `first_row` on. A Tile has the
/// kRowBytes of `left`, a PanelBlock, and add_block(), which adds a block's products to the sums.
/// All arrays of a PanelBlock have four bytes for each column, so one pointer stands for the tile's
/// part of it.
template <typename Tile, int kRows>
HWY_NOINLINE void multiply_row_tiles(const PanelProduct& product, int64_t first_row, int64_t rows,
                                     int64_t count, Lookahead& lookahead) {
  if constexpr (kRows > 1) {
    if (rows < kRows) {
      multiply_row_tiles<Tile, kRows - 1>(product, first_row, rows, count, lookahead);
      return;
    }
  }
  const int64_t stride = product.sums_stride;
  Lookahead upcoming = lookahead;
  for (int64_t row = first_row; row < first_row + count * kRows; row += kRows) {
    const std::byte* const left = product.left + row * Tile::kRowBytes;
    for (int64_t column = 0; column < kPanelColumns; column += kTileVectors * kLanes) {
      float* const target = product.sums + row * stride + column;
      const auto place = [&](int index) {
        return target + index / kTileVectors * stride + index % kTileVectors * kLanes;
      };
      // Sums run on from panel to panel, and so have the bits that a product without panels gives.
      Vector sums[kRows][kTileVectors];
      TREADLE_UNROLL
      for (int index = 0; index < kRows * kTileVectors; ++index) {
        sums[index / kTileVectors][index % kTileVectors] =
            product.accumulate ? load(place(index)) : hn::Zero(kFloats);
      }
      const std::byte* weights = product.panel + column * sizeof(float);
      int64_t block = 0;
      do {
        upcoming.step();
        asm("" : "+r"(weights));  // Otherwise g++ keeps an index for each load, on the stack.
        Tile::add_block(left, block, weights, sums);
        weights += sizeof(typename Tile::PanelBlock);
      } while (++block < product.blocks);
      TREADLE_UNROLL
      for (int index = 0; index < kRows * kTileVectors; ++index) {
        store(sums[index / kTileVectors][index % kTileVectors], place(index));
      }
    }
  }
  lookahead = upcoming;
}

/// Takes as few tiles as hold the rows, and makes their heights differ by at most one.
template <typename Tile, int kMostRows>
void multiply_in_tiles(const PanelProduct& product) {
  const int64_t tiles = ceil_div(product.rows, kMostRows);
  const int64_t height = ceil_div(product.rows, tiles);
  const int64_t tall = product.rows - tiles * (height - 1);
  Lookahead upcoming = product.upcoming;
  upcoming.spread_over(tiles * kPanelColumns / (kTileVectors * kLanes) * product.blocks);
  multiply_row_tiles<Tile, kMostRows>(product, 0, height, tall, upcoming);
  if (tall < tiles) {
    multiply_row_tiles<Tile, kMostRows>(product, tall * height, height - 1, tiles - tall, upcoming);
  }
}
