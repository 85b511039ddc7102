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

// Above 48 rows, a chunk is widened to contiguous F32 first. Converting once and calling the
// microkernel less often then gain more than keeping the chunk in L1, and each tile has little
// enough to prefetch in one burst.
constexpr int kManyTiles = 48 / kFloatTileRows + 1;

// Calls weights_of(first block, count) for each chunk of the panel, and multiplies every tile by
// the Streams that it returns. Meanwhile the tiles prefetch the next chunk, a part each.
template <class Weights, Layout kLayout, class WeightsOf>
void multiply_chunks(const MatmulTask& task, int chunk, const WeightsOf& weights_of) {
  const Matrix& matrix = task.matrix;
  const Tiling& tiling = task.tiling;
  const int tiles = task.end - task.first, blocks = matrix.blocks();
  for (int start = 0; start < blocks; start += chunk) {
    const int count = std::min(chunk, blocks - start);
    const int64_t first = matrix.first_block(task.panel) + start;
    const Streams weights = weights_of(first, count);
    Prefetch prefetch =
        split_prefetch(stream_position(matrix, first + count), matrix.block_bytes(), tiles);
    float* acc = (float*)task.scratch;
    for (int tile = task.first; tile < task.end; acc += tiling.size(tile++) * kPanel) {
      const int rows = tiling.size(tile), stride = rows * kRowWords<Weights>;
      const float* x = (const float*)task.x(tile) + int64_t{start} * stride;
      if constexpr (kLayout == Layout::kUnpacked)
        BurstPrefetcher({prefetch.next, prefetch.bytes * count}, matrix.stream_stride)
            .start_block();
      float_microkernel<Weights, kLayout>(rows,
                                          {x, stride, weights.data, count * kBlock, acc, start > 0,
                                           weights.stride, matrix.stream_stride},
                                          prefetch);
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
    const Streams from = streams_of(matrix), chunk{task.scratch + kAccumulatorBytes};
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
    return Streams{const_cast<uint8_t*>(stream_position(matrix, block)), matrix.stream_stride};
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
  const uint8_t* weights = stream_position(matrix, matrix.first_block(task.panel));
  const float* x = (const float*)task.x(task.first);
  float* acc = (float*)task.scratch;
  float_microkernel<Weights, Layout::kStriped>(
      rows,
      {x, rows * kRowWords<Weights>, weights, matrix.inputs, acc, false, matrix.stream_stride,
       matrix.stream_stride},
      {weights + kPrefetchDistance, Weights::kBlockBytes});
  task.finish(task.first, acc);
}

// Less than kFloatChunkBytes, since L1 also holds the BF12 that a chunk is unpacked from.
constexpr int kUnpackedChunkBytes = 12 << 10;

// How many blocks ahead BF12 exceptions are prefetched.
constexpr int kExceptionDistance = 6;

// With more rows, the accumulators leave too few registers to decode BF12 in.
constexpr int kMaxDirectRows = kRegisters == 32 ? 10 : 6;

// One tile times a BF12 panel. All passes over a block follow each other, so the streams are read
// once. From three rows on it is bound by the number of instructions, so addresses only advance.
template <class Weights, int kRows>
__attribute__((noinline)) void bf12_microkernel(const Matrix matrix, int panel,
                                                const float* block_x, float* sums) {
  constexpr int kVectors = std::max(2, tile_vectors(kRows, kRegisters - 8));
  constexpr int kPasses = kPanelVectors / kVectors;
  std::fill_n((F32*)sums, kRows * kPanelVectors, F32{});
  F32 acc[kVectors / 2][kRows][2];
  const auto for_each_accumulator = [&](int first,
                                        const auto& body) __attribute__((always_inline)) {
    F32* stored = (F32*)sums + first;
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
  const int64_t end = matrix.first_block(panel + 1), last = matrix.first_block(matrix.panels()) - 1;
  for (int64_t index = matrix.first_block(panel); index < end;
       ++index, block_x += kRows * kRowWords<Weights>) {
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
        UNPAD_NO_UNROLL
        for (Bf12Quad quad = block.quad(start); quad.index < start + kStreams; ++quad.index) {
          const uint8_t* ahead =
              quad.bytes + kPrefetchDistance + first * (kBf12QuadBytes / kPanelVectors);
          UNPAD_UNROLL
          for (int at = 0; at < kBf12QuadBytes / kPasses; at += 64) __builtin_prefetch(ahead + at);
          const auto part = block.part<kVectors>(quad, first);
          UNPAD_UNROLL
          for (int second = 0; second < 2; ++second) {
            UNPAD_UNROLL
            for (int half = 0; half < kVectors / 2; ++half) {
              U32 pairs[2];
              part.pairs(second, 2 * half, pairs);
              Weights::add_pair(acc[half], pairs, x, second);
            }
          }
          quad.bytes += matrix.stream_stride, x += kRowWords<Weights> / kQuads;
        }
      }
      if constexpr (kPasses > 1) for_each_accumulator(first, save);
    }
  }
  if constexpr (kPasses == 1) for_each_accumulator(0, save);
}

// Unpacks each chunk to `Weights`, BF16 or F32, before the tiles multiply it.
template <class Weights, Layout kLayout>
void multiply_unpacked(const MatmulTask& task, int chunk_bytes) {
  const Matrix matrix = task.matrix;  // a copy, since every store would force it to be read again
  const int blocks = Tiling(matrix.blocks(), chunk_bytes / Weights::kBlockBytes).size(0);
  constexpr int kQuadSize = Weights::kBlockBytes / kQuads;
  // A contiguous chunk is the case of streams that lie one quad apart.
  constexpr bool kStriped = kLayout == Layout::kStriped;
  constexpr int kStep = kStriped ? kQuadSize : kStreams * kQuadSize;
  const Streams chunk{task.scratch + kAccumulatorBytes,
                      kStriped ? blocks * Weights::kBlockBytes / kStreams : kQuadSize};
  const int64_t last = matrix.first_block(matrix.panels()) - 1;
  multiply_chunks<Weights, kLayout>(task, blocks, [&](int64_t first, int count) {
    for (int i = 0; i < count; ++i) {
      const Streams to{chunk.unit(i * kQuads, kStep), chunk.stride};
      Bf12Block(matrix, std::min(first + i + blocks, last)).prefetch_rest();
      Bf12Block(matrix, first + i).unpack<Weights, kStep>(to);
    }
    return chunk;
  });
}

// `Weights` multiplies BF16.
template <class Weights>
void bf12_macrokernel(const MatmulTask& task) {
  const int tiles = task.end - task.first, rows = task.tiling.size(task.first);
  // For two small tiles, decoding twice is still cheaper than unpacking.
  if (rows <= kMaxDirectRows && tiles <= (rows < kFloatTileRows ? 2 : 1)) {
    float* acc = (float*)task.scratch;
    for (int tile = task.first; tile < task.end; ++tile) {
      with_constant<kMaxDirectRows>(task.tiling.size(tile), [&](auto count) {
        bf12_microkernel<Weights, count()>(task.matrix, task.panel, (const float*)task.x(tile),
                                           acc);
      });
      task.finish(tile, acc);
    }
    return;
  }
  // A dot product is too fast to wait for a burst of prefetches.
  if constexpr (!kIsPaired<Weights>) {
    if (tiles >= kManyTiles)
      return multiply_unpacked<F32Weights, Layout::kUnpacked>(task, kMaxChunkBytes);
  }
  multiply_unpacked<Weights, Layout::kStriped>(
      task, tiles < kManyTiles ? kUnpackedChunkBytes : kFloatChunkBytes);
}

}  // namespace unpad::UNPAD_SIMD
