// The float product at the heart of matrix products and attention: a few rows of broadcast
// activations against 32 channels that lie across lanes, summed in order of input.
#pragma once

#include <algorithm>

#include "kernels/matrix.h"
#include "kernels/prefetch.h"
#include "simd/simd.h"

namespace unpad::UNPAD_SIMD {

constexpr int kStripVectors = kStrip / kLanes;
constexpr int kFloatTileRows = kRegisters == 32 ? 12 : 6;

// The widest part of a strip whose sums fit in `registers`, for this many rows.
constexpr int tile_vectors(int rows, int registers) {
  int vectors = kStripVectors;
  while (vectors > 1 && rows * vectors > registers) vectors /= 2;
  return vectors;
}

// A row's worth of registers holds weights.
constexpr int float_tile_vectors(int rows) { return tile_vectors(rows + 1, kRegisters - 2); }
constexpr int tile_passes(int rows) { return kStripVectors / float_tile_vectors(rows); }

// Readers of the weights of input 2 * pair + odd, for the channels of one vector.
struct F32Weights {
  static constexpr int kBlockBytes = kBlock * kStrip * 4;
  static UNPAD_INLINE F32 at(const uint8_t* block, int64_t pair, int odd, int vector) {
    return load(block + ((2 * pair + odd) * kStrip + vector * kLanes) * 4);
  }
};
struct F16Weights {
  static constexpr int kBlockBytes = kBlock * kStrip * 2;
  static UNPAD_INLINE F32 at(const uint8_t* block, int64_t pair, int odd, int vector) {
    return load_half((const uint16_t*)block + (2 * pair + odd) * kStrip + vector * kLanes);
  }
};
struct Bf16Weights {
  static constexpr int kBlockBytes = kBlock * kStrip * 2;
  static UNPAD_INLINE F32 at(const uint8_t* block, int64_t pair, int odd, int vector) {
    const U32 pairs = load<U32>(block + (pair * kStrip + vector * kLanes) * 4);
    return (F32)(odd ? pairs & 0xffff0000 : pairs << 16);
  }
};

struct FloatTile {
  const float* x;  // [block][row][32]
  int64_t x_block_stride;
  const uint8_t* weights;
  int depth;    // inputs
  float* sums;  // [row][32]
  bool accumulate;
  const uint8_t* also_fetched = nullptr;  // a second stream, which takes half of the prefetching
};

// Not inlined: the sums need every register.
// kStreams is for a single pass that fetches the very weights that follow its own.
template <class Weights, int kRows, bool kStreams = false>
__attribute__((noinline)) void multiply_floats(const FloatTile& tile, Prefetch prefetch) {
  constexpr int kVectors = float_tile_vectors(kRows);
  // A burst of prefetches would stall, so they go a few to each pair of inputs, in every pass.
  constexpr int kPrefetches = ceil_div(Weights::kBlockBytes * kVectors, kStripVectors * 16 * 64);
  int64_t hop = ceil_div(prefetch.bytes * kVectors, kStripVectors * 16 * kPrefetches);
  const uint8_t *ahead = prefetch.next, *other = tile.also_fetched;
  if (!other) other = ahead + hop, hop *= 2;
  FetchFromTwoPages<Weights::kBlockBytes / 16> stream(prefetch);
  float* const stored = tile.sums;
  for (int first = 0; first < kStripVectors; first += kVectors) {
    F32 sums[kRows][kVectors];
    UNPAD_UNROLL
    for (int r = 0; r < kRows; ++r) {
      UNPAD_UNROLL
      for (int v = 0; v < kVectors; ++v)
        sums[r][v] = tile.accumulate ? load(stored + r * kStrip + (first + v) * kLanes) : F32{};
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
        for (int v = 0; v < kVectors; ++v) sums[r][v] = fma(activation, weights[v], sums[r][v]);
      }
    };
    for (int left = tile.depth; left > 0; left -= kBlock) {
      const int inputs = std::min(left, kBlock);
      for (int64_t pair = 0; pair < inputs / 2; ++pair) {
        if constexpr (kStreams) {
          UNPAD_UNROLL
          for (int step = 0; step < 8; ++step) stream.advance(step);
        } else {
          UNPAD_UNROLL
          for (int i = 0; i < kPrefetches; ++i) {
            __builtin_prefetch(ahead);
            ahead = std::exchange(other, ahead + hop);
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
        store(stored + r * kStrip + (first + v) * kLanes, sums[r][v]);
    }
  }
}

template <class Weights>
void multiply_floats(int rows, const FloatTile& tile, Prefetch prefetch) {
  with_constant<kFloatTileRows>(
      rows, [&](auto count) { multiply_floats<Weights, count()>(tile, prefetch); });
}

}  // namespace unpad::UNPAD_SIMD
