// The interface between projections and matmul kernels, and the table from an instruction set and
// a weight format to a kernel.
//
// A kernel packs activations in its own way, and multiplies them by weight panels (matrix.h). One
// kernel serves a format at every row count, and sums each output in one order, so results are
// batch-invariant. Nothing in this header may depend on the ISA being compiled.
#pragma once

#include <algorithm>

#include "kernels/matrix.h"

namespace unpad {

// Cache blocking. A task has up to kMaxBlockRows rows, and may unpack its panel a chunk at a time.
constexpr int kMaxBlockRows = 192, kMaxChunkBytes = 80 << 10;
constexpr int kAccumulatorBytes = kMaxBlockRows * kPanel * sizeof(float);
// Where unpacking is slow, more rows share it. Their accumulators take what the chunk leaves.
constexpr int kMaxCodedBlockRows = 528;

// The room for one row of packed activations.
inline int64_t packed_row_bytes(const Matrix& matrix) {
  const int64_t blocks = matrix.blocks();
  return is_quantised(matrix.format) ? blocks * (kBlock + 16) + 16 : blocks * kBlock * 4;
}

// The room for a row's outliers (integer_outliers.h).
constexpr int kOutlierRowBytes = 384;

// Splits rows into tiles of nearly equal size: a last tile of one or two rows would run at half
// speed.
struct Tiling {
  int tiles, min_size, remainder;

  Tiling(int rows, int max_size)
      : tiles((rows + max_size - 1) / max_size),
        min_size(rows / std::max(tiles, 1)),
        remainder(rows - min_size * tiles) {}
  static Tiling into(int rows, int tiles) {
    Tiling tiling(0, 1);
    tiling.tiles = tiles, tiling.min_size = rows / tiles, tiling.remainder = rows % tiles;
    return tiling;
  }
  int start(int tile) const { return tile * min_size + std::min(tile, remainder); }
  int size(int tile) const { return min_size + (tile < remainder); }
};

struct Projection;

// Row tiles [first, end) times one weight panel.
struct MatmulTask {
  const Matrix& matrix;
  int panel;
  const uint8_t* packed_x;
  const Tiling& tiling;
  int first, end;
  uint8_t* scratch;  // kAccumulatorBytes + kMaxChunkBytes
  const Projection& op;
  void (*epilogue)(const Projection&, int panel, int first_row, int rows, const float* acc);
  const uint8_t* outliers = nullptr;  // of every row, if the kernel has packed them

  const uint8_t* x(int tile) const {
    return packed_x + tiling.start(tile) * packed_row_bytes(matrix);
  }
  // Hands over a tile's sums, as [row][32 channels].
  void finish(int tile, const float* acc) const {
    epilogue(op, panel, tiling.start(tile), tiling.size(tile), acc);
  }
};

struct MatmulKernel {
  int tile_rows;
  // A block of this many bytes of packed rows stays in cache while every panel multiplies it.
  int64_t row_block_bytes;
  // Packs x as row `row` of a tile of `rows`.
  void (*pack_row)(Format weights, const float* x, int width, uint8_t* tile, int row, int rows);
  void (*multiply)(const MatmulTask& task);
  // Optional, after pack_row: keeps more bits of the row's largest inputs at `to`.
  void (*pack_outliers)(Format weights, const float* x, int width, uint8_t* tile, int row, int rows,
                        uint8_t* to) = nullptr;
};

// Every base ISA defines the first two. An extension defines one of the last two.
template <Isa>
const MatmulKernel& float_kernel();
template <Isa>
const MatmulKernel& integer_kernel();
template <Isa>
const MatmulKernel& bf16_dot_kernel();
// Only AVX2 has it. The others multiply INT8 weights as Q8_0.
template <Isa>
const MatmulKernel& int8_kernel();

template <Isa kIsa>
const MatmulKernel& matmul_table(Format format) {
  constexpr IsaRow row = isa_row(kIsa);
  if constexpr (row.quantised == Isa::kAvx2) {
    if (format == Format::kInt8) return int8_kernel<row.quantised>();
  }
  if (is_quantised(format)) return integer_kernel<row.quantised>();
  if constexpr (row.bf16 != row.base) {
    if (format == Format::kBf16 || format == Format::kBf12) return bf16_dot_kernel<row.bf16>();
  }
  return float_kernel<row.base>();
}

}  // namespace unpad
