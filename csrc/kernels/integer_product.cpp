#include "kernels/integer_product.h"

#include "kernels/float_tile.h"
#include "kernels/quantised_weights.h"

namespace unpad {
using namespace simd;

namespace {

// Small tiles for the portable set, whose emulated products take minutes to compile in large ones.
// With a dot product, the most whose sums and operands fit the registers.
constexpr int kTileRows = kIsa == Isa::kPortable ? 3 : !kHasDot ? 6 : kRegisters == 32 ? 8 : 5;
static_assert(kTileRows <= kMostIntegerTileRows);

// How many vectors of a strip a tile sums at once. Their levels take a register each, too.
constexpr int vectors_at_once(int rows) {
  if (kIsa == Isa::kPortable) return 1;
  if (kRegisters == 32) return std::min(4, tile_vectors(rows, kHasDot ? 16 : 12));
  return kHasDot ? tile_vectors(rows + 1, 14) : tile_vectors(rows, 12);
}

// The most rows for which a type is unpacked in registers, tile after tile.
constexpr int most_direct_rows(Format format) {
  const bool cheap = format == Format::kQ8_0 || format == Format::kQ4_0 || format == Format::kQ4K;
  return cheap ? 3 * kTileRows : std::min(4, kTileRows);
}

// The bits of a magnitude order as integers do, with NaN on top, so a NaN reaches the scale.
template <int Distance = kLanes / 2>
UNPAD_INLINE I32 spread_largest(I32 x) {
  if constexpr (Distance > 0) {
    const I32 other = (I32)exchange<Distance>((F32)x);
    return spread_largest<Distance / 2>(x > other ? x : other);
  }
  return x;
}

// Levels of more than four bits keep their sums within 16 bits only if two adjacent activations
// add up to at most 128. Leaving that headroom costs about a third of a bit, and lets one
// instruction do twice the work that 16-bit operands would. Sets with a dot product leave it too,
// and so give their base's bits.
template <bool kHeadroom, int kGroups>
void quantise_blocks(const float* x, int blocks, float offset_factor, QuantisedBlock* to,
                     int stride) {
  constexpr int kParts = kBlock / kLanes;
  // In two passes: each is a long chain, and short loops let several be under way at once.
  for (int index = 0; index < blocks; ++index) {
    I32 largest{};
    UNPAD_UNROLL
    for (int part = 0; part < kParts; ++part) {
      const F32 values = load(x + index * kBlock + part * kLanes);
      F32 magnitude = abs(values);
      if (kHeadroom) magnitude = max(abs(values + exchange<1>(values)) * (127.0f / 128), magnitude);
      largest = largest > (I32)magnitude ? largest : (I32)magnitude;
    }
    to[index * stride].scale = ((F32)spread_largest(largest))[0] * (1.0f / 127);
  }
  for (int index = 0; index < blocks; ++index, x += kBlock, to += stride) {
    const float scale = to->scale, inverse = scale > 1e-30f ? 1 / scale : 0;
    U32 sums[kGroups] = {};
    UNPAD_UNROLL
    for (int part = 0; part < kParts; ++part) {
      const I32 levels = round_to_int(load(x + part * kLanes) * inverse);
      store_int8(to->levels + part * kLanes, levels);
      sums[part * kGroups / kParts] += (U32)levels;
    }
    for (int group = 0; group < kGroups; ++group)
      to->offsets[group] = reduce_sum(to_float((I32)sums[group])) * offset_factor * scale;
  }
}

// Whether a tile has no registers to spare for a block's packed bytes, beside its sums and
// operands.
template <int kRows, int kVectors>
constexpr bool kReloads =
    (kHasDot || kSignedLevels) && (kRows + 5) * kVectors + kRows * kSignedLevels > kRegisters - 5;

template <class Block, int kRows, int kVectors, class Fetch>
UNPAD_INLINE void add_group(Block block, int group, int first, const QuantisedBlock* x, F32* sums,
                            Fetch& fetch) {
  constexpr int kGroupQuads = kQuads / Block::kGroups;
  // Otherwise GCC keeps broadcasts from one part of a strip for the next, on the stack.
  asm volatile("" : "+r"(x));
  sums += first;
  // Or sums from one block for the next, likewise.
  if constexpr (kHasDot || kLanes < 8) asm volatile("" : "+r"(sums));
  I32 dots[kRows][kVectors];
  UNPAD_UNROLL
  for (int step = 0; step < kGroupQuads; ++step) {
    const int quad = group * kGroupQuads + step;
    // Makes the compiler load them again for each quad in them.
    if constexpr (kReloads<kRows, kVectors>) asm volatile("" : "+r"(block.block));
    fetch.advance(quad);
    U32 levels[kVectors];
    UNPAD_UNROLL
    for (int v = 0; v < kVectors; ++v) levels[v] = block.levels(quad, first + v);
    UNPAD_UNROLL
    for (int r = 0; r < kRows; ++r) {
      UNPAD_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        I32& dot = dots[r][v];
        if constexpr (Block::kNarrow) {
          const I16 pairs = multiply_byte_pairs(levels[v], splat_word(x[r].levels + 4 * quad));
          dot = step ? (I32)((U16)dot + (U16)pairs) : (I32)pairs;
        } else {
          dot = add_dot(step ? dot : zeros(), levels[v], x[r].levels, quad);
        }
        if constexpr (!kHasDot) pin(dot);
      }
    }
  }
  // Short of registers, scales are applied to one vector at a time.
  constexpr int kNeeded = (kRows + 2 + 2 * Block::kHasMinima) * kVectors + 4;
  constexpr int kAtOnce = kHasDot && kNeeded > kRegisters ? 1 : kVectors;
  UNPAD_UNROLL
  for (int start = 0; start < kVectors; start += kAtOnce) {
    if constexpr (kAtOnce < kVectors) asm volatile("" : "+r"(x), "+r"(block.block));
    F32 scales[kVectors], minima[kVectors];
    UNPAD_UNROLL
    for (int v = start; v < start + kAtOnce; ++v) {
      scales[v] = block.scales(group, first + v);
      if (Block::kHasMinima) minima[v] = block.minima(group, first + v);
    }
    UNPAD_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const F32 scale = splat(x[r].scale), offset = splat(x[r].offsets[group]);
      UNPAD_UNROLL
      for (int v = start; v < start + kAtOnce; ++v) {
        const F32 dot = to_float(Block::kNarrow ? widen_pairs((I16)dots[r][v]) : dots[r][v]);
        F32& sum = sums[r * kStripVectors + v];
        if constexpr (Block::kHasMinima)
          sum = fma(dot * scale, scales[v], fma(offset, minima[v], sum));
        else if constexpr (Block::kCentred)
          sum = fma(dot * scale, scales[v], sum);
        else
          sum = fma(fma(dot, scale, offset), scales[v], sum);
      }
    }
  }
}

template <class Block, int kRows, int kPasses>
UNPAD_INLINE auto fetcher(Prefetch prefetch) {
  if constexpr (Block::kStoredBytes == 0 || kIsa == Isa::kPortable)
    return FetchInBursts(prefetch);
  else if constexpr (kRows == 1 && kPasses == 1)
    return FetchFromTwoPages<Block::kStoredBytes>(prefetch);
  else
    return FetchEvenly<Block::kStoredBytes, kPasses>(prefetch);
}

template <class Block, int kRows>
void multiply_integers(const IntegerTile& tile, Prefetch prefetch) {
  constexpr int kVectors = vectors_at_once(kRows), kSums = kRows * kStripVectors;
  constexpr bool kInRegisters = !kHasDot && kLanes == 16 && 2 * kSums + 8 <= kRegisters;
  const auto [first_x, weights, blocks, tile_sums, accumulate] = tile;
  F32 registers[kSums];
  F32* const stored = reinterpret_cast<F32*>(tile_sums);
  F32* const sums = kInRegisters ? registers : stored;
  UNPAD_UNROLL
  for (int i = 0; i < kSums; ++i) sums[i] = accumulate ? stored[i] : F32{};
  auto fetch = fetcher<Block, kRows, kStripVectors / kVectors>(prefetch);
  const QuantisedBlock* x = first_x;
  for (int index = 0; index < blocks; ++index, x += kRows) {
    fetch.start_block();
    const Block block(weights, index);
    for (int first = 0; first < kStripVectors; first += kVectors) {
      // Unrolled over a strip's many narrow vectors, this would take minutes to compile.
      if constexpr (kLanes < 8 && kVectors < kStripVectors) asm volatile("" : "+r"(first));
      add_group<Block, kRows, kVectors>(block, 0, first, x, sums, fetch);
      if constexpr (Block::kGroups == 2)
        add_group<Block, kRows, kVectors>(block, 1, first, x, sums, fetch);
    }
  }
  if constexpr (kInRegisters) {
    UNPAD_UNROLL
    for (int i = 0; i < kSums; ++i) stored[i] = sums[i];
  }
}

template <class Block, int kMostRows>
IntegerProduct product_for(int rows) {
  IntegerProduct product;
  with_constant<kMostRows>(rows, [&](auto count) { product = multiply_integers<Block, count()>; });
  return product;
}

void quantise_row(Format weights, const float* x, int width, QuantisedBlock* to, int stride) {
  const Quantisation q = quantisation(weights);
  const bool headroom = q.level_bits() > 4;
  const auto quantise = q.groups == 2
                            ? (headroom ? quantise_blocks<true, 2> : quantise_blocks<false, 2>)
                            : (headroom ? quantise_blocks<true, 1> : quantise_blocks<false, 1>);
  quantise(x, width / kBlock, q.has_minima() ? 1 : -q.zero_point, to, stride);
}

bool should_spread(Format format, int rows) { return rows > most_direct_rows(format); }

void spread_blocks(Format format, const uint8_t* strip, int blocks, uint8_t* spread) {
  with_format(format, [&]<Format kFormat>() {
    using Stored = StoredBlock<kFormat>;
    for (int index = 0; index < blocks; ++index)
      SpreadOf<Stored>(spread, index).fill(Stored(strip, index));
  });
}

IntegerProduct integer_product(Format format, bool spread, int rows) {
  IntegerProduct product = nullptr;
  with_format(format, [&]<Format kFormat>() {
    using Stored = StoredBlock<kFormat>;
    constexpr int kMostDirect = std::min(most_direct_rows(kFormat), kTileRows);
    product = spread ? product_for<SpreadOf<Stored>, kTileRows>(rows)
                     : product_for<Stored, kMostDirect>(rows);
  });
  return product;
}

}  // namespace

template <>
const IntegerKernels* integer_kernels<kIsa>() {
  static constexpr IntegerKernels kKernels{kTileRows, quantise_row, should_spread, spread_blocks,
                                           integer_product};
  return &kKernels;
}

}  // namespace unpad
