// The integer microkernel for CPUs with no int8 dot product: x86 without VNNI, and portable.
//
// madd_bytes leaves two int16 lanes for each channel: one for the first two inputs of each quad,
// and one for the last two. Widening them takes a second multiply, so each lane first sums a span
// of 4 or 8 quads, and the activations are scaled so that no weights can overflow it.
//
// The widening multiply applies an integer sub-scale to each lane for free. So a row has a single
// float scale, and every 8 or 16 activations have a sub-scale of their own. Grid types with two
// groups give each lane one of them, so that the same multiply applies the weights' sub-scales too.
#pragma once

#include "kernels/float_microkernel.h"
#include "kernels/quantised_weights.h"

namespace unpad::UNPAD_SIMD {

// A tile's blocks are followed by a float scale for each row.
struct ActivationBlock {
  int8_t quants[kBlock];
  int16_t sub_scales[2][2];  // [span][lane]
  union {
    int16_t corrections[2][2];  // each lane's sum of quants, times -zero_point, modulo 2^16
    float sums[2];              // for weights with mins: each span's sum of sub-scaled quants
  };
};

constexpr bool has_lane_groups(Format format) {
  return quant_layout(format).coding == Coding::kGrid && quant_layout(format).groups == 2;
}

// What a format's blocks are unpacked to.
template <Format kFormat>
using ChunkBlock =
    std::conditional_t<has_lane_groups(kFormat), UnpackedBlock<1, false, false, 1, true>,
                       UnpackedOf<PackedBase<kFormat>>>;

// Four lanes of at most 2^15 times this still fit int32. With lane groups, its product with a
// weight's sub-scale, at most 31, fits int16.
constexpr int max_sub_scale(Format format) { return has_lane_groups(format) ? 1 << 10 : 1 << 14; }

// A block's activations in the order of its unpacked weights.
template <Format kFormat>
UNPAD_INLINE const float* in_lane_order(const float* x, float (&reordered)[kBlock]) {
  if constexpr (!has_lane_groups(kFormat)) return x;
  UNPAD_UNROLL
  for (int i = 0; i < kBlock; i += kLanes) {
    F32 vector;
    UNPAD_UNROLL
    for (int lane = 0; lane < kLanes; ++lane) vector[lane] = x[lane_groups_input(i + lane)];
    store(reordered + i, vector);
  }
  return reordered;
}

// The portable ISA uses small tiles because large ones take minutes to compile.
constexpr int kTileRows = kIsa == Isa::kPortable ? 3 : 6;

template <class Block, int kRows>
constexpr bool kAccumulatesInRegisters =
    kLanes == 16 && (Block::kSpans + 1) * kRows * kPanelVectors + 8 <= kRegisters;

// How many vectors of a panel one pass covers.
constexpr int vectors_per_pass(int rows) {
  return kIsa == Isa::kPortable ? 1 : tile_vectors(rows, 12);
}

typedef float Quad __attribute__((vector_size(16)));
typedef int32_t IntQuad __attribute__((vector_size(16)));

// The maximum of magnitudes, compared as integers. NaN sorts highest, so it reaches the scale.
constexpr auto larger = [](auto a, auto b) __attribute__((always_inline)) {
  using Bits = decltype(a < b);
  return (decltype(a))((Bits)a > (Bits)b ? (Bits)a : (Bits)b);
};
constexpr auto added = [](auto a, auto b) __attribute__((always_inline)) { return a + b; };

// Combines the elements that share an int16 lane. The result is {first, first, second, second}.
template <class Result, class Vector, class Combine>
UNPAD_INLINE Result reduce_by_lane(Vector x, Combine combine) {
  Result quads[kLanes / 4];
  std::memcpy(quads, &x, sizeof x);
  UNPAD_UNROLL
  for (int i = 1; i < kLanes / 4; ++i) quads[0] = combine(quads[0], quads[i]);
  return combine(quads[0], __builtin_shufflevector(quads[0], quads[0], 1, 0, 3, 2));
}

// The smallest quantisation step of each lane of a span with which nothing overflows.
template <Format kFormat>
UNPAD_INLINE Quad smallest_steps(const float* x) {
  constexpr QuantLayout q = quant_layout(kFormat);
  constexpr int kInputs = kBlock / ChunkBlock<kFormat>::kSpans;
  constexpr int kLargestWeight =
      q.has_mins() ? (1 << (q.low_bits + q.high_bits)) - 1 : q.zero_point;
  // The limit on a lane's sum of magnitudes. Rounding may add a half to each of them.
  constexpr int kMaxTotal = INT16_MAX / kLargestWeight - kInputs / 4;
  constexpr bool kCanOverflow = kLargestWeight * 127 * kInputs / 2 > INT16_MAX;
  F32 peak{}, total{};
  UNPAD_UNROLL
  for (int i = 0; i < kInputs; i += kLanes) {
    F32 magnitude = abs(load(x + i));
    total = i ? total + magnitude : magnitude;
    // madd_bytes saturates if two activations beside 8-bit weights add up to more than 128.
    if constexpr (q.has_byte_quants()) magnitude += shuffle_xor<1>(magnitude);
    peak = i ? larger(peak, magnitude) : magnitude;
  }
  const Quad steps = reduce_by_lane<Quad>(peak, larger) * (1.0f / 127);
  if constexpr (!kCanOverflow) return steps;
  return larger(steps, reduce_by_lane<Quad>(total, added) * (1.0f / kMaxTotal));
}

// Returns the row's scale. Until the last loop, a block's quants hold a Quad for each span. Short
// loops let the CPU overlap their long dependency chains.
template <Format kFormat>
float quantise_blocks(const float* x, int blocks, ActivationBlock* first, int stride) {
  constexpr QuantLayout q = quant_layout(kFormat);
  constexpr int kSpans = ChunkBlock<kFormat>::kSpans, kInputs = kBlock / kSpans;
  ActivationBlock* to = first;
  Quad largest{};
  float reordered[kBlock];
  for (int index = 0; index < blocks; ++index, to += stride) {
    const float* const block = in_lane_order<kFormat>(x + index * kBlock, reordered);
    UNPAD_UNROLL
    for (int span = 0; span < kSpans; ++span) {
      const Quad steps = smallest_steps<kFormat>(block + span * kInputs);
      store(to->quants + span * sizeof steps, steps);
      largest = larger(largest, steps);
    }
  }
  largest = larger(largest, __builtin_shufflevector(largest, largest, 2, 3, 0, 1));
  const float scale = largest[0] * (1.0f / max_sub_scale(kFormat)),
              inverse = scale > 1e-34f ? 1 / scale : 0;
  to = first;
  for (int index = 0; index < blocks; ++index, to += stride) {
    UNPAD_UNROLL
    for (int span = 0; span < kSpans; ++span) {
      int8_t* const staged = to->quants + span * sizeof(Quad);
      const Quad exact = larger(load<Quad>(staged) * inverse, Quad{} + 1);
      const IntQuad rounded_up = __builtin_convertvector(exact + 0.999f, IntQuad);
      to->sub_scales[span][0] = rounded_up[0], to->sub_scales[span][1] = rounded_up[2];
      store(staged, inverse / __builtin_convertvector(rounded_up, Quad));
    }
  }
  to = first;
  for (int index = 0; index < blocks; ++index, to += stride, x += kBlock) {
    const float* const block = in_lane_order<kFormat>(x, reordered);
    F32 factors[kSpans];
    UNPAD_UNROLL
    for (int span = 0; span < kSpans; ++span)
      factors[span] = splat_quad(to->quants + span * sizeof(Quad));
    UNPAD_UNROLL
    for (int span = 0; span < kSpans; ++span) {
      U32 total{};
      UNPAD_UNROLL
      for (int i = span * kInputs; i < (span + 1) * kInputs; i += kLanes) {
        const I32 quants = round_to_int(load(block + i) * factors[span]);
        store_int8(to->quants + i, quants);
        total += (U32)quants;
      }
      typedef uint32_t Sums __attribute__((vector_size(16)));
      const Sums sums = reduce_by_lane<Sums>(total, added);
      if constexpr (q.has_mins()) {
        const int16_t* sub_scales = to->sub_scales[span];
        to->sums[span] = int32_t(sums[0] * sub_scales[0] + sums[2] * sub_scales[1]);
      } else {
        to->corrections[span][0] = sums[0] * -q.zero_point;
        to->corrections[span][1] = sums[2] * -q.zero_point;
      }
    }
  }
  return scale;
}

inline void quantise_row(Format weights, const float* x, int width, uint8_t* tile, int row,
                         int rows) {
  ActivationBlock* const blocks = (ActivationBlock*)tile;
  float* const scales = (float*)(blocks + width / kBlock * rows);
  with_format(weights, [&]<Format kFormat>() {
    scales[row] = quantise_blocks<kFormat>(x, width / kBlock, blocks + row, rows);
  });
}

// Adds a block of weights times a block of activations to vectors [first, +kVectors) of each row.
template <class Block, int kRows, int kVectors, class Prefetcher>
UNPAD_INLINE void accumulate_block(Block block, int first, const ActivationBlock* x, F32* acc,
                                   Prefetcher& prefetcher) {
  constexpr int kSpanQuads = kQuads / Block::kSpans;
  acc += first;
  I32 first_span[kRows][kVectors];
  UNPAD_UNROLL
  for (int span = 0; span < Block::kSpans; ++span) {
    // The empty asm statements hide values from the optimiser. Without this one, GCC spills the
    // broadcast activations to the stack to reuse them in the next pass.
    asm volatile("" : "+r"(x));
    // Without this one, GCC spills accumulators to reuse them for the next group or block.
    if constexpr (kLanes < 8 || (kLanes == 8 && Block::kGroups == 2)) asm volatile("" : "+r"(acc));
    U16 dots[kRows][kVectors];
    UNPAD_UNROLL
    for (int step = 0; step < kSpanQuads; ++step) {
      const int quad = span * kSpanQuads + step;
      prefetcher.advance(quad);
      U32 quants[kVectors];
      UNPAD_UNROLL
      for (int v = 0; v < kVectors; ++v) quants[v] = block.quants(quad, first + v);
      UNPAD_UNROLL
      for (int r = 0; r < kRows; ++r) {
        U16 products[kVectors];
        UNPAD_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          if (step == 0)
            dots[r][v] = Block::kHasMins ? U16{} : (U16)splat_u32(x[r].corrections[span]);
          products[v] = (U16)madd_bytes(quants[v], splat_u32(x[r].quants + 4 * quad));
          if (kVectors == 2) keep_in_register(products[v]);
        }
        UNPAD_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          // A lane may wrap around on the way, since its corrected sum fits.
          dots[r][v] += products[v];
          keep_in_register(dots[r][v]);
        }
      }
    }
    const bool ends_group = Block::kGroups == Block::kSpans || span == 1;
    const int group = Block::kGroups == 2 ? span : 0;
    F32 scales[kVectors], mins[kVectors];
    UNPAD_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      scales[v] = block.scales(group, first + v);
      if (Block::kHasMins) mins[v] = block.mins(group, first + v);
    }
    UNPAD_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const U32 sub_scales = splat_u32(x[r].sub_scales[span]);
      const F32 activations_sum = splat(Block::kHasMins ? x[r].sums[span] : 0);
      UNPAD_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        U32 factors = sub_scales;
        if constexpr (Block::kLaneGroups)
          factors = (U32)((U16)factors * block.lane_scales(first + v));
        I32 dot = madd_words((U32)dots[r][v], factors);
        if (!ends_group) {
          first_span[r][v] = dot;
          // Spills it now, rather than an accumulator of the next span.
          if constexpr (2 * kRows * kVectors + kVectors + 2 > kRegisters)
            asm volatile("" : "+m"(first_span[r][v]));
          continue;
        }
        if (Block::kGroups < Block::kSpans) dot = (I32)((U32)dot + (U32)first_span[r][v]);
        F32& sum = acc[r * kPanelVectors + v];
        sum = fma(to_float(dot), scales[v],
                  Block::kHasMins ? fma(activations_sum, mins[v], sum) : sum);
      }
    }
  }
}

}  // namespace unpad::UNPAD_SIMD
