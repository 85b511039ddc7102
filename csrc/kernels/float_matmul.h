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

// The extra row reserves registers for the weights.
constexpr int float_tile_vectors(int rows) { return tile_vectors(rows + 1, kRegisters - 2); }
constexpr int tile_passes(int rows) { return kPanelVectors / float_tile_vectors(rows); }

// Weight loaders: at() returns one vector of channels for input 2 * pair + odd, as F32.
struct F32Weights {
  static constexpr int kBlockBytes = kBlock * kPanel * 4;
  static UNPAD_INLINE F32 at(const uint8_t* block, int64_t pair, int odd, int vector) {
    return load(block + ((2 * pair + odd) * kPanel + vector * kLanes) * 4);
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
  static UNPAD_INLINE F32 at(const uint8_t* block, int64_t pair, int odd, int vector) {
    const U32 pairs = load<U32>(block + (pair * kPanel + vector * kLanes) * 4);
    return (F32)(odd ? pairs & 0xffff0000 : pairs << 16);
  }
};

struct FloatTile {
  const float* x;  // [block][row][32]
  int64_t x_block_stride;
  const uint8_t* weights;
  int depth;   // K, in inputs
  float* acc;  // [row][32]
  bool accumulate;
  const uint8_t* second_prefetch = nullptr;  // optional: a stream that gets half of the prefetches
};

// Not inlined: the accumulators need every register. kStreaming is for a single-pass tile that
// prefetches the weights directly after those it is reading, as in decode.
template <class Weights, int kRows, bool kStreaming = false>
__attribute__((noinline)) void float_microkernel(const FloatTile& tile, Prefetch prefetch) {
  constexpr int kVectors = float_tile_vectors(kRows);
  // A burst of prefetches would stall, so each pair of inputs issues a few, in every pass.
  constexpr int kPrefetches = ceil_div(Weights::kBlockBytes * kVectors, kPanelVectors * 16 * 64);
  int64_t stride = ceil_div(prefetch.bytes * kVectors, kPanelVectors * 16 * kPrefetches);
  const uint8_t *ahead = prefetch.next, *other = tile.second_prefetch;
  if (!other) other = ahead + stride, stride *= 2;
  TwoPagePrefetcher<Weights::kBlockBytes / 16> stream(prefetch);
  float* const tile_acc = tile.acc;
  for (int first = 0; first < kPanelVectors; first += kVectors) {
    F32 acc[kRows][kVectors];
    UNPAD_UNROLL
    for (int r = 0; r < kRows; ++r) {
      UNPAD_UNROLL
      for (int v = 0; v < kVectors; ++v)
        acc[r][v] = tile.accumulate ? load(tile_acc + r * kPanel + (first + v) * kLanes) : F32{};
    }
    const float* x = tile.x;
    const uint8_t* block = tile.weights;
    const auto add_input = [&](int64_t pair, int odd) __attribute__((always_inline)) {
      F32 weights[kVectors];
      UNPAD_UNROLL
      for (int v = 0; v < kVectors; ++v) weights[v] = Weights::at(block, pair, odd, first + v);
      UNPAD_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const F32 activation = splat(x[r * kBlock + 2 * pair + odd]);
        UNPAD_UNROLL
        for (int v = 0; v < kVectors; ++v) acc[r][v] = fma(activation, weights[v], acc[r][v]);
      }
    };
    for (int remaining = tile.depth; remaining > 0; remaining -= kBlock) {
      const int inputs = std::min(remaining, kBlock);
      for (int64_t pair = 0; pair < inputs / 2; ++pair) {
        if constexpr (kStreaming) {
          UNPAD_UNROLL
          for (int step = 0; step < 8; ++step) stream.advance(step);
        } else {
          UNPAD_UNROLL
          for (int i = 0; i < kPrefetches; ++i) {
            __builtin_prefetch(ahead);
            ahead = std::exchange(other, ahead + stride);
          }
        }
        add_input(pair, 0), add_input(pair, 1);
      }
      if (inputs & 1) add_input(inputs / 2, 0);
      x += tile.x_block_stride, block += Weights::kBlockBytes;
    }
    UNPAD_UNROLL
    for (int r = 0; r < kRows; ++r) {
      UNPAD_UNROLL
      for (int v = 0; v < kVectors; ++v)
        store(tile_acc + r * kPanel + (first + v) * kLanes, acc[r][v]);
    }
  }
}

template <class Weights>
void float_microkernel(int rows, const FloatTile& tile, Prefetch prefetch) {
  with_constant<kFloatTileRows>(
      rows, [&](auto count) { float_microkernel<Weights, count()>(tile, prefetch); });
}

}  // namespace unpad::UNPAD_SIMD
