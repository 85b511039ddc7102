// The matmul kernel for INT8 weights (matrix.h) on AVX2 without VNNI.
//
// As in integer_int16.h, each channel has two int16 lanes, and each lane of a block has an integer
// sub-scale. But here a lane sums all 16 of its products before it is widened, since the norms of
// its weights and of its activations are both bounded (Cauchy-Schwarz). And since a channel has one
// scale, a whole row is summed in int32. A block takes 18 vector instructions, where Q8_0 takes 21.
#ifdef UNPAD_TARGET_AVX2

#include "kernels/float_microkernel.h"
#include "kernels/matmul.h"
#include "kernels/quantised_weights.h"

namespace unpad {
using namespace simd;

namespace {

using Block = PackedBlock<Format::kQ8_0>;

// A tile's blocks are followed by a float scale for each row.
struct ActivationBlock {
  int8_t quants[kBlock];
  int16_t sub_scales[2];
  int16_t corrections[2];  // each lane's sum of quants, times -128, modulo 2^16
};

constexpr int kTileRows = 6;
// Rounding may add a half to each of a lane's 16 activations, and so 2 to their norm.
constexpr float kMaxNorm = INT16_MAX / kInt8MaxNorm - 2;

// Combines the even and the odd elements of each of four vectors.
template <class Combine>
UNPAD_INLINE F32 reduce_by_lane(const F32 (&x)[4], Combine combine) {
  const auto two = [&](F32 a, F32 b) {
    return combine(__builtin_shufflevector(a, b, 0, 1, 8, 9, 4, 5, 12, 13),
                   __builtin_shufflevector(a, b, 2, 3, 10, 11, 6, 7, 14, 15));
  };
  const F32 low = two(x[0], x[1]), high = two(x[2], x[3]);
  return combine(__builtin_shufflevector(low, high, 0, 1, 2, 3, 8, 9, 10, 11),
                 __builtin_shufflevector(low, high, 4, 5, 6, 7, 12, 13, 14, 15));
}

// For both lanes of up to four blocks, the smallest quantisation step at which nothing overflows.
UNPAD_INLINE F32 smallest_steps(const float* x, int blocks) {
  F32 squares[4]{}, pairs[4]{};
  UNPAD_UNROLL
  for (int block = 0; block < 4; ++block) {
    if (block >= blocks) break;
    UNPAD_UNROLL
    for (int half = 0; half < 2; ++half, x += 2 * kLanes) {
      const F32 a = load(x), b = load(x + kLanes);
      const F32 even = __builtin_shufflevector(a, b, 0, 2, 8, 10, 4, 6, 12, 14);
      const F32 odd = __builtin_shufflevector(a, b, 1, 3, 9, 11, 5, 7, 13, 15);
      squares[block] = fma(odd, odd, half ? fma(even, even, squares[block]) : even * even);
      const F32 pair = abs(even) + abs(odd);
      pairs[block] = half ? max(pair, pairs[block]) : pair;
    }
  }
  const F32 norms = _mm256_sqrt_ps(reduce_by_lane(squares, [](F32 a, F32 b) { return a + b; }));
  // madd_bytes saturates if two neighbours add up to more than 128. NaN is kept.
  const F32 peaks = reduce_by_lane(pairs, [](F32 a, F32 b) { return max(a, b); });
  return max(peaks * (1.0f / 127), norms * (1 / kMaxNorm));
}

// `factors` has the reciprocal of each lane's step.
UNPAD_INLINE void quantise_block(const float* x, const float* factors, ActivationBlock& to) {
  const F32 factor = _mm256_permute_ps((F32)_mm256_set1_pd(load<double>(factors)), 0x50);
  const auto rounded = [&](int i) { return (__m256i)round_to_int(load(x + i * kLanes) * factor); };
  const __m256i bytes = _mm256_packs_epi16(_mm256_packs_epi32(rounded(0), rounded(1)),
                                           _mm256_packs_epi32(rounded(2), rounded(3)));
  store(to.quants, __builtin_shufflevector((U32)bytes, (U32)bytes, 0, 4, 1, 5, 2, 6, 3, 7));
  const __m256i all = (__m256i)madd_bytes(U32{} + 0x80808080, (U32)bytes);
  __m128i sums = _mm_add_epi16(_mm256_castsi256_si128(all), _mm256_extracti128_si256(all, 1));
  sums = _mm_add_epi16(sums, _mm_shuffle_epi32(sums, 0x4e));
  sums = _mm_add_epi16(sums, _mm_shuffle_epi32(sums, 0xb1));
  store(to.corrections, _mm_cvtsi128_si32(_mm_sub_epi16(_mm_setzero_si128(), sums)));
}

void quantise_row(Format, const float* x, int width, uint8_t* tile, int row, int rows) {
  const int blocks = width / kBlock;
  float factors[2 * kInt8MaxInputs / kBlock];
  int16_t sub_scales[2 * kInt8MaxInputs / kBlock];
  F32 total{}, largest{};
  for (int block = 0; block < blocks; block += 4) {
    const F32 steps = smallest_steps(x + block * kBlock, blocks - block);
    store(factors + 2 * block, steps);
    total += steps, largest = max(steps, largest);
  }
  // Each sub-scale fits int16, and together, rounded up, they keep the row's sums within int32.
  const float scale = max(broadcast_max(largest) * (1.0f / 32000),
                          broadcast_sum(total) / (65000.0f - 2 * blocks))[0];
  const float inverse = scale > 1e-18f ? 1 / scale : 0;  // smaller values' squares may underflow
  for (int i = 0; i < 2 * blocks; i += kLanes) {
    const F32 rounded_up = max(_mm256_ceil_ps(load(factors + i) * inverse), splat(1));
    store_int16(sub_scales + i, round_to_int(rounded_up));
    store(factors + i, inverse / rounded_up);
  }
  ActivationBlock* const first = (ActivationBlock*)tile;
  for (int block = 0; block < blocks; ++block) {
    ActivationBlock& to = first[block * rows + row];
    quantise_block(x + block * kBlock, factors + 2 * block, to);
    store(to.sub_scales, load<uint32_t>(sub_scales + 2 * block));
  }
  ((float*)(first + blocks * rows))[row] = scale;
}

// Multiplies a tile of rows by a whole panel, into `acc` as [row][32 channels].
template <int kRows, bool kStreaming>
__attribute__((noinline)) void int8_microkernel(const ActivationBlock* x, Streams weights,
                                                int64_t first_block, int blocks, Prefetch prefetch,
                                                void* acc) {
  constexpr int kVectors = kRows <= 2 ? 4 : 2, kPasses = kPanelVectors / kVectors;
  U32* sums = (U32*)acc;
  U32 zero{};
  keep_in_register(zero);  // or else GCC calls memset
  UNPAD_UNROLL
  for (int i = 0; i < kRows * kPanelVectors; ++i) sums[i] = zero;
  std::conditional_t<kStreaming, InterleavedPrefetcher<Block::kPackedBytes, kPasses>, NoPrefetcher>
      prefetcher(prefetch, weights.stride);
  for (int64_t index = first_block; index < first_block + blocks; ++index, x += kRows) {
    prefetcher.start_block();
    const Block block(weights, index);
    UNPAD_UNROLL
    for (int first = 0; first < kPanelVectors; first += kVectors) {
      // Otherwise GCC spills the broadcast activations to the stack, to reuse them in the next
      // pass.
      asm volatile("" : "+r"(x), "+r"(sums));
      U16 dots[kRows][kVectors];
      UNPAD_UNROLL
      for (int quad = 0; quad < kQuads; ++quad) {
        prefetcher.advance(quad);
        U32 quants[kVectors];
        UNPAD_UNROLL
        for (int v = 0; v < kVectors; ++v) quants[v] = block.quants(quad, first + v);
        UNPAD_UNROLL
        for (int r = 0; r < kRows; ++r) {
          U16 products[kVectors];
          UNPAD_UNROLL
          for (int v = 0; v < kVectors; ++v) {
            if (quad == 0) dots[r][v] = (U16)splat_u32(x[r].corrections);
            products[v] = (U16)madd_bytes(quants[v], splat_u32(x[r].quants + 4 * quad));
            keep_in_register(products[v]);
          }
          UNPAD_UNROLL
          for (int v = 0; v < kVectors; ++v) {
            dots[r][v] += products[v];  // it may wrap around on the way
            keep_in_register(dots[r][v]);
          }
        }
      }
      UNPAD_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const U32 sub_scales = splat_u32(x[r].sub_scales);
        UNPAD_UNROLL
        for (int v = 0; v < kVectors; ++v)
          sums[r * kPanelVectors + first + v] += (U32)madd_words((U32)dots[r][v], sub_scales);
      }
    }
  }
  UNPAD_UNROLL
  for (int v = 0; v < kPanelVectors; ++v) {
    const F32 scales = Block(weights, first_block).scales(0, v);
    UNPAD_UNROLL
    for (int r = 0; r < kRows; ++r) {
      U32* const sum = sums + r * kPanelVectors + v;
      store(sum, to_float((I32)*sum) * scales * ((const float*)x)[r]);
    }
  }
}

// A panel is read from L2 as fast as it is multiplied, so it is not split into chunks for L1.
void int8_macrokernel(const MatmulTask& task) {
  const Matrix& matrix = task.matrix;
  const int blocks = matrix.blocks(), tiles = task.end - task.first;
  const int64_t first = matrix.first_block(task.panel);
  // Each of several tiles prefetches a part of the next panel.
  Prefetch prefetch =
      split_prefetch(tiles == 1 ? stream_position(matrix, first) + kPrefetchDistance
                                : stream_position(matrix, first + blocks + kStreams),
                     matrix.block_bytes(), tiles);
  const int tile_bytes = prefetch.bytes / kStreams * blocks;  // of each stream
  for (int tile = task.first; tile < task.end; ++tile) {
    // A tile's part is less than a cache line for each block, so it is not spread over the blocks.
    for (int offset = 0; tiles > 1 && offset < tile_bytes; offset += 64) {
      for (int stream = 0; stream < kStreams; ++stream)
        __builtin_prefetch(prefetch.next + offset + stream * matrix.stream_stride, 0, 2);
    }
    with_constant<kTileRows>(task.tiling.size(tile), [&](auto rows) {
      const auto kernel =
          tiles == 1 ? int8_microkernel<rows(), true> : int8_microkernel<rows(), false>;
      kernel((const ActivationBlock*)task.x(tile), streams_of(matrix), first, blocks, prefetch,
             task.scratch);
    });
    task.finish(tile, (const float*)task.scratch);
    prefetch.next += tile_bytes;
  }
}

}  // namespace

template <>
const MatmulKernel& int8_kernel<kIsa>() {
  static constexpr MatmulKernel kKernel{kTileRows, 256 << 10, quantise_row, int8_macrokernel};
  return kKernel;
}

}  // namespace unpad

#endif
