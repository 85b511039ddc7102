// The quantised product: unsigned weight bytes times broadcast int8 activations, summed exactly
// within each block of 32 inputs and scaled into a float sum in order of block.
#pragma once

#include "kernels/float_tile.h"

namespace unpad::UNPAD_SIMD {

constexpr int kIntegerTileRows = 6;
constexpr int kQuads = kBlock / 4;
constexpr int kQuadBytes = kStrip * 4;
constexpr int kScaleBytes = kStrip * 2;

struct QuantisedBlock {
  int8_t levels[kBlock];
  float scale;
  float offset;  // undoes the weights' zero point
};

// Readers of four inputs' weights, for the channels of one vector. kNarrow says that a whole
// block's products fit 16 bits, and so are widened once instead of eight times.
struct HalfScales {
  static UNPAD_INLINE F32 scales(const uint8_t* block, int vector) {
    return load_half((const uint16_t*)block + vector * kLanes);
  }
};
template <bool Narrow>
struct ByteWeights : HalfScales {
  static constexpr bool kNarrow = Narrow;
  static constexpr int kBlockBytes = kScaleBytes + kQuads * kQuadBytes;
  static UNPAD_INLINE U32 at(const uint8_t* block, int quad, int vector) {
    return load<U32>(block + kScaleBytes + quad * kQuadBytes + vector * sizeof(U32));
  }
};
struct NibbleWeights : HalfScales {
  static constexpr bool kNarrow = true;
  static constexpr int kBlockBytes = kScaleBytes + kQuads / 2 * kQuadBytes;
  static UNPAD_INLINE U32 at(const uint8_t* block, int quad, int vector) {
    const U32 both = load<U32>(block + kScaleBytes + quad % 4 * kQuadBytes + vector * sizeof(U32));
    return (quad < 4 ? both : both >> 4) & 0x0f0f0f0f;
  }
};

// The bits of a magnitude order as integers do, with NaN on top, so a NaN reaches the scale.
template <int Distance = kLanes / 2>
UNPAD_INLINE I32 spread_largest(I32 x) {
  if constexpr (Distance > 0) {
    const I32 other = (I32)exchange<Distance>((F32)x);
    return spread_largest<Distance / 2>(x > other ? x : other);
  }
  return x;
}

// Against full-range weights (up to 255), two adjacent products fit 16 bits only if the two
// activations sum to at most 128. Leaving that headroom costs about a third of a bit, and lets
// one instruction do twice the work that 16-bit operands would.
template <bool kPairHeadroom>
UNPAD_INLINE void quantise_activations(const F32 (&x)[kBlock / kLanes], int zero_point,
                                       QuantisedBlock& block) {
  I32 largest{};
  for (F32 part : x) {
    F32 magnitude = abs(part);
    if (kPairHeadroom) magnitude = max(abs(part + exchange<1>(part)) * (127.0f / 128), magnitude);
    largest = largest > (I32)magnitude ? largest : (I32)magnitude;
  }
  const float scale = ((F32)spread_largest(largest))[0] * (1.0f / 127);
  const float inverse = scale > 1e-30f ? 1 / scale : 0;
  I32 sum{};
  for (int part = 0; part < kBlock / kLanes; ++part) {
    const I32 levels = round_to_int(x[part] * inverse);
    store_int8(block.levels + part * kLanes, levels);
    sum = (I32)((U32)sum + (U32)levels);
  }
  block.scale = scale;
  block.offset = reduce_sum(to_float(sum)) * -zero_point * scale;
}

// x is [block][row], and sums is [row][32].
template <class Weights, int kRows>
void multiply_integers(const QuantisedBlock* x, const uint8_t* weights, int blocks, float* out,
                       Prefetch prefetch) {
  constexpr int kVectors = tile_vectors(kRows, Weights::kNarrow || kRegisters > 16 ? 12 : 10);
  std::fill_n(out, kRows * kStrip, 0.0f);
  for (int index = 0; index < blocks; ++index, x += kRows, weights += Weights::kBlockBytes) {
    prefetch.advance();
    for (int first = 0; first < kStripVectors; first += kVectors) {
      U32 dots[kRows][kVectors];
      UNPAD_UNROLL
      for (int quad = 0; quad < kQuads; ++quad) {
        U32 bytes[kVectors];
        UNPAD_UNROLL
        for (int v = 0; v < kVectors; ++v) bytes[v] = Weights::at(weights, quad, first + v);
        UNPAD_UNROLL
        for (int r = 0; r < kRows; ++r) {
          const U32 activations = splat_word(x[r].levels + 4 * quad);
          UNPAD_UNROLL
          for (int v = 0; v < kVectors; ++v) {
            const I16 pairs = multiply_byte_pairs(bytes[v], activations);
            U32& dot = dots[r][v];
            if constexpr (Weights::kNarrow)
              dot = quad ? (U32)((U16)dot + (U16)pairs) : (U32)pairs;
            else
              dot = quad ? dot + (U32)widen_pairs(pairs) : (U32)widen_pairs(pairs);
            pin(dot);
          }
        }
      }
      F32 scales[kVectors];
      UNPAD_UNROLL
      for (int v = 0; v < kVectors; ++v) scales[v] = Weights::scales(weights, first + v);
      UNPAD_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const F32 scale = splat(x[r].scale), offset = splat(x[r].offset);
        UNPAD_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          const I32 dot = Weights::kNarrow ? widen_pairs((I16)dots[r][v]) : (I32)dots[r][v];
          float* sum = out + r * kStrip + (first + v) * kLanes;
          store(sum, fma(fma(to_float(dot), scale, offset), scales[v], load(sum)));
        }
      }
    }
  }
}

template <class Weights>
void multiply_integers(int rows, const QuantisedBlock* x, const uint8_t* weights, int blocks,
                       float* out, Prefetch prefetch) {
  with_constant<kIntegerTileRows>(rows, [&](auto count) {
    multiply_integers<Weights, count()>(x, weights, blocks, out, prefetch);
  });
}

// Spreads a strip of narrow weights into bytes, once, for many tiles of rows to use.
template <class Weights>
void unpack_strip(const uint8_t* from, int blocks, uint8_t* to) {
  for (int index = 0; index < blocks; ++index) {
    std::memcpy(to, from, kScaleBytes);
    UNPAD_UNROLL
    for (int quad = 0; quad < kQuads; ++quad) {
      for (int v = 0; v < kStripVectors; ++v)
        store(to + kScaleBytes + quad * kQuadBytes + v * sizeof(U32), Weights::at(from, quad, v));
    }
    from += Weights::kBlockBytes, to += ByteWeights<true>::kBlockBytes;
  }
}

}  // namespace unpad::UNPAD_SIMD
