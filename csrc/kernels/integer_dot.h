// The integer microkernel for CPUs that sum int8 products in int32: VNNI and Arm.
//
// A row of activations has a float scale, and each block of 32 a step, a power of two that costs no
// multiply. The block's integer sum starts from the bits of a float, the bias, whose last place is
// worth one step. Read as a float, it ends as the bias plus the step times the dot product.
#pragma once

#include <functional>

#include "kernels/float_microkernel.h"
#include "kernels/quantised_weights.h"

namespace unpad::UNPAD_SIMD {

// In steps. A dot product is below 2^20, so adding one leaves the exponent alone.
constexpr float kBias = 0x1.8p23f;
constexpr float kSmallestStep = 0x1p-40f;
constexpr float kSmallestMagnitude = 1e-23f;  // a smaller row counts as zeros

// A tile's blocks are followed by a float scale for each row.
struct ActivationBlock {
  int8_t quants[kBlock];
  float bias;
  // Per group: the bias less the zero point's term, or for weights with mins the activations' sum.
  float offsets[2];
};

// What a format's blocks are unpacked to.
template <Format kFormat>
using ChunkBlock = UnpackedOf<PackedBase<kFormat>>;

// With a dot product instruction, the largest tile whose sums and operands fit the registers. With
// 512 bits, one pass covers a panel, so the float accumulators stay in registers too.
constexpr int kTileRows = !kHasDot || kLanes == 16 ? 6 : kRegisters == 32 ? 8 : 5;

template <class Block, int kRows>
constexpr bool kAccumulatesInRegisters = kLanes == 16;

// How many vectors of a panel one pass covers. Each also needs a register for its quants.
constexpr int vectors_per_pass(int rows) {
  if (kRegisters == 32) return std::min(4, tile_vectors(rows, kHasDot ? 16 : 12));
  return tile_vectors(rows + 1, 14);
}

// Magnitudes are compared as integers. NaN sorts highest, so it propagates to the scale.
UNPAD_INLINE I32 larger(I32 a, I32 b) { return a > b ? a : b; }

UNPAD_INLINE I32 block_magnitudes(const float* x) {
  I32 amax = (I32)abs(load(x));
  UNPAD_UNROLL
  for (int i = kLanes; i < kBlock; i += kLanes) amax = larger(amax, (I32)abs(load(x + i)));
  return amax;
}

// Where input i of a row's block goes. With i8mm, rows 2n and 2n + 1 of a tile share the quants of
// their two blocks, taking turns every 8 inputs.
UNPAD_INLINE int8_t* quant_address(ActivationBlock* block, int i, int row, int rows) {
  if (!kHasMatrixDot || (row | 1) >= rows) return block->quants + i;
  return block[i / 16 - row % 2].quants + i / 8 % 2 * 16 + row % 2 * 8 + i % 8;
}

// Returns the row's scale. kLanes blocks share each horizontal reduction and each division.
template <int kGroups>
float quantise_blocks(const float* x, int blocks, int zero_point, ActivationBlock* to, int row,
                      int rows) {
  I32 magnitudes{};
  for (int index = 0; index < blocks; ++index)
    magnitudes = larger(magnitudes, block_magnitudes(x + index * kBlock));
  int32_t largest = 0;
  for (int lane = 0; lane < kLanes; ++lane) largest = std::max(largest, magnitudes[lane]);
  const float row_amax = load<float>(&largest);
  const float inverse = row_amax > kSmallestMagnitude ? 127 / row_amax : 0;
  for (int count; (count = std::min(blocks, kLanes)); blocks -= count, x += count * kBlock) {
    const F32 amax = (F32)reduce_each(larger, [&](int index) {
      return index < count ? block_magnitudes(x + index * kBlock) : I32{};
    });
    const F32 share = inverse ? max(splat(kSmallestStep), amax / row_amax) : splat(1);
    const F32 steps = (F32)(((U32)share + 0x7fffff) & 0x7f800000), factors = inverse / steps;
    const F32 biases = kBias * steps;
    F32 offsets[kGroups];
    UNPAD_UNROLL
    for (int group = 0; group < kGroups; ++group) {
      const U32 sums = reduce_each(std::plus<U32>(), [&](int index) {
        U32 sum{};
        if (index >= count) return sum;
        UNPAD_UNROLL
        for (int i = 0; i < kBlock / kGroups; i += kLanes) {
          const int input = group * kBlock / kGroups + i;
          const I32 quants = round_to_int(load(x + index * kBlock + input) * factors[index]);
          store_int8(quant_address(to + index * rows, input, row, rows), quants);
          sum += (U32)quants;
        }
        return sum;
      });
      const F32 sum = to_float((I32)sums) * steps;
      offsets[group] = zero_point ? biases - float(zero_point) * sum : sum;
    }
    for (int index = 0; index < count; ++index, to += rows) {
      to->bias = biases[index];
      for (int group = 0; group < kGroups; ++group) to->offsets[group] = offsets[group][index];
    }
  }
  return row_amax * (1.0f / 127);
}

inline void quantise_row(Format weights, const float* x, int width, uint8_t* tile, int row,
                         int rows) {
  const QuantLayout q = quant_layout(weights);
  const auto quantise = q.groups == 2 ? quantise_blocks<2> : quantise_blocks<1>;
  ActivationBlock* const blocks = (ActivationBlock*)tile;
  float* const scales = (float*)(blocks + width / kBlock * rows);
  scales[row] = quantise(x, width / kBlock, q.zero_point, blocks + row, row, rows);
}

// What a group's integer sums start from.
template <class Block>
UNPAD_INLINE float initial_sum(const ActivationBlock& x, int group) {
  return Block::kHasMins || Block::kSigned ? x.bias : x.offsets[group];
}

// True if the accumulators and operands leave no registers to hold a block's packed bytes.
template <int kRows, int kVectors>
constexpr bool kReloadWeights = (kRows + 5) * kVectors + kRows * kSignedQuants > kRegisters - 5;

// One group's dot products, summed a quad at a time.
template <class Block, int kRows, int kVectors, class Prefetcher>
UNPAD_INLINE void sum_quads(Block& block, int group, int first, const ActivationBlock* x,
                            F32 (&dots)[kRows][kVectors], Prefetcher& prefetcher) {
  constexpr int kGroupQuads = kQuads / Block::kGroups;
  I32 sums[kRows][kVectors];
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
        if (step == 0) sums[r][v] = (I32)splat(initial_sum<Block>(x[r], group));
        sums[r][v] = dot_accumulate(sums[r][v], quants[v], x[r].quants, quad);
        if constexpr (!kHasDot || kLanes == 16) keep_in_register(sums[r][v]);
      }
    }
  }
  asm volatile("" : "+r"(x));  // the biases are read again, since no registers are left for them
  UNPAD_UNROLL
  for (int i = 0; i < kRows * kVectors; ++i)
    dots[i / kVectors][i % kVectors] = (F32)sums[i / kVectors][i % kVectors] - x[i / kVectors].bias;
}

#ifdef UNPAD_TARGET_NEON_I8MM
// The same sums with smmla, which multiplies 2 rows by 2 channels over 8 inputs. An odd last row is
// paired with itself.
template <class Block, int kRows, int kVectors, class Prefetcher>
UNPAD_INLINE void sum_quad_pairs(Block& block, int group, int first, const ActivationBlock* x,
                                 F32 (&dots)[kRows][kVectors], Prefetcher& prefetcher) {
  constexpr int kSteps = kQuads / 2 / Block::kGroups, kPairs = (kRows + 1) / 2;
  I32 squares[kPairs][2 * kVectors];
  // A value of each row of a pair, where its square has that row's sums.
  const auto by_row = [&](int pair, const auto& value) __attribute__((always_inline)) {
    const float32x2_t both = {value(x[2 * pair]), value(x[std::min(2 * pair + 1, kRows - 1)])};
    return __builtin_shufflevector(both, both, 0, 0, 1, 1);
  };
  UNPAD_UNROLL
  for (int step = 0; step < kSteps; ++step) {
    const int at = group * kSteps + step;
    asm volatile("" : "+r"(block.block));
    prefetcher.advance(2 * at), prefetcher.advance(2 * at + 1);
    U32 channels[2 * kVectors];
    UNPAD_UNROLL
    for (int i = 0; i < 2 * kVectors; ++i)
      channels[i] = block.channel_pair(at, first + i / 2, i % 2);
    UNPAD_UNROLL
    for (int pair = 0; pair < kPairs; ++pair) {
      const U32 rows = 2 * pair + 1 < kRows
                           ? load<U32>(x[2 * pair + at / 2].quants + at % 2 * 16)
                           : (U32)vdupq_n_u64(load<uint64_t>(x[2 * pair].quants + 8 * at));
      const I32 initial = (I32)by_row(
          pair, [&](const ActivationBlock& row) { return initial_sum<Block>(row, group); });
      UNPAD_UNROLL
      for (int i = 0; i < 2 * kVectors; ++i)
        squares[pair][i] = smmla(step ? squares[pair][i] : initial, rows, channels[i]);
    }
  }
  UNPAD_UNROLL
  for (int r = 0; r < kRows; ++r) {
    UNPAD_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const F32 biases = by_row(r / 2, [](const ActivationBlock& row) { return row.bias; });
      const F32 low = (F32)squares[r / 2][2 * v] - biases,
                high = (F32)squares[r / 2][2 * v + 1] - biases;
      dots[r][v] = r % 2 ? __builtin_shufflevector(low, high, 2, 3, 6, 7)
                         : __builtin_shufflevector(low, high, 0, 1, 4, 5);
    }
  }
}
#endif

// Adds a block of weights times a block of activations to vectors [first, +kVectors) of each row.
template <class Block, int kRows, int kVectors, class Prefetcher>
UNPAD_INLINE void accumulate_block(Block block, int first, const ActivationBlock* x, F32* acc,
                                   Prefetcher& prefetcher) {
  constexpr bool kInRegisters = kAccumulatesInRegisters<Block, kRows>;
  acc += first;
  UNPAD_UNROLL
  for (int group = 0; group < Block::kGroups; ++group) {
    // The empty asm statements hide values from the optimiser. Without this one, GCC spills the
    // broadcast activations and the accumulators to reuse them later.
    asm volatile("" : "+r"(x));
    if constexpr (!kInRegisters) asm volatile("" : "+r"(acc));
    F32 dots[kRows][kVectors];
    if constexpr (kHasMatrixDot && (kRows > 1 || Block::kPackedBytes == 0))
      sum_quad_pairs(block, group, first, x, dots, prefetcher);
    else
      sum_quads(block, group, first, x, dots, prefetcher);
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
        const F32 offset = splat(x[r].offsets[group]);
        UNPAD_UNROLL
        for (int v = start; v < start + kScaledAtOnce; ++v) {
          F32& sum = acc[r * kPanelVectors + v];
          if constexpr (kInRegisters) {
            if (Block::kHasMins) fma_in_place(sum, offset, mins[v]);
            fma_in_place(sum, dots[r][v], scales[v]);
          } else {
            sum = fma(dots[r][v], scales[v], Block::kHasMins ? fma(offset, mins[v], sum) : sum);
          }
        }
      }
    }
  }
}

}  // namespace unpad::UNPAD_SIMD
