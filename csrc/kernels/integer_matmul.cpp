// The matmul kernel for quantised weights: one panel of quants (matrix.h) times int8 activations.
//
// Activations are packed as [block][row], the order in which a tile reads them, and are broadcast a
// quad at a time. Each group of inputs is summed exactly in integers, then scaled and added to a
// float accumulator in group order, so the tile's shape does not affect the result.
#include "kernels/float_microkernel.h"
#include "kernels/matmul.h"
#include "kernels/quantised_weights.h"

namespace unpad {
using namespace simd;

namespace {

struct ActivationBlock {
  int8_t quants[kBlock];
  float scale;
  // Per group: the dequantised activations' sum, times -zero_point if the weights have no mins.
  float offsets[2];
};

struct IntegerTile {
  const ActivationBlock* x;  // [block][row]
  Streams weights;  // an unpacked chunk is contiguous, but keeps the stride for prefetching
  int64_t first_block;
  int blocks;
  float* acc;  // [row][32], aligned to 64 bytes
  bool accumulate;
};

using IntegerMicrokernel = void (*)(const IntegerTile&, Prefetch);

constexpr int kChunkBlocks = 12;  // unpacked, they fill about half of L1

// The portable ISA uses small tiles because large ones take minutes to compile. With a dot product
// instruction, the tile is the largest whose accumulators and operands fit the registers.
constexpr int kTileRows = kIsa == Isa::kPortable ? 3 : !kHasDot ? 6 : kRegisters == 32 ? 8 : 5;

// How many vectors of a panel one pass covers. Each also needs a register for its quants.
constexpr int vectors_per_pass(int rows) {
  if (kIsa == Isa::kPortable) return 1;
  if (kRegisters == 32) return std::min(4, tile_vectors(rows, kHasDot ? 16 : 12));
  return kHasDot ? tile_vectors(rows + 1, 14) : tile_vectors(rows, 12);
}

// Up to this many rows, each tile decodes the packed weights in registers.
constexpr int max_rows_without_unpacking(Format format) {
  const bool cheap = format == Format::kQ8_0 || format == Format::kQ4_0 || format == Format::kQ4K;
  return cheap ? 3 * kTileRows : std::min(4, kTileRows);
}

// The maximum over lanes of magnitudes compared as integers. NaN sorts highest, so it propagates to
// the scale.
template <int Distance = kLanes / 2>
UNPAD_INLINE I32 broadcast_amax(I32 x) {
  if constexpr (Distance > 0) {
    const I32 other = (I32)shuffle_xor<Distance>((F32)x);
    return broadcast_amax<Distance / 2>(x > other ? x : other);
  }
  return x;
}

// Quantises activations to int8. With weights of more than four bits, the int16 pair sums cannot
// overflow only if two adjacent activations add up to at most 128; kHeadroom scales for that. It
// costs about a third of a bit, and lets one instruction do twice the work of int16 operands. ISAs
// with a dot product leave the same headroom, so their results equal their base's bitwise.
template <bool kHeadroom, int kGroups>
void quantise_blocks(const float* x, int blocks, float offset_factor, ActivationBlock* to,
                     int stride) {
  constexpr int kBlockVectors = kBlock / kLanes;
  // Two loops: each has a long dependency chain, and short bodies let the CPU overlap iterations.
  for (int index = 0; index < blocks; ++index) {
    I32 amax{};
    UNPAD_UNROLL
    for (int v = 0; v < kBlockVectors; ++v) {
      const F32 values = load(x + index * kBlock + v * kLanes);
      F32 magnitude = abs(values);
      if (kHeadroom)
        magnitude = max(abs(values + shuffle_xor<1>(values)) * (127.0f / 128), magnitude);
      amax = amax > (I32)magnitude ? amax : (I32)magnitude;
    }
    to[index * stride].scale = ((F32)broadcast_amax(amax))[0] * (1.0f / 127);
  }
  for (int index = 0; index < blocks; ++index, x += kBlock, to += stride) {
    const float scale = to->scale, inverse = scale > 1e-30f ? 1 / scale : 0;
    U32 sums[kGroups] = {};
    UNPAD_UNROLL
    for (int v = 0; v < kBlockVectors; ++v) {
      const I32 quants = round_to_int(load(x + v * kLanes) * inverse);
      store_int8(to->quants + v * kLanes, quants);
      sums[v * kGroups / kBlockVectors] += (U32)quants;
    }
    for (int group = 0; group < kGroups; ++group)
      to->offsets[group] = reduce_sum(to_float((I32)sums[group])) * offset_factor * scale;
  }
}

// True if the accumulators and operands leave no registers to hold a block's packed bytes.
template <int kRows, int kVectors>
constexpr bool kReloadWeights =
    (kHasDot || kSignedQuants) && (kRows + 5) * kVectors + kRows * kSignedQuants > kRegisters - 5;

template <class Block, int kRows, int kVectors, class Prefetcher>
UNPAD_INLINE void accumulate_group(Block block, int group, int first, const ActivationBlock* x,
                                   F32* acc, Prefetcher& prefetcher) {
  constexpr int kGroupQuads = kQuads / Block::kGroups;
  // The empty asm statements hide values from the optimiser. Without this one, GCC spills the
  // broadcast activations to the stack to reuse them in the next pass.
  asm volatile("" : "+r"(x));
  acc += first;
  // Without this one, GCC spills accumulators to reuse them for the next block.
  if constexpr (kHasDot || kLanes < 8) asm volatile("" : "+r"(acc));
  I32 dots[kRows][kVectors];
  UNPAD_UNROLL
  for (int step = 0; step < kGroupQuads; ++step) {
    const int quad = group * kGroupQuads + step;
    // Forces a reload of the packed bytes for each quad.
    if constexpr (kReloadWeights<kRows, kVectors>) asm volatile("" : "+r"(block.block));
    prefetcher.advance(quad);
    U32 quants[kVectors];
    UNPAD_UNROLL
    for (int v = 0; v < kVectors; ++v) quants[v] = block.quants(quad, first + v);
    UNPAD_UNROLL
    for (int r = 0; r < kRows; ++r) {
      UNPAD_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        I32& dot = dots[r][v];
        if constexpr (Block::kFitsInt16) {
          const I16 pairs = madd_bytes(quants[v], splat_u32(x[r].quants + 4 * quad));
          dot = step ? (I32)((U16)dot + (U16)pairs) : (I32)pairs;
        } else {
          dot = dot_accumulate(step ? dot : zeros(), quants[v], x[r].quants, quad);
        }
        if constexpr (!kHasDot) keep_in_register(dot);
      }
    }
  }
  // When registers are short, apply the scales one vector at a time.
  constexpr int kRegistersNeeded = (kRows + 2 + 2 * Block::kHasMins) * kVectors + 4;
  constexpr int kScaledAtOnce = kHasDot && kRegistersNeeded > kRegisters ? 1 : kVectors;
  UNPAD_UNROLL
  for (int start = 0; start < kVectors; start += kScaledAtOnce) {
    if constexpr (kScaledAtOnce < kVectors) asm volatile("" : "+r"(x), "+r"(block.block));
    F32 scales[kVectors], mins[kVectors];
    UNPAD_UNROLL
    for (int v = start; v < start + kScaledAtOnce; ++v) {
      scales[v] = block.scales(group, first + v);
      if (Block::kHasMins) mins[v] = block.mins(group, first + v);
    }
    UNPAD_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const F32 scale = splat(x[r].scale), offset = splat(x[r].offsets[group]);
      UNPAD_UNROLL
      for (int v = start; v < start + kScaledAtOnce; ++v) {
        const F32 dot =
            to_float(Block::kFitsInt16 ? add_pairs_widening((I16)dots[r][v]) : dots[r][v]);
        F32& sum = acc[r * kPanelVectors + v];
        if constexpr (Block::kHasMins)
          sum = fma(dot * scale, scales[v], fma(offset, mins[v], sum));
        else if constexpr (Block::kSigned)
          sum = fma(dot * scale, scales[v], sum);
        else
          sum = fma(fma(dot, scale, offset), scales[v], sum);
      }
    }
  }
}

template <class Block, int kPasses>
using PrefetcherFor =
    std::conditional_t<Block::kPackedBytes == 0 || kIsa == Isa::kPortable, BurstPrefetcher,
                       InterleavedPrefetcher<Block::kPackedBytes, kPasses>>;

template <class Block, int kRows>
void integer_microkernel(const IntegerTile& tile, Prefetch prefetch) {
  constexpr int kVectors = vectors_per_pass(kRows), kAccumulators = kRows * kPanelVectors;
  constexpr bool kInRegisters = !kHasDot && kLanes == 16 && 2 * kAccumulators + 8 <= kRegisters;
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
      accumulate_group<Block, kRows, kVectors>(block, 0, first, x, acc, prefetcher);
      if constexpr (Block::kGroups == 2)
        accumulate_group<Block, kRows, kVectors>(block, 1, first, x, acc, prefetcher);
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

void quantise_row(Format weights, const float* x, int width, uint8_t* tile, int row, int rows) {
  const QuantLayout q = quant_layout(weights);
  const bool headroom = q.quant_bits() > 4;
  const auto quantise = q.groups == 2
                            ? (headroom ? quantise_blocks<true, 2> : quantise_blocks<false, 2>)
                            : (headroom ? quantise_blocks<true, 1> : quantise_blocks<false, 1>);
  quantise(x, width / kBlock, q.has_mins() ? 1 : -q.zero_point, (ActivationBlock*)tile + row, rows);
}

void unpack_blocks(const Matrix& matrix, int64_t first, int blocks, Streams chunk) {
  with_format(matrix.format, [&]<Format kFormat>() {
    for (int index = 0; index < blocks; ++index) {
      const PackedBlock<kFormat> packed(matrix.streams(), first + index);
      packed.prefetch_header(index);
      UnpackedOf<PackedBlock<kFormat>>(chunk, index).fill(packed);
    }
  });
}

IntegerMicrokernel select_microkernel(Format format, bool unpacked, int rows) {
  IntegerMicrokernel kernel = nullptr;
  with_format(format, [&]<Format kFormat>() {
    using Packed = PackedBlock<kFormat>;
    constexpr int kMaxPackedRows = std::min(max_rows_without_unpacking(kFormat), kTileRows);
    kernel = unpacked ? microkernel_for<UnpackedOf<Packed>, kTileRows>(rows)
                      : microkernel_for<Packed, kMaxPackedRows>(rows);
  });
  return kernel;
}

// Accumulators carry over between chunks, so the chunk size does not affect the result.
void integer_macrokernel(const MatmulTask& task) {
  const Tiling& tiling = task.tiling;
  const Format format = task.matrix.format;
  const int blocks = task.matrix.blocks(),
            superblock_blocks = quant_layout(format).superblock_blocks;
  const int tiles = task.end - task.first, first_row = tiling.start(task.first);
  const bool unpack = tiling.start(task.end) - first_row > max_rows_without_unpacking(format);
  const bool streaming = tiles == 1 && !unpack;
  const int chunk = streaming               ? blocks
                    : superblock_blocks > 1 ? superblock_blocks
                                            : Tiling(blocks, kChunkBlocks).size(0);
  float* const acc = (float*)task.scratch;
  const Streams unpacked{task.scratch + kAccumulatorBytes, task.matrix.stream_stride};
  const int max_tile_rows = tiling.size(task.first);
  const IntegerMicrokernel microkernels[] = {
      select_microkernel(format, unpack, max_tile_rows),
      select_microkernel(format, unpack, tiling.size(task.end - 1))};
  const Streams weights = unpack ? unpacked : task.matrix.streams();
  for (int block = 0; block < blocks; block += chunk) {
    const int count = std::min(chunk, blocks - block);
    const int64_t first = task.matrix.first_block(task.panel) + block;
    if (unpack) unpack_blocks(task.matrix, first, count, unpacked);
    // Each tile prefetches a part of the next chunk.
    Prefetch prefetch = split_prefetch(streaming ? task.matrix.position(first) + kPrefetchDistance
                                                 : task.matrix.position(first + chunk + kStreams),
                                       task.matrix.block_bytes(), tiles);
    for (int tile = task.first; tile < task.end;
         ++tile, prefetch.next += prefetch.bytes / kStreams * count) {
      const int rows = tiling.size(tile);
      const auto* x = (const ActivationBlock*)task.x(tile) + block * rows;
      float* const tile_acc = acc + (tiling.start(tile) - first_row) * kPanel;
      microkernels[rows < max_tile_rows](
          {x, weights, unpack ? 0 : first, count, tile_acc, block > 0}, prefetch);
      if (block + count == blocks) task.finish(tile, tile_acc);
    }
  }
}

}  // namespace

template <>
const MatmulKernel& integer_kernel<kIsa>() {
  static constexpr MatmulKernel kKernel{kTileRows, 512 << 10, quantise_row, integer_macrokernel};
  return kKernel;
}

}  // namespace unpad
