// Rows are staged tile by tile as [block][row], the order in which a product reads them. A row is
// quantised the same way however many there are, so its bits never depend on its neighbours.
#include "kernels/projection.h"

#include "kernels/float_tile.h"
#include "kernels/functions.h"
#include "kernels/integer_product.h"

namespace unpad {
using namespace simd;

namespace {

// A panel of rows stays in the second-level cache while the strips pass over it.
constexpr int64_t kPanelBytes = 256 << 10;
constexpr int kFewestPanelRows = 48;
// How far ahead one tile reads when it has a strip to itself and memory is the limit.
constexpr int kStreamAhead = 4096;

// Rows are dealt evenly, since a last tile of one or two rows would run at half the rate.
struct Tiling {
  int tiles, least, larger;

  Tiling(int rows, int most)
      : tiles(ceil_div(rows, most)),
        least(rows / std::max(tiles, 1)),
        larger(rows - least * tiles) {}
  int start(int tile) const { return tile * least + std::min(tile, larger); }
  int size(int tile) const { return least + (tile < larger); }
};

Tiling tiles_of(const Projection& op, const Workspace& workspace) {
  return {op.x.count,
          is_quantised(op.matrix.format) ? workspace.integers->tile_rows : kFloatTileRows};
}

void stage_tile(const Projection& op, int first, int rows, const Workspace& workspace, int thread) {
  float* normed = workspace.scratch<float>(thread);
  const int width = op.x.width;
  uint8_t* staged = op.staged + first * staged_row_bytes(op.matrix);
  for (int row = 0; row < rows; ++row) {
    const float* x = op.x[first + row];
    if (op.norm.group) norm_row<kIsa>(op.norm, x, width, normed), x = normed;
    if (is_quantised(op.matrix.format)) {
      workspace.integers->quantise_row(op.matrix.format, x, width, (QuantisedBlock*)staged + row,
                                       rows);
      continue;
    }
    for (int i = 0; i < width; i += kLanes)
      store((float*)staged + (i / kBlock * rows + row) * kBlock + i % kBlock,
            load_first(x + i, width - i));
  }
}

void multiply_tile(const IntegerKernels& kernels, const Matrix& matrix, const uint8_t* strip,
                   bool spread, const uint8_t* staged, int rows, float* sums, Prefetch prefetch) {
  const FloatTile floats{(const float*)staged, rows * kBlock, strip, matrix.inputs, sums, false};
  switch (matrix.format) {
    case Format::kF32:
      return multiply_floats<F32Weights>(rows, floats, prefetch);
    case Format::kF16:
      return multiply_floats<F16Weights>(rows, floats, prefetch);
    case Format::kBf16:
      return multiply_floats<Bf16Weights>(rows, floats, prefetch);
    default:
      const IntegerTile integers{(const QuantisedBlock*)staged, strip, matrix.blocks(), sums};
      return kernels.product(matrix.format, spread, rows)(integers, prefetch);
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

void multiply_tiles(const Projection& op, const Tiling& tiling, int first, int tiles, int strip,
                    const Workspace& workspace, int thread) {
  const IntegerKernels& kernels = *workspace.integers;
  uint8_t* const scratch = workspace.scratch<uint8_t>(thread);
  const Matrix& matrix = op.matrix;
  const int64_t row_bytes = staged_row_bytes(matrix), strip_bytes = matrix.strip_bytes();
  const uint8_t* weights = matrix.data + strip * strip_bytes;
  const uint8_t* const next_strip = weights + strip_bytes;
  const bool spread =
      is_quantised(matrix.format) &&
      kernels.should_spread(matrix.format, tiling.start(first + tiles) - tiling.start(first));
  // Several tiles, or one's passes, share out the fetching of the next strip.
  const bool one_pass =
      tiles == 1 && !spread && (is_quantised(matrix.format) || tiling.size(first) <= 2);
  Prefetch prefetch{one_pass ? weights + kStreamAhead : next_strip,
                    int(ceil_div(strip_bytes, int64_t{64} * matrix.blocks() * tiles))};
  if (spread) kernels.spread_strip(matrix, weights, scratch), weights = scratch;
  for (int tile = first; tile < first + tiles; ++tile) {
    alignas(64) float sums[std::max(kFloatTileRows, kMostIntegerTileRows) * kStrip];
    const int row = tiling.start(tile), rows = tiling.size(tile);
    multiply_tile(kernels, matrix, weights, spread, op.staged + row * row_bytes, rows, sums,
                  prefetch);
    finish(op, strip, row, rows, sums);
    prefetch.next += int64_t{prefetch.lines} * 64 * matrix.blocks();
    if (prefetch.next >= next_strip + strip_bytes) prefetch.lines = 0;
  }
}

}  // namespace

template <>
void project<kIsa>(const Projection& op, const Workspace& workspace) {
  if (op.x.count == 0) return;
  const Tiling tiling = tiles_of(op, workspace);
  workspace.pool.run(tiling.tiles, [&](int tile, int thread) {
    stage_tile(op, tiling.start(tile), tiling.size(tile), workspace, thread);
  });
  const int panel_rows =
      std::max<int64_t>(kFewestPanelRows, kPanelBytes / staged_row_bytes(op.matrix));
  const Tiling panels(tiling.tiles, ceil_div(panel_rows, tiling.size(0)));
  const int strips = op.matrix.strips();
  workspace.pool.run(panels.tiles * strips, [&](int task, int thread) {
    const int panel = task / strips;
    multiply_tiles(op, tiling, panels.start(panel), panels.size(panel), task % strips, workspace,
                   thread);
  });
}

template <>
void stage_rows<kIsa>(const Projection& op, const Workspace& workspace, int thread) {
  const Tiling tiling = tiles_of(op, workspace);
  for (int tile = 0; tile < tiling.tiles; ++tile)
    stage_tile(op, tiling.start(tile), tiling.size(tile), workspace, thread);
}

template <>
void multiply_strip<kIsa>(const Projection& op, int strip, const Workspace& workspace, int thread) {
  const Tiling tiling = tiles_of(op, workspace);
  if (tiling.tiles) multiply_tiles(op, tiling, 0, tiling.tiles, strip, workspace, thread);
}

}  // namespace unpad
