// Multiplies a task's row tiles by one panel of float weights.
//
// `Weights` (float_microkernel.h) says how they are multiplied. A few rows read the weights where
// they are. More rows take a chunk of them at a time, and share the work of converting it.
#pragma once

#include "kernels/bf12.h"
#include "kernels/float_microkernel.h"
#include "kernels/matmul.h"

namespace unpad::UNPAD_SIMD {

constexpr int kFloatChunkBytes = 16 << 10;  // half of L1

// From this many tiles on, a chunk is widened to contiguous F32 first. Converting once and calling
// the microkernel less often then gain more than keeping the chunk in L1, and each tile has little
// enough to prefetch in one burst.
constexpr int kManyTiles = 5;

// Calls weights_of(first block, count) for each chunk of the panel, and multiplies every tile by
// the Streams that it returns. Meanwhile the tiles prefetch the next chunk, a part each. The first
// `rows_done` rows are left to weights_of, which then does the prefetching too.
template <class Weights, Layout kLayout, class WeightsOf>
void multiply_chunks(const MatmulTask& task, int chunk, const WeightsOf& weights_of,
                     int rows_done = 0) {
  const Matrix& matrix = task.matrix;
  const Tiling& tiling = task.tiling;
  const int tiles = task.end - task.first, blocks = matrix.blocks();
  for (int start = 0; start < blocks; start += chunk) {
    const int count = std::min(chunk, blocks - start);
    const int64_t first = matrix.first_block(task.panel) + start;
    const Streams weights = weights_of(first, count);
    Prefetch prefetch =
        split_prefetch(matrix.position(first + count), rows_done ? 0 : matrix.block_bytes(), tiles);
    float* acc = (float*)task.scratch;
    for (int tile = task.first; tile < task.end; acc += tiling.size(tile++) * kPanel) {
      const int rows = tiling.size(tile), stride = rows * kRowWords<Weights>;
      const float* x = (const float*)task.x(tile) + int64_t{start} * stride;
      if constexpr (kLayout == Layout::kUnpacked)
        BurstPrefetcher({prefetch.next, prefetch.bytes * count}, matrix.stream_stride)
            .start_block();
      if (const int done = tile == task.first ? rows_done : 0; done < rows) {
        float_microkernel<Weights, kLayout>(
            rows - done,
            {x + done * kRowWords<Weights>, stride, weights.data, count * kBlock,
             acc + done * kPanel, start > 0, weights.stride, matrix.stream_stride},
            prefetch);
      }
      prefetch.next += prefetch.bytes / kStreams * count;
      if (start + count == blocks) task.finish(tile, acc);
    }
  }
}

// Copies each chunk to contiguous F32.
template <class Weights>
void multiply_widened(const MatmulTask& task) {
  const Matrix& matrix = task.matrix;
  const int blocks = Tiling(matrix.blocks(), kMaxChunkBytes / F32Weights::kBlockBytes).size(0);
  multiply_chunks<F32Weights, Layout::kUnpacked>(task, blocks, [&](int64_t first, int count) {
    const Streams from = matrix.streams(), chunk{task.scratch + kAccumulatorBytes};
    uint8_t* to = chunk.data;
    for (int64_t index = first * kQuads; index < (first + count) * kQuads; ++index) {
      const uint8_t* quad = from.unit(index, Weights::kBlockBytes / kQuads);
      UNPAD_UNROLL
      for (int i = 0; i < 4 * kPanelVectors; ++i, to += sizeof(F32))
        store(to,
              Weights::at(quad, i / kPanelVectors / 2, i / kPanelVectors % 2, i % kPanelVectors));
    }
    return chunk;
  });
}

template <class Weights>
void float_macrokernel(const MatmulTask& task) {
  const Matrix& matrix = task.matrix;
  const auto in_place = [&](int64_t block, int) {
    return Streams{const_cast<uint8_t*>(matrix.position(block)), matrix.stream_stride};
  };
  const int rows = task.tiling.size(task.first);
  const bool one_tile = task.end - task.first == 1;
  if constexpr (!kIsPaired<Weights>) {
    if (task.end - task.first >= kManyTiles) return multiply_widened<Weights>(task);
  }
  if (!one_tile || tile_passes(rows) > 1) {
    // A lone tile is bound by memory, and reads faster with a shorter prefetch distance.
    const int bytes = one_tile ? kFloatChunkBytes / 2 : kFloatChunkBytes;
    return multiply_chunks<Weights, Layout::kStriped>(task, bytes / Weights::kBlockBytes, in_place);
  }
  const uint8_t* weights = matrix.position(matrix.first_block(task.panel));
  const float* x = (const float*)task.x(task.first);
  float* acc = (float*)task.scratch;
  float_microkernel<Weights, Layout::kStriped>(
      rows,
      {x, rows * kRowWords<Weights>, weights, matrix.inputs, acc, false, matrix.stream_stride,
       matrix.stream_stride},
      {weights + kPrefetchDistance, Weights::kBlockBytes});
  task.finish(task.first, acc);
}

// How many blocks ahead BF12 exceptions are prefetched.
constexpr int kExceptionDistance = 6;

// With more rows, the accumulators leave too few registers to decode BF12 in. On AVX2, a lone tile
// of 5 or 6 spills some, but is still faster than unpacking.
constexpr int kMaxUnpackingRows = kRegisters == 32 ? 10 : 4;
constexpr int kMaxDirectRows = std::max(6, kMaxUnpackingRows);

struct Bf12Tile {
  const float* x;
  int x_block_stride;
  int64_t first_block;
  int blocks;
  float* acc;
  bool accumulate;
  Streams unpacked;  // with kUnpacks, receives the weights as BF16
};

// Adds one quad of a block to vectors [first, +2 kHalves) of each row.
template <class Weights, bool kException, bool kUnpacks, int kHalves, int kRows>
UNPAD_INLINE void add_bf12_quad(F32 (&acc)[kHalves][kRows][2], const Bf12Block& block,
                                Bf12Quad quad, int first, const float* x, uint8_t* unpacked) {
  UNPAD_UNROLL
  for (int second = 0; second < 2; ++second) {
    UNPAD_UNROLL
    for (int half = 0; half < kHalves; ++half) {
      const int vector = first + 2 * half;
      U32 pairs[2];
      block.pairs<kException>(quad, second, vector, pairs);
      if constexpr (kUnpacks) {
        Weights::store_pairs(unpacked, second, vector, pairs[0]);
        Weights::store_pairs(unpacked, second, vector + 1, pairs[1]);
      }
      Weights::add_pair(acc[half], pairs, x, second);
    }
  }
}

// One tile times BF12 blocks. All passes over a block follow each other, so the streams are read
// once. From three rows on it is bound by the number of instructions, so addresses only advance.
template <class Weights, int kRows, bool kUnpacks>
__attribute__((noinline)) void bf12_microkernel(const Matrix matrix, const Bf12Tile tile) {
  constexpr int kVectors = std::max(2, tile_vectors(kRows, kRegisters - 8));
  constexpr int kPasses = kPanelVectors / kVectors;
  if (!tile.accumulate) std::fill_n((F32*)tile.acc, kRows * kPanelVectors, F32{});
  F32 acc[kVectors / 2][kRows][2];
  const auto for_each_accumulator = [&](int first,
                                        const auto& body) __attribute__((always_inline)) {
    F32* stored = (F32*)tile.acc + first;
    asm volatile("" : "+r"(stored));  // or else GCC keeps each one's address on the stack
    UNPAD_UNROLL
    for (int r = 0; r < kRows; ++r) {
      UNPAD_UNROLL
      for (int v = 0; v < kVectors; ++v) body(acc[v / 2][r][v % 2], stored[r * kPanelVectors + v]);
    }
  };
  const auto save = [](F32& value, F32& memory) { memory = value; };
  const auto restore = [](F32& value, F32& memory) { value = memory; };
  if constexpr (kPasses == 1) for_each_accumulator(0, restore);
  const int64_t end = tile.first_block + tile.blocks,
                last = matrix.first_block(matrix.panels()) - 1;
  const float* block_x = tile.x;
  Streams unpacked = tile.unpacked;
  for (int64_t index = tile.first_block; index < end; ++index, block_x += tile.x_block_stride,
               unpacked.data += kUnpacks * Weights::kBlockBytes / kStreams) {
    Bf12Block(matrix, std::min(index + kExceptionDistance, last)).prefetch_rest();
    const Bf12Block block(matrix, index);
    for (int first = 0; first < kPanelVectors; first += kVectors) {
      if constexpr (kPasses > 1) {
        asm volatile("" : "+r"(first));  // prevents unrolling
        for_each_accumulator(first, restore);
      }
      const float* x = block_x;
      UNPAD_NO_UNROLL
      for (int start = 0; start < kQuads; start += kStreams) {
        uint8_t* to = kUnpacks ? unpacked.unit(start, Weights::kBlockBytes / kQuads) : nullptr;
        UNPAD_NO_UNROLL
        for (Bf12Quad quad = block.quad(start); quad.index < start + kStreams; ++quad.index) {
          const uint8_t* ahead =
              quad.bytes + kPrefetchDistance + first * (kBf12QuadBytes / kPanelVectors);
          UNPAD_UNROLL
          for (int at = 0; at < kBf12QuadBytes / kPasses; at += 64) __builtin_prefetch(ahead + at);
          if (block.is_exception(quad.index)) [[unlikely]]
            add_bf12_quad<Weights, true, kUnpacks>(acc, block, quad, first, x, to);
          else
            add_bf12_quad<Weights, false, kUnpacks>(acc, block, quad, first, x, to);
          quad.bytes += matrix.stream_stride, x += kRowWords<Weights> / kQuads;
          if constexpr (kUnpacks) to += unpacked.stride;
        }
      }
      if constexpr (kPasses > 1) for_each_accumulator(first, save);
    }
  }
  if constexpr (kPasses == 1) for_each_accumulator(0, save);
}

// For a few tiles. The first rows unpack each chunk as they multiply it, which hides the decoding
// behind their arithmetic.
template <class Weights>
void multiply_while_unpacking(const MatmulTask& task) {
  const Matrix& matrix = task.matrix;
  const int blocks = Tiling(matrix.blocks(), kFloatChunkBytes / Weights::kBlockBytes).size(0);
  const Streams chunk{task.scratch + kAccumulatorBytes, blocks * Weights::kBlockBytes / kStreams};
  const int tile_rows = task.tiling.size(task.first), rows = std::min(tile_rows, kMaxUnpackingRows);
  const int stride = tile_rows * kRowWords<Weights>;
  const auto unpack = [&](int64_t first, int count) {
    const int64_t start = first - matrix.first_block(task.panel);
    const Bf12Tile tile{(const float*)task.x(task.first) + start * stride,
                        stride,
                        first,
                        count,
                        (float*)task.scratch,
                        start > 0,
                        chunk};
    // Several tiles have at least half of kFloatTileRows each.
    constexpr int kFewest = kFloatTileRows / 2;
    with_constant<kMaxUnpackingRows - kFewest + 1>(rows - kFewest + 1, [&](auto index) {
      bf12_microkernel<Weights, kFewest + index() - 1, true>(matrix, tile);
    });
    return chunk;
  };
  multiply_chunks<Weights, Layout::kStriped>(task, blocks, unpack, rows);
}

// For many tiles. Unpacks each chunk to contiguous `Weights`, BF16 or F32.
template <class Weights>
void multiply_unpacked(const MatmulTask& task) {
  const Matrix& matrix = task.matrix;
  const int blocks = Tiling(matrix.blocks(), kMaxChunkBytes / Weights::kBlockBytes).size(0);
  const Streams chunk{task.scratch + kAccumulatorBytes};
  const int64_t last = matrix.first_block(matrix.panels()) - 1;
  multiply_chunks<Weights, Layout::kUnpacked>(task, blocks, [&](int64_t first, int count) {
    for (int i = 0; i < count; ++i) {
      Bf12Block(matrix, std::min(first + i + blocks, last)).prefetch_rest();
      Bf12Block(matrix, first + i)
          .unpack([&](unsigned pair, int vector, U32 pairs) __attribute__((always_inline)) {
            Weights::store_pairs(chunk.data + i * Weights::kBlockBytes, pair, vector, pairs);
          });
    }
    return chunk;
  });
}

// `Weights` multiplies BF16.
template <class Weights>
void bf12_macrokernel(const MatmulTask& task) {
  const Matrix& matrix = task.matrix;
  const int rows = task.tiling.size(task.first);
  if (task.end - task.first == 1 && rows <= kMaxDirectRows) {
    const Bf12Tile tile{(const float*)task.x(task.first), rows * kRowWords<Weights>,
                        matrix.first_block(task.panel), matrix.blocks(), (float*)task.scratch};
    with_constant<kMaxDirectRows>(
        rows, [&](auto count) { bf12_microkernel<Weights, count(), false>(matrix, tile); });
    return task.finish(task.first, tile.acc);
  }
  if (task.end - task.first < kManyTiles) return multiply_while_unpacking<Weights>(task);
  multiply_unpacked<std::conditional_t<kIsPaired<Weights>, Weights, F32Weights>>(task);
}

}  // namespace unpad::UNPAD_SIMD
