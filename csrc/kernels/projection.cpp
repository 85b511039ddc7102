// Rows are staged tile by tile as [block][row], the order in which a product reads them. A row is
// quantised the same way however many there are, so its bits never depend on its neighbours.
#include "kernels/projection.h"

#include "kernels/functions.h"
#include "kernels/integer_tile.h"

namespace unpad {
using namespace simd;

namespace {

// A panel of rows stays in the second-level cache while the strips pass over it.
constexpr int64_t kPanelBytes = 256 << 10;
constexpr int kFewestPanelRows = 48;
constexpr int kFewestTilesToUnpack = 4;
// How far ahead one tile reads when it has a strip to itself and memory is the limit.
constexpr int kStreamAhead = 4096;

// Rows are dealt evenly, since a last tile of one or two rows would run at half the rate.
struct Tiling {
  int rows, tiles;

  Tiling(int rows, int most) : rows(rows), tiles(ceil_div(rows, most)) {}
  int start(int tile) const { return tile * (rows / tiles) + std::min(tile, rows % tiles); }
  int size(int tile) const { return rows / tiles + (tile < rows % tiles); }
};

void stage_row(Format format, const float* x, int width, uint8_t* tile, int row, int rows) {
  for (int start = 0, slot = row; start < width; start += kBlock, slot += rows) {
    F32 block[kBlock / kLanes];
    UNPAD_UNROLL
    for (int i = 0; i < kBlock; i += kLanes)
      block[i / kLanes] = load_first(x + start + i, width - start - i);
    if (format == Format::kQ8_0)
      quantise_activations<true>(block, 128, ((QuantisedBlock*)tile)[slot]);
    else if (format == Format::kQ4_0)
      quantise_activations<false>(block, 8, ((QuantisedBlock*)tile)[slot]);
    else
      std::memcpy(tile + slot * sizeof block, block, sizeof block);
  }
}

void stage(const Projection& op, const Tiling& tiling, const Workspace& workspace) {
  workspace.pool.run(tiling.tiles, [&](int tile, int thread) {
    const int first = tiling.start(tile), rows = tiling.size(tile);
    for (int row = 0; row < rows; ++row) {
      const float* x = op.x[first + row];
      if (op.norm.group) {
        norm_row<kIsa>(op.norm, x, op.x.width, workspace.scratch<float>(thread));
        x = workspace.scratch<float>(thread);
      }
      uint8_t* staged = op.staged + first * staged_row_bytes(op.matrix);
      stage_row(op.matrix.format, x, op.x.width, staged, row, rows);
    }
  });
}

void multiply(const Matrix& matrix, const uint8_t* strip, bool unpacked, const uint8_t* staged,
              int rows, float* sums, Prefetch prefetch) {
  const FloatTile floats{(const float*)staged, rows * kBlock, strip, matrix.inputs, sums, false};
  const auto* x = (const QuantisedBlock*)staged;
  if (unpacked)
    return multiply_integers<ByteWeights<true>>(rows, x, strip, matrix.blocks(), sums, prefetch);
  switch (matrix.format) {
    case Format::kF32:
      return multiply_floats<F32Weights>(rows, floats, prefetch);
    case Format::kF16:
      return multiply_floats<F16Weights>(rows, floats, prefetch);
    case Format::kBf16:
      return multiply_floats<Bf16Weights>(rows, floats, prefetch);
    case Format::kQ8_0:
      return multiply_integers<ByteWeights<false>>(rows, x, strip, matrix.blocks(), sums, prefetch);
    case Format::kQ4_0:
      return multiply_integers<NibbleWeights>(rows, x, strip, matrix.blocks(), sums, prefetch);
  }
}

void finish(const Projection& op, int strip, int first_row, int rows, const float* sums) {
  const int columns = op.gated ? kStrip / 2 : kStrip, start = strip * columns;
  const int count = std::min(columns, op.out.width - start);
  const float* bias = op.bias ? op.bias + strip * kStrip : nullptr;
  for (int row = first_row; row < first_row + rows; ++row, sums += kStrip) {
    const auto sum = [&](int i) { return bias ? load(sums + i) + load(bias + i) : load(sums + i); };
    for (int i = 0; i < count; i += kLanes) {
      F32 y = apply(op.function, sum(i));
      if (op.gated) y *= sum(i + kStrip / 2);
      if (op.residual.data) y += load_first(op.residual[row] + start + i, count - i);
      store_first(op.out[row] + start + i, y, count - i);
    }
  }
}

}  // namespace

template <>
void project<kIsa>(const Projection& op, const Workspace& workspace) {
  const Matrix& matrix = op.matrix;
  if (op.x.count == 0) return;
  const Tiling tiling(op.x.count, is_quantised(matrix.format) ? kIntegerTileRows : kFloatTileRows);
  stage(op, tiling, workspace);

  const int64_t row_bytes = staged_row_bytes(matrix);
  const int panel_rows = std::max<int64_t>(kFewestPanelRows, kPanelBytes / row_bytes);
  const Tiling panels(tiling.tiles, ceil_div(panel_rows, tiling.size(0)));
  const int strips = matrix.strips(), block_lines = matrix.block_bytes() / 64;
  workspace.pool.run(panels.tiles * strips, [&](int task, int thread) {
    const int strip = task % strips;
    const int first = panels.start(task / strips), tiles = panels.size(task / strips);
    const uint8_t* weights = matrix.strip(strip);
    // Several tiles share out the fetching of the next strip.
    Prefetch prefetch{tiles > 1 ? matrix.strip(strip + 1) : weights + kStreamAhead,
                      int(ceil_div(block_lines, tiles))};
    const uint8_t* const prefetch_end = matrix.strip(strip + 2);
    const bool unpack = matrix.format == Format::kQ4_0 && tiles >= kFewestTilesToUnpack;
    if (unpack) {
      unpack_strip<NibbleWeights>(weights, matrix.blocks(), workspace.scratch<uint8_t>(thread));
      weights = workspace.scratch<uint8_t>(thread);
    }
    for (int tile = first; tile < first + tiles; ++tile) {
      alignas(64) float sums[kFloatTileRows * kStrip];
      const int row = tiling.start(tile), rows = tiling.size(tile);
      multiply(matrix, weights, unpack, op.staged + row * row_bytes, rows, sums, prefetch);
      finish(op, strip, row, rows, sums);
      prefetch.next += int64_t{prefetch.lines} * 64 * matrix.blocks();
      if (prefetch.next >= prefetch_end) prefetch.lines = 0;
    }
  });
}

}  // namespace unpad
