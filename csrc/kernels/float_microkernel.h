// The float GEMM microkernel, shared by projections and attention.
//
// A tile is up to kFloatTileRows rows of activations, packed as [block][row][32 inputs], times one
// panel of weights (matrix.h). Activations are broadcast and channels map to lanes, so the
// accumulators stay in registers and each output is summed in input order.
#pragma once

#include <algorithm>

#include "kernels/matrix.h"
#include "kernels/prefetch.h"
#include "simd/simd.h"

namespace unpad::UNPAD_SIMD {

constexpr int kPanelVectors = kPanel / kLanes;
constexpr int kFloatTileRows = kRegisters == 32 ? 12 : 6;

// How many vectors of a panel one pass covers, so that rows * vectors accumulators fit `registers`.
constexpr int tile_vectors(int rows, int registers) {
  int vectors = kPanelVectors;
  while (vectors > 1 && rows * vectors > registers) vectors /= 2;
  return vectors;
}

// On AVX2, three rows fit one pass if their activations stay in registers instead of the weights.
// That is common in decode, and two passes would have too few accumulators to hide FMA's latency.
constexpr bool holds_activations(int rows) { return rows == 3 && kLanes == 8; }

// The extra row reserves registers for the weights.
constexpr int float_tile_vectors(int rows) {
  return holds_activations(rows) ? kPanelVectors : tile_vectors(rows + 1, kRegisters - 2);
}
constexpr int tile_passes(int rows) { return kPanelVectors / float_tile_vectors(rows); }

// Inputs 2 * pair + odd of a vector of BF16 pairs, as F32.
UNPAD_INLINE F32 widen_bf16(U32 pairs, int odd) {
  return (F32)(odd ? and_constant<0xffff0000>(pairs) : pairs << 16);
}

// Weight loaders: at() returns one vector of channels for input 2 * pair + odd, as F32.
struct F32Weights {
  static constexpr int kBlockBytes = kBlock * kPanel * 4;
  static UNPAD_INLINE F32 at(const uint8_t* block, int64_t pair, int odd, int vector) {
    return load(block + ((2 * pair + odd) * kPanel + vector * kLanes) * 4);
  }
  // Stores a vector of a BF16 block in this format.
  static UNPAD_INLINE void store_pairs(uint8_t* block, int pair, int vector, U32 pairs) {
    store(block + (2 * pair * kPanel + vector * kLanes) * 4, widen_bf16(pairs, 0));
    store(block + ((2 * pair + 1) * kPanel + vector * kLanes) * 4, widen_bf16(pairs, 1));
  }
};
struct F16Weights {
  static constexpr int kBlockBytes = kBlock * kPanel * 2;
  static UNPAD_INLINE F32 at(const uint8_t* block, int64_t pair, int odd, int vector) {
    return load_half((const uint16_t*)block + (2 * pair + odd) * kPanel + vector * kLanes);
  }
};
struct Bf16Weights {
  static constexpr int kBlockBytes = kBlock * kPanel * 2;
  static UNPAD_INLINE U32 pairs_at(const uint8_t* block, int64_t pair, int vector) {
    return load<U32>(block + (pair * kPanel + vector * kLanes) * 4);
  }
  static UNPAD_INLINE F32 at(const uint8_t* block, int64_t pair, int odd, int vector) {
    return widen_bf16(pairs_at(block, pair, vector), odd);
  }
  static UNPAD_INLINE void store_pairs(uint8_t* block, int pair, int vector, U32 pairs) {
    store(block + (pair * kPanel + vector * kLanes) * 4, pairs);
  }
  // Adds both inputs of a pair, for weights that are already in registers.
  template <int kRows, int kVectors>
  static UNPAD_INLINE void add_pair(F32 (&acc)[kRows][kVectors], const U32* pairs, const float* x,
                                    int64_t pair) {
    UNPAD_UNROLL
    for (int odd = 0; odd < 2; ++odd) {
      F32 weights[kVectors];
      UNPAD_UNROLL
      for (int v = 0; v < kVectors; ++v) weights[v] = widen_bf16(pairs[v], odd);
      UNPAD_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const F32 activation = splat(x[r * kBlock + 2 * pair + odd]);
        UNPAD_UNROLL
        for (int v = 0; v < kVectors; ++v) fma_in_place(acc[r][v], activation, weights[v]);
      }
    }
  }
};

// Whether activations are pairs of bf16, for a dot product instruction (bf16_dot_matmul.cpp).
template <class Weights>
constexpr bool kIsPaired = requires { Weights::kPairedActivations; };

// The 32-bit words that one row of a block of activations takes.
template <class Weights>
constexpr int kRowWords = kIsPaired<Weights> ? kBlock / 2 : kBlock;

struct FloatTile {
  const float* x;  // [block][row][32]
  int64_t x_block_stride;
  const uint8_t* weights;
  int depth;   // K, in inputs
  float* acc;  // [row][32]
  bool accumulate;
  int64_t stream_stride;    // of striped weights
  int64_t prefetch_stride;  // from one prefetched stream to the next
};

// Adds input `input` of the activations, times input 2 * pair + odd of the weights at `from`.
template <class Weights, int kRows, int kVectors>
UNPAD_INLINE void add_input(F32 (&acc)[kRows][kVectors], const float* x, int64_t input,
                            const uint8_t* from, int64_t pair, int odd, int first_vector) {
  // The compiler loads each operand where it is first used, and keeps it until its last use.
  UNPAD_UNROLL
  for (int i = 0; i < kRows * kVectors; ++i) {
    const int r = holds_activations(kRows) ? i % kRows : i / kVectors;
    const int v = holds_activations(kRows) ? i / kRows : i % kVectors;
    fma_in_place(acc[r][v], splat(x[r * kBlock + input]),
                 Weights::at(from, pair, odd, first_vector + v));
  }
}

// How weights lie in memory, and what the microkernel prefetches meanwhile.
enum class Layout {
  kPaged,     // contiguous; prefetches two streams
  kStriped,   // whole blocks of a matrix (matrix.h); prefetches its streams
  kUnpacked,  // contiguous whole blocks; prefetches nothing
};

alignas(64) inline constexpr float kZeroTile[kFloatTileRows * kPanel]{};

// Not inlined: the accumulators need every register.
template <class Weights, int kRows, Layout kLayout>
__attribute__((noinline)) void float_microkernel(const FloatTile& tile, Prefetch prefetch) {
  constexpr int kVectors = float_tile_vectors(kRows), kPasses = kPanelVectors / kVectors;
  constexpr int kQuadSize = Weights::kBlockBytes / kQuads;
  // A burst of prefetches would stall, so each quad issues a few, in every pass.
  constexpr int kPrefetches = 2 * ceil_div(kQuadSize, 128 * kPasses);
  const int64_t step = ceil_div(prefetch.bytes, kPasses * kQuads * kPrefetches);
  const int64_t stream_stride = tile.stream_stride, prefetch_stride = tile.prefetch_stride;
  const uint8_t* ahead = prefetch.next;
  float* const tile_acc = tile.acc;
  for (int first = 0; first < kPanelVectors; first += kVectors) {
    F32 acc[kRows][kVectors];
    // Where paths join, here or past an empty loop, GCC copies the accumulators through the stack.
    const float* initial = tile.accumulate ? tile_acc + first * kLanes : kZeroTile;
    asm volatile("" : "+r"(initial));
    if (kLayout != Layout::kPaged && tile.depth <= 0) __builtin_unreachable();
    UNPAD_UNROLL
    for (int r = 0; r < kRows; ++r) {
      UNPAD_UNROLL
      for (int v = 0; v < kVectors; ++v) acc[r][v] = load(initial + r * kPanel + v * kLanes);
    }
    const float* x = tile.x;
    const uint8_t* block = tile.weights;
    // Pair `pair` of the activations times pair `at` of the weights, and half of a quad's
    // prefetches.
    const auto add_pair = [&](int64_t pair, const uint8_t* from, int64_t at,
                              const uint8_t* line) __attribute__((always_inline)) {
      UNPAD_UNROLL
      for (int i = 0; i < kPrefetches / 2 * (kLayout != Layout::kUnpacked); ++i)
        __builtin_prefetch(line + i * step);
      if constexpr (kIsPaired<Weights>) {
        U32 pairs[kVectors];
        UNPAD_UNROLL
        for (int v = 0; v < kVectors; ++v) pairs[v] = Weights::pairs_at(from, at, first + v);
        Weights::add_pair(acc, pairs, x, pair);
      } else {
        add_input<Weights>(acc, x, 2 * pair, from, at, 0, first);
        add_input<Weights>(acc, x, 2 * pair + 1, from, at, 1, first);
      }
    };
    for (int remaining = tile.depth; remaining > 0; remaining -= kBlock, x += tile.x_block_stride) {
      if constexpr (kLayout == Layout::kStriped) {
        for (int64_t pair = 0; pair < kBlock / 2; ahead += kPrefetches * step) {
          const uint8_t *from = block, *line = ahead;
          UNPAD_NO_UNROLL
          for (int stream = 0; stream < kStreams; ++stream, pair += 2) {
            add_pair(pair, from, 0, line);
            add_pair(pair + 1, from, 1, line + kPrefetches / 2 * step);
            from += stream_stride, line += prefetch_stride;
          }
          block += kQuadSize;
        }
      } else {
        const int inputs = kLayout == Layout::kPaged ? std::min(remaining, kBlock) : kBlock;
        UNPAD_NO_UNROLL
        for (int64_t pair = 0; pair < inputs / 4 * 2; pair += 2, ahead += kPrefetches / 2 * step) {
          add_pair(pair, block, pair, ahead);
          add_pair(pair + 1, block, pair + 1, ahead + prefetch_stride);
        }
        UNPAD_NO_UNROLL
        for (int i = inputs / 4 * 4; i < inputs; ++i)
          add_input<Weights>(acc, x, i, block, i / 2, i % 2, first);
        block += Weights::kBlockBytes;
      }
    }
    UNPAD_UNROLL
    for (int r = 0; r < kRows; ++r) {
      UNPAD_UNROLL
      for (int v = 0; v < kVectors; ++v)
        store(tile_acc + r * kPanel + (first + v) * kLanes, acc[r][v]);
    }
  }
}

template <class Weights, Layout kLayout = Layout::kPaged>
void float_microkernel(int rows, const FloatTile& tile, Prefetch prefetch) {
  with_constant<kFloatTileRows>(
      rows, [&](auto count) { float_microkernel<Weights, count(), kLayout>(tile, prefetch); });
}

}  // namespace unpad::UNPAD_SIMD
