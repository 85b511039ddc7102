// Readers of one block of a quantised strip, for the channels of one vector. They are all that
// differs between the types: one product serves them all.
#pragma once

#include <array>

#include "kernels/matrix.h"
#include "simd/simd.h"

namespace unpad::UNPAD_SIMD {

// Where products take signed bytes, a level of eight bits is kept with its zero point already taken
// off. Narrower levels read the same either way.
constexpr bool is_centred(Quantisation q) { return kSignedLevels && q.level_bits() == 8; }

constexpr std::array<uint8_t, 16> kIq4Levels = [] {
  constexpr int kValues[] = {-127, -104, -83, -65, -49, -35, -22, -10,
                             1,    13,   25,  38,  53,  69,  89,  113};
  std::array<uint8_t, 16> levels{};
  for (int i = 0; i < 16; ++i) levels[i] = kValues[i] + (kSignedLevels ? 0 : 128);
  return levels;
}();

template <Format kFormat>
struct StoredBlock {
  static constexpr Quantisation q = quantisation(kFormat);
  static constexpr int kGroups = q.groups, kStoredBytes = q.unit_bytes() / q.unit_blocks;
  static constexpr bool kHasMinima = q.has_minima(), kCentred = is_centred(q);
  // A group's products fit 16 bits, and so are widened once instead of one by one.
  static constexpr bool kNarrow = !kHasDot && q.level_bits() < 8;

  const uint8_t *header, *block;

  UNPAD_INLINE StoredBlock(const uint8_t* strip, size_t index)
      : header(strip + index / q.unit_blocks * q.unit_bytes()),
        block(header + q.header_bytes() + index % q.unit_blocks * q.block_bytes()) {}

  UNPAD_INLINE U32 levels(int quad, int vector) const {
    U32 bits = plane<q.low_bits, 0>(quad, vector);
    if constexpr (q.high_bits > 0) bits |= plane<q.high_bits, q.low_bits>(quad, vector);
    if constexpr (q.look_up) return look_up_bytes(kIq4Levels.data(), bits);
    return bits;
  }

  UNPAD_INLINE F32 scales(int group, int vector) const { return factor(0, group, vector); }
  UNPAD_INLINE F32 minima(int group, int vector) const { return factor(1, group, vector); }

 private:
  // The plane that follows `kBefore` bits, moved to its place in the level.
  template <int kBits, int kBefore>
  UNPAD_INLINE U32 plane(int quad, int vector) const {
    const int row = kBefore + quad % kBits, shift = quad / kBits * kBits - kBefore;
    const U32 bytes =
        load<U32>(block + q.levels_offset() + row * kQuadBytes + vector * sizeof(U32));
    if (kBits == 8) return bytes;
    if (kBits == 4 && shift == 4) return high_nibbles(bytes);
    return (shift < 0 ? bytes << -shift : bytes >> shift) &
           (((1u << kBits) - 1) << kBefore) * 0x01010101u;
  }

  UNPAD_INLINE F32 factor(int kind, int group, int vector) const {
    const F32 common = load_half((const uint16_t*)header + kind * kStrip + vector * kLanes);
    if (q.unit_blocks == 1) return common;
    const int row = q.shares_multipliers() ? group : kind * kGroups + group;
    const I32 bytes = load_int8(block + row * kStrip + vector * kLanes);
    return common * to_float(q.shares_multipliers() ? bytes >> 4 * kind & 15 : bytes);
  }
};

// A block spread into whole bytes and floats, once, for many tiles of rows to use.
template <int Groups, bool HasMinima, bool Centred, bool Narrow>
struct SpreadBlock {
  static constexpr int kGroups = Groups, kStoredBytes = 0;
  static constexpr bool kHasMinima = HasMinima, kCentred = Centred, kNarrow = Narrow;
  static constexpr int kRows = kQuads + Groups * (1 + HasMinima);

  uint8_t* block;

  UNPAD_INLINE SpreadBlock(const uint8_t* strip, size_t index)
      : block(const_cast<uint8_t*>(strip) + index * kRows * kQuadBytes) {}

  UNPAD_INLINE U32 levels(int quad, int vector) const { return load<U32>(at(quad, vector)); }
  UNPAD_INLINE F32 scales(int group, int vector) const { return load(at(kQuads + group, vector)); }
  UNPAD_INLINE F32 minima(int group, int vector) const { return scales(Groups + group, vector); }

  template <class Stored>
  UNPAD_INLINE void fill(const Stored& from) const {
    for (int v = 0; v < kStrip / kLanes; ++v) {
      UNPAD_UNROLL
      for (int quad = 0; quad < kQuads; ++quad) store(at(quad, v), from.levels(quad, v));
      for (int group = 0; group < Groups; ++group) {
        store(at(kQuads + group, v), from.scales(group, v));
        if (HasMinima) store(at(kQuads + Groups + group, v), from.minima(group, v));
      }
    }
  }

 private:
  UNPAD_INLINE uint8_t* at(int row, int vector) const {
    return block + row * kQuadBytes + vector * sizeof(U32);
  }
};

template <class Stored>
using SpreadOf =
    SpreadBlock<Stored::kGroups, Stored::kHasMinima, Stored::kCentred, Stored::kNarrow>;

// Calls body.operator()<F>() with a quantised format as a constant.
template <class Body>
UNPAD_INLINE void with_format(Format format, Body&& body) {
  with_constant<kFormats - kFirstQuantised>(int(format) - kFirstQuantised + 1, [&](auto index) {
    body.template operator()<Format(kFirstQuantised + index() - 1)>();
  });
}

}  // namespace unpad::UNPAD_SIMD
