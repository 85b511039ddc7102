// The matmul kernel for quantised weights: one panel of quants (matrix.h) times int8 activations.
//
// Activations are packed as [block][row], the order in which a tile reads them, and are broadcast a
// quad at a time. Each group of inputs is summed exactly in integers, then scaled and added to a
// float accumulator in group order, so the tile's shape does not affect the result.
#include "kernels/coded_weights.h"
#include "kernels/matmul.h"
#include "simd/simd.h"

#ifdef UNPAD_SUMS_IN_INT32
#include "kernels/integer_dot.h"
#include "kernels/integer_outliers.h"
#else
#include "kernels/integer_int16.h"
#endif

namespace unpad {
using namespace simd;

namespace {

struct IntegerTile {
  const ActivationBlock* x;  // [block][row]
  Streams weights;  // an unpacked chunk is contiguous, but keeps the stride for prefetching
  int64_t first_block;
  int blocks;
  float* acc;  // [row][32], aligned to 64 bytes
  bool accumulate;
};

using IntegerMicrokernel = void (*)(const IntegerTile&, Prefetch);

constexpr bool kWideDot = kHasDot && kLanes == 16;
constexpr int kChunkBlocks = kWideDot ? 18 : 12;  // unpacked, they fill about half of L1
constexpr int kCodedChunkBlocks = 16;
constexpr int kUnpackedBytes = kCodedChunkBlocks * (kQuads + 4) * kQuadBytes;
static_assert(kUnpackedBytes + kMaxCodedBlockRows * kPanel * 4 <=
              kAccumulatorBytes + kMaxChunkBytes);

// Up to this many rows, each tile decodes the packed weights in registers.
constexpr int max_rows_without_unpacking(Format format) {
  using enum Format;
  if (only_unpacks(format)) return 0;
  const bool cheap = format == kQ8_0 || format == kQ4_0 || format == kQ4K || format == kMxfp4;
  if (kWideDot) return stored_as(format) == kQ8_0 ? kMaxBlockRows : (cheap ? 4 : 1) * kTileRows;
  return cheap ? 3 * kTileRows : std::min(4, kTileRows);
}

template <class Block, int kPasses>
using PrefetcherFor =
    std::conditional_t<Block::kPackedBytes == 0 || kIsa == Isa::kPortable, BurstPrefetcher,
                       InterleavedPrefetcher<Block::kPackedBytes, kPasses>>;

template <class Block, int kRows>
void integer_microkernel(const IntegerTile& tile, Prefetch prefetch) {
  constexpr int kVectors = vectors_per_pass(kRows), kAccumulators = kRows * kPanelVectors;
  constexpr bool kInRegisters = kAccumulatesInRegisters<Block, kRows>;
  const auto [first_x, weights, first_block, blocks, tile_acc, accumulate] = tile;
  F32 registers[kAccumulators];
  F32* const stored_acc = reinterpret_cast<F32*>(tile_acc);
  F32* const acc = kInRegisters ? registers : stored_acc;
  UNPAD_UNROLL
  for (int i = 0; i < kAccumulators; ++i) acc[i] = accumulate ? stored_acc[i] : F32{};
  PrefetcherFor<Block, kPanelVectors / kVectors> prefetcher(prefetch, weights.stride);
  const ActivationBlock* x = first_x;
  for (int64_t index = first_block; index < first_block + blocks; ++index, x += kRows) {
    prefetcher.start_block();
    const Block block(weights, index);
    block.prefetch_header(index);
    for (int first = 0; first < kPanelVectors; first += kVectors) {
      // Prevents unrolling, which takes minutes to compile with 128-bit vectors.
      if constexpr (kLanes < 8 && kVectors < kPanelVectors) asm volatile("" : "+r"(first));
      accumulate_block<Block, kRows, kVectors>(block, first, x, acc, prefetcher);
    }
  }
  if constexpr (kInRegisters) {
    UNPAD_UNROLL
    for (int i = 0; i < kAccumulators; ++i) stored_acc[i] = acc[i];
  }
}

template <class Block, int kMaxRows>
IntegerMicrokernel microkernel_for(int rows) {
  IntegerMicrokernel kernel;
  with_constant<kMaxRows>(rows, [&](auto count) { kernel = integer_microkernel<Block, count()>; });
  return kernel;
}

void unpack_blocks(const Matrix& matrix, int64_t first, int blocks, Streams chunk) {
  const Streams streams = streams_of(matrix);
  with_format(matrix.format, [&]<Format kFormat>() {
    for (int index = 0; index < blocks; ++index) {
      const LoaderOf<kFormat> packed(streams, first + index);
      packed.prefetch_header(index);
      // With few rows, most of the time is spent here.
      if constexpr (only_unpacks(kFormat)) {
        for (int offset = 0; offset < packed.kPackedBytes; offset += 64)
          __builtin_prefetch(packed.block + kPrefetchDistance + offset);
      }
      const ChunkBlock<kFormat> to(chunk, index);
      for (int vector = 0; vector < kPanelVectors; ++vector) packed.unpack(vector, to);
    }
  });
}

IntegerMicrokernel select_microkernel(Format format, bool unpacked, int rows) {
  IntegerMicrokernel kernel = nullptr;
  with_format(format, [&]<Format kFormat>() {
    using Packed = LoaderOf<kFormat>;
    constexpr int kMaxPackedRows = std::min(max_rows_without_unpacking(kFormat), kTileRows);
    if (unpacked)
      kernel = microkernel_for<ChunkBlock<kFormat>, kTileRows>(rows);
    else if constexpr (kMaxPackedRows > 0)
      kernel = microkernel_for<Packed, kMaxPackedRows>(rows);
  });
  return kernel;
}

#ifdef UNPAD_SUMS_IN_INT32
constexpr auto kPackOutliers = quantise_outliers;

void add_tile_outliers(const MatmulTask& task, int tile, float* acc) {
  with_format(task.matrix.format, [&]<Format kFormat>() {
    add_outliers<kFormat>(task.matrix, task.panel,
                          task.outliers + task.tiling.start(tile) * kOutlierRowBytes,
                          task.tiling.size(tile), acc);
  });
}
#else
// An outlier coarsens only 8 or 16 inputs here.
constexpr auto kPackOutliers = nullptr;
void add_tile_outliers(const MatmulTask&, int, float*) {}
#endif

// Applies each row's scale to a tile's finished sums.
void scale_rows(const ActivationBlock* end_of_tile, int rows, float* acc) {
  for (int row = 0; row < rows; ++row, acc += kPanel) {
    const float scale = ((const float*)end_of_tile)[row];
    for (int i = 0; i < kPanel; i += kLanes) store(acc + i, load(acc + i) * scale);
  }
}

void scale_channels(const float* factors, int rows, float* acc) {
  for (int i = 0; i < rows * kPanel; i += kLanes)
    store(acc + i, load(acc + i) * load(factors + i % kPanel));
}

// Accumulators carry over between chunks, so the chunk size does not affect the result.
void integer_macrokernel(const MatmulTask& task) {
  const Tiling& tiling = task.tiling;
  const Format format = task.matrix.format;
  const QuantLayout q = quant_layout(format);
  const int blocks = task.matrix.blocks();
  const int tiles = task.end - task.first, first_row = tiling.start(task.first);
  const bool unpack = tiling.start(task.end) - first_row > max_rows_without_unpacking(format);
  const bool streaming = tiles == 1 && !unpack;
  const int chunk = streaming                           ? blocks
                    : only_unpacks(format) && tiles > 1 ? kCodedChunkBlocks
                    : q.superblock_blocks == 8          ? kChunkBlocks / 8 * 8
                                                        : Tiling(blocks, kChunkBlocks).size(0);
  float* const acc = (float*)(task.scratch + kUnpackedBytes);
  const Streams unpacked{task.scratch, task.matrix.stream_stride};
  const int max_tile_rows = tiling.size(task.first);
  const IntegerMicrokernel microkernels[] = {
      select_microkernel(format, unpack, max_tile_rows),
      select_microkernel(format, unpack, tiling.size(task.end - 1))};
  const Streams weights = unpack ? unpacked : streams_of(task.matrix);
  for (int block = 0; block < blocks; block += chunk) {
    const int count = std::min(chunk, blocks - block);
    const int64_t first = task.matrix.first_block(task.panel) + block;
    if (unpack) unpack_blocks(task.matrix, first, count, unpacked);
    // Each tile prefetches a part of the next chunk.
    Prefetch prefetch =
        split_prefetch(streaming ? stream_position(task.matrix, first) + kPrefetchDistance
                                 : stream_position(task.matrix, first + chunk + kStreams),
                       tiles == 1 && only_unpacks(format) ? 0 : task.matrix.block_bytes(), tiles);
    for (int tile = task.first; tile < task.end;
         ++tile, prefetch.next += prefetch.bytes / kStreams * count) {
      const int rows = tiling.size(tile);
      const auto* x = (const ActivationBlock*)task.x(tile) + block * rows;
      float* const tile_acc = acc + (tiling.start(tile) - first_row) * kPanel;
      microkernels[rows < max_tile_rows](
          {x, weights, unpack ? 0 : first, count, tile_acc, block > 0}, prefetch);
      if (block + count < blocks) continue;
      if (task.outliers) add_tile_outliers(task, tile, tile_acc);
      scale_rows(x + count * rows, rows, tile_acc);
      if (q.has_channel_factors())
        scale_channels(task.matrix.channel_factors(task.panel), rows, tile_acc);
      task.finish(tile, tile_acc);
    }
  }
}

}  // namespace

template <>
const MatmulKernel& integer_kernel<kIsa>() {
  static constexpr MatmulKernel kKernel{kTileRows, (kWideDot ? 1024 : 512) << 10, quantise_row,
                                        integer_macrokernel, kPackOutliers};
  return kKernel;
}

}  // namespace unpad
