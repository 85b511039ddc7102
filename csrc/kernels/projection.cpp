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
constexpr int64_t kFloatPanelBytes = 256 << 10, kIntegerPanelBytes = 512 << 10;
constexpr int kFewestPanelRows = 48;

// Rows are dealt evenly, since a last tile of one or two rows would run at half the rate.
struct Tiling {
  int tiles, least, larger;

  Tiling(int rows, int most)
      : tiles((rows + most - 1) / most),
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

// Some consecutive tiles, and the strip that they are multiplied by.
struct Task {
  const Projection& op;
  const Tiling& tiling;
  int first, end, strip;
};

template <class Weights>
void multiply_floats(const Task& task) {
  const auto& [op, tiling, first, end, strip] = task;
  const Matrix& matrix = op.matrix;
  const uint8_t* weights = matrix.strip(strip);
  // Several tiles, or one's passes, share out the fetching of the next strip.
  const bool one_pass = end - first == 1 && tile_passes(tiling.size(first)) == 1;
  Prefetch prefetch{weights + (one_pass ? kStreamAhead : matrix.strip_bytes()),
                    int(ceil_div(matrix.unit_bytes(), end - first))};
  for (int tile = first; tile < end; ++tile) {
    alignas(64) float sums[kFloatTileRows * kStrip];
    const int row = tiling.start(tile), rows = tiling.size(tile);
    const float* x = (const float*)(op.staged + row * staged_row_bytes(matrix));
    const FloatTile floats{x, rows * kBlock, weights, matrix.inputs, sums, false};
    if (one_pass && rows == 1)
      simd::multiply_floats<Weights, 1, true>(floats, prefetch);
    else
      simd::multiply_floats<Weights>(rows, floats, prefetch);
    finish(op, strip, row, rows, sums);
    prefetch.next += int64_t{prefetch.bytes} * matrix.blocks();
  }
}

// Sums carry over from chunk to chunk as they would from block to block, so no bit changes.
void multiply_integers(const Task& task, const IntegerKernels& kernels, uint8_t* scratch) {
  const auto& [op, tiling, first, end, strip] = task;
  const Format format = op.matrix.format;
  const int blocks = op.matrix.blocks(), unit_blocks = quantisation(format).unit_blocks;
  const int block_bytes = quantisation(format).unit_bytes() / unit_blocks;
  const int tiles = end - first, first_row = tiling.start(first);
  const bool spread = kernels.should_spread(format, tiling.start(end) - first_row);
  const bool streams = tiles == 1 && !spread;
  const int chunk = streams           ? blocks
                    : unit_blocks > 1 ? unit_blocks
                                      : Tiling(blocks, kChunkBlocks).size(0);
  float* const sums = (float*)scratch;
  uint8_t* const spread_chunk = scratch + kMostPanelRows * kStrip * sizeof(float);
  const int larger = tiling.size(first);
  const IntegerProduct products[] = {kernels.product(format, spread, larger),
                                     kernels.product(format, spread, tiling.size(end - 1))};
  const uint8_t* weights = op.matrix.strip(strip);
  for (int block = 0; block < blocks; block += chunk, weights += int64_t{chunk} * block_bytes) {
    const int count = std::min(chunk, blocks - block);
    if (spread) kernels.spread_blocks(format, weights, count, spread_chunk);
    // The tiles share out the fetching of the next chunk.
    Prefetch prefetch{weights + (streams ? kStreamAhead : chunk * block_bytes),
                      (block_bytes + tiles - 1) / tiles};
    for (int tile = first; tile < end; ++tile, prefetch.next += prefetch.bytes * count) {
      const int row = tiling.start(tile), rows = tiling.size(tile);
      const auto* x = (const QuantisedBlock*)op.staged + int64_t{row} * blocks + block * rows;
      float* const tile_sums = sums + (row - first_row) * kStrip;
      products[rows < larger]({x, spread ? spread_chunk : weights, count, tile_sums, block > 0},
                              prefetch);
      if (block + count == blocks) finish(op, strip, row, rows, tile_sums);
    }
  }
}

void multiply_tiles(const Task& task, const Workspace& workspace, int thread) {
  switch (task.op.matrix.format) {
    case Format::kF32:
      return multiply_floats<F32Weights>(task);
    case Format::kF16:
      return multiply_floats<F16Weights>(task);
    case Format::kBf16:
      return multiply_floats<Bf16Weights>(task);
    default:
      return multiply_integers(task, *workspace.integers, workspace.scratch<uint8_t>(thread));
  }
}

Tiling panels_of(const Projection& op, const Tiling& tiling) {
  const int64_t bytes = is_quantised(op.matrix.format) ? kIntegerPanelBytes : kFloatPanelBytes;
  const int rows =
      std::clamp<int64_t>(bytes / staged_row_bytes(op.matrix), kFewestPanelRows, kMostPanelRows);
  return {tiling.tiles, rows / tiling.size(0)};
}

}  // namespace

template <>
void project<kIsa>(const Projection& op, const Workspace& workspace) {
  if (op.x.count == 0) return;
  const Tiling tiling = tiles_of(op, workspace);
  workspace.pool.run(tiling.tiles, [&](int tile, int thread) {
    stage_tile(op, tiling.start(tile), tiling.size(tile), workspace, thread);
  });
  const Tiling panels = panels_of(op, tiling);
  const int strips = op.matrix.strips();
  workspace.pool.expect(panels.tiles == 1 ? op.next : Upcoming{});
  workspace.pool.run(panels.tiles * strips, [&](int task, int thread) {
    const int panel = task / strips;
    multiply_tiles({op, tiling, panels.start(panel), panels.start(panel + 1), task % strips},
                   workspace, thread);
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
  if (tiling.tiles == 0) return;
  const Tiling panels = panels_of(op, tiling);
  for (int panel = 0; panel < panels.tiles; ++panel)
    multiply_tiles({op, tiling, panels.start(panel), panels.start(panel + 1), strip}, workspace,
                   thread);
}

}  // namespace unpad
