#include "kernels/projection.h"

#include "kernels/activations.h"
#include "kernels/float_matmul.h"
#include "kernels/integer_matmul.h"

namespace unpad {
using namespace simd;

namespace {

// A row block stays in L2 while it is multiplied by every weight panel.
constexpr int64_t kFloatRowBlockBytes = 256 << 10, kIntegerRowBlockBytes = 512 << 10;
constexpr int kMinBlockRows = 48;

// Splits rows into tiles of nearly equal size: a last tile of one or two rows would run at half
// speed.
struct Tiling {
  int tiles, min_size, remainder;

  Tiling(int rows, int max_size)
      : tiles((rows + max_size - 1) / max_size),
        min_size(rows / std::max(tiles, 1)),
        remainder(rows - min_size * tiles) {}
  int start(int tile) const { return tile * min_size + std::min(tile, remainder); }
  int size(int tile) const { return min_size + (tile < remainder); }
};

Tiling row_tiles_of(const Projection& op, const Workspace& workspace) {
  return {op.x.count,
          is_quantised(op.matrix.format) ? workspace.integer_matmul->tile_rows : kFloatTileRows};
}

void pack_tile(const Projection& op, int first, int rows, const Workspace& workspace, int thread) {
  float* normed = workspace.scratch<float>(thread);
  const int width = op.x.width;
  uint8_t* packed_x = op.packed_x + first * packed_row_bytes(op.matrix);
  for (int row = 0; row < rows; ++row) {
    const float* x = op.x[first + row];
    if (op.norm.group) norm_row<kIsa>(op.norm, x, width, normed), x = normed;
    if (is_quantised(op.matrix.format)) {
      workspace.integer_matmul->quantise_row(op.matrix.format, x, width,
                                             (ActivationBlock*)packed_x + row, rows);
      continue;
    }
    for (int i = 0; i < width; i += kLanes)
      store((float*)packed_x + (i / kBlock * rows + row) * kBlock + i % kBlock,
            load_partial(x + i, width - i));
  }
}

void epilogue(const Projection& op, int panel, int first_row, int rows, const float* acc) {
  const int columns = op.gated ? kPanel / 2 : kPanel, start = panel * columns;
  const int count = std::min(columns, op.out.width - start);
  const float* bias = op.bias ? op.bias + panel * kPanel : nullptr;
  for (int row = first_row; row < first_row + rows; ++row, acc += kPanel) {
    const auto sum = [&](int i) { return bias ? load(acc + i) + load(bias + i) : load(acc + i); };
    for (int i = 0; i < count; i += kLanes) {
      F32 y = activate(op.activation, sum(i));
      if (op.gated) y *= sum(i + kPanel / 2);
      if (op.residual.data) y += load_partial(op.residual[row] + start + i, count - i);
      store_partial(op.out[row] + start + i, y, count - i);
    }
  }
}

// Row tiles [first, end) times one weight panel.
struct MatmulTask {
  const Projection& op;
  const Tiling& tiling;
  int first, end, panel;
};

template <class Weights>
void float_macrokernel(const MatmulTask& task) {
  const auto& [op, tiling, first, end, panel] = task;
  const Matrix& matrix = op.matrix;
  const uint8_t* weights = matrix.panel(panel);
  // With several tiles or passes, each prefetches a part of the next panel.
  const bool one_pass = end - first == 1 && tile_passes(tiling.size(first)) == 1;
  Prefetch prefetch{weights + (one_pass ? kPrefetchDistance : matrix.panel_bytes()),
                    int(ceil_div(matrix.superblock_bytes(), end - first))};
  for (int tile = first; tile < end; ++tile) {
    alignas(64) float acc[kFloatTileRows * kPanel];
    const int row = tiling.start(tile), rows = tiling.size(tile);
    const float* x = (const float*)(op.packed_x + row * packed_row_bytes(matrix));
    const FloatTile operands{x, rows * kBlock, weights, matrix.inputs, acc, false};
    if (one_pass && rows == 1)
      float_microkernel<Weights, 1, true>(operands, prefetch);
    else
      float_microkernel<Weights>(rows, operands, prefetch);
    epilogue(op, panel, row, rows, acc);
    prefetch.next += int64_t{prefetch.bytes} * matrix.blocks();
  }
}

// Accumulators carry over between chunks, so the chunk size does not affect the result.
void integer_macrokernel(const MatmulTask& task, const IntegerKernels& kernels, uint8_t* scratch) {
  const auto& [op, tiling, first, end, panel] = task;
  const Format format = op.matrix.format;
  const int blocks = op.matrix.blocks(), superblock_blocks = quant_layout(format).superblock_blocks;
  const int block_bytes = quant_layout(format).superblock_bytes() / superblock_blocks;
  const int tiles = end - first, first_row = tiling.start(first);
  const bool unpack = kernels.should_unpack(format, tiling.start(end) - first_row);
  const bool streaming = tiles == 1 && !unpack;
  const int chunk = streaming               ? blocks
                    : superblock_blocks > 1 ? superblock_blocks
                                            : Tiling(blocks, kChunkBlocks).size(0);
  float* const acc = (float*)scratch;
  uint8_t* const unpacked_chunk = scratch + kMaxBlockRows * kPanel * sizeof(float);
  const int max_tile_rows = tiling.size(first);
  const IntegerMicrokernel microkernels[] = {
      kernels.microkernel(format, unpack, max_tile_rows),
      kernels.microkernel(format, unpack, tiling.size(end - 1))};
  const uint8_t* weights = op.matrix.panel(panel);
  for (int block = 0; block < blocks; block += chunk, weights += int64_t{chunk} * block_bytes) {
    const int count = std::min(chunk, blocks - block);
    if (unpack) kernels.unpack_blocks(format, weights, count, unpacked_chunk);
    // Each tile prefetches a part of the next chunk.
    Prefetch prefetch{weights + (streaming ? kPrefetchDistance : chunk * block_bytes),
                      (block_bytes + tiles - 1) / tiles};
    for (int tile = first; tile < end; ++tile, prefetch.next += prefetch.bytes * count) {
      const int row = tiling.start(tile), rows = tiling.size(tile);
      const auto* x = (const ActivationBlock*)op.packed_x + int64_t{row} * blocks + block * rows;
      float* const tile_acc = acc + (row - first_row) * kPanel;
      microkernels[rows < max_tile_rows](
          {x, unpack ? unpacked_chunk : weights, count, tile_acc, block > 0}, prefetch);
      if (block + count == blocks) epilogue(op, panel, row, rows, tile_acc);
    }
  }
}

void macrokernel(const MatmulTask& task, const Workspace& workspace, int thread) {
  switch (task.op.matrix.format) {
    case Format::kF32:
      return float_macrokernel<F32Weights>(task);
    case Format::kF16:
      return float_macrokernel<F16Weights>(task);
    case Format::kBf16:
      return float_macrokernel<Bf16Weights>(task);
    default:
      return integer_macrokernel(task, *workspace.integer_matmul,
                                 workspace.scratch<uint8_t>(thread));
  }
}

Tiling row_blocks_of(const Projection& op, const Tiling& tiling) {
  const int64_t bytes =
      is_quantised(op.matrix.format) ? kIntegerRowBlockBytes : kFloatRowBlockBytes;
  const int rows =
      std::clamp<int64_t>(bytes / packed_row_bytes(op.matrix), kMinBlockRows, kMaxBlockRows);
  return {tiling.tiles, rows / tiling.size(0)};
}

}  // namespace

template <>
void project<kIsa>(const Projection& op, const Workspace& workspace) {
  if (op.x.count == 0) return;
  const Tiling tiling = row_tiles_of(op, workspace);
  workspace.pool.run(tiling.tiles, [&](int tile, int thread) {
    pack_tile(op, tiling.start(tile), tiling.size(tile), workspace, thread);
  });
  const Tiling row_blocks = row_blocks_of(op, tiling);
  const int panels = op.matrix.panels();
  workspace.pool.set_prefetch_hint(row_blocks.tiles == 1 ? op.next : PrefetchHint{});
  workspace.pool.run(row_blocks.tiles * panels, [&](int task, int thread) {
    const int row_block = task / panels;
    macrokernel(
        {op, tiling, row_blocks.start(row_block), row_blocks.start(row_block + 1), task % panels},
        workspace, thread);
  });
}

template <>
void pack_activations<kIsa>(const Projection& op, const Workspace& workspace, int thread) {
  const Tiling tiling = row_tiles_of(op, workspace);
  for (int tile = 0; tile < tiling.tiles; ++tile)
    pack_tile(op, tiling.start(tile), tiling.size(tile), workspace, thread);
}

template <>
void multiply_panel<kIsa>(const Projection& op, int panel, const Workspace& workspace, int thread) {
  const Tiling tiling = row_tiles_of(op, workspace);
  if (tiling.tiles == 0) return;
  const Tiling row_blocks = row_blocks_of(op, tiling);
  for (int row_block = 0; row_block < row_blocks.tiles; ++row_block)
    macrokernel({op, tiling, row_blocks.start(row_block), row_blocks.start(row_block + 1), panel},
                workspace, thread);
}

}  // namespace unpad
