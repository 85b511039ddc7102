// Loaders for one block of a quantised panel (layout: QuantLayout in formats.h). Each call returns
// one vector of channels. Only the loader differs between types, so they share one microkernel.
#pragma once

#include <array>

#include "kernels/codebooks.h"
#include "kernels/streams.h"
#include "simd/simd.h"

namespace unpad::UNPAD_SIMD {

// Where the ISA multiplies s8 x s8, 8-bit quants are stored with the zero point subtracted.
// Narrower quants have the same value as u8 and as s8.
constexpr bool stores_signed(QuantLayout q) { return kSignedQuants && q.has_byte_quants(); }

// The quant of each 4-bit code.
template <Format kFormat>
constexpr std::array<uint8_t, 16> kCodeQuants = [] {
  constexpr QuantLayout q = quant_layout(kFormat);
  std::array<uint8_t, 16> quants{};
  for (int i = 0; i < 16; ++i)
    quants[i] = codebook(kFormat).values[i] + (stores_signed(q) ? 0 : q.zero_point);
  return quants;
}();

// An FP4 type's scales, from signed bytes.
template <Scaling kScaling>
UNPAD_INLINE F32 float8_scales(I32 bytes) {
  return (F32)(((U32)bytes << (kScaling == Scaling::kE8M0 ? 23 : 20)) + (127 << 23));
}

// Two quads of a vector's first or last two channels, for i8mm.
UNPAD_INLINE auto pair_channels(U32 even, U32 odd, int last) {
  return last ? __builtin_shufflevector(even, odd, 2, 6, 3, 7)
              : __builtin_shufflevector(even, odd, 0, 4, 1, 5);
}

// What the loaders of all packed blocks share.
template <Format kFormat>
struct PackedBase {
  static constexpr QuantLayout q = quant_layout(kFormat);
  static constexpr int kGroups = q.groups, kPackedBytes = q.block_bytes();
  static constexpr bool kHasMins = q.has_mins(), kSigned = stores_signed(q), kLaneGroups = false;
  // How often a block's int16 sums are widened (integer_int16.h).
  static constexpr int kSpans = q.has_byte_quants() ? 2 : kGroups;

  uint8_t *block, *header;

  UNPAD_INLINE PackedBase(Streams streams, size_t index)
      : block(streams.unit(index, kPackedBytes)),
        header(q.header_apart() ? streams.headers() + index / q.superblock_blocks * q.header_bytes()
                                : block) {}

  UNPAD_INLINE void prefetch_header(size_t index) const {
    if constexpr (q.header_apart()) __builtin_prefetch(header + 256 + index % 2 * 64);
  }

  UNPAD_INLINE F32 header_scales(int is_min, int vector) const {
    return load_half((const uint16_t*)header + is_min * kPanel + vector * kLanes);
  }
};

// A block of bit planes, which a microkernel can decode as it goes.
template <Format kFormat>
struct PackedBlock : PackedBase<kFormat> {
  using Base = PackedBase<kFormat>;
  using Base::Base, Base::block, Base::kGroups, Base::q;

  UNPAD_INLINE U32 quants(int quad, int vector) const {
    U32 bits = plane<q.low_bits, 0>(quad, vector);
    if constexpr (q.high_bits > 0) bits |= plane<q.high_bits, q.low_bits>(quad, vector);
    if constexpr (q.coding == Coding::kCodebook)
      return lookup_bytes(kCodeQuants<kFormat>.data(), bits);
    return bits;
  }

  // Quads 2 * step and 2 * step + 1 of a vector's first or last two channels, for i8mm.
  UNPAD_INLINE auto channel_pair(int step, int vector, int last) const {
    return pair_channels(quants(2 * step, vector), quants(2 * step + 1, vector), last);
  }

  UNPAD_INLINE F32 scales(int group, int vector) const { return scale_or_min(0, group, vector); }
  UNPAD_INLINE F32 mins(int group, int vector) const { return scale_or_min(1, group, vector); }

  template <class Unpacked>
  UNPAD_INLINE void unpack(int vector, const Unpacked& to) const {
    UNPAD_UNROLL
    for (int step = 0; step < kQuads / 2; ++step)
      to.set_quads(step, vector, quants(2 * step, vector), quants(2 * step + 1, vector));
    for (int group = 0; group < kGroups; ++group) {
      to.set_scales(group, vector, scales(group, vector));
      if (q.has_mins()) to.set_scales(kGroups + group, vector, mins(group, vector));
    }
  }

 private:
  // The bit plane that starts at bit `kBefore` of the quant, shifted to that position.
  template <int kBits, int kBefore>
  UNPAD_INLINE U32 plane(int quad, int vector) const {
    constexpr int kAt = q.coding == Coding::kSigns ? 1 : kBefore;
    const int row = kBefore + quad % kBits, shift = quad / kBits * kBits - kAt;
    const U32 bytes =
        load<U32>(block + q.quants_offset() + row * kQuadBytes + vector * sizeof(U32));
    if (kBits == 8) return bytes;
    if (kBits == 4 && shift == 4) return high_nibbles(bytes);
    return (shift < 0 ? bytes << -shift : bytes >> shift) &
           (((1u << kBits) - 1) << kAt) * 0x01010101u;
  }

  UNPAD_INLINE F32 scale_or_min(int is_min, int group, int vector) const {
    if (q.scaling == Scaling::kHalf) return this->header_scales(is_min, vector);
    const int row = q.scale_and_min_share_byte() ? group : is_min * kGroups + group;
    const I32 bytes = load_int8(block + row * kPanel + vector * kLanes);
    if (!q.has_header()) return float8_scales<q.scaling>(bytes);
    return this->header_scales(is_min, vector) *
           to_float(q.scale_and_min_share_byte() ? bytes >> 4 * is_min & 15 : bytes);
  }
};

// A block unpacked to one byte per quant and F32 scales, so that many tiles share one unpacking.
//
// With LaneGroups, a block of two groups is stored as one, in which the first two inputs of each
// quad are of the first group, and the last two of the second (lane_groups_input has the order).
// Their integer sub-scales follow the scale.
template <int Groups, bool HasMins, bool Signed, int Spans, bool LaneGroups = false>
struct UnpackedBlock {
  static constexpr int kGroups = Groups, kSpans = Spans, kPackedBytes = 0;
  static constexpr bool kHasMins = HasMins, kSigned = Signed, kLaneGroups = LaneGroups;
  static constexpr int kRows = kQuads + Groups * (1 + HasMins) + LaneGroups;

  uint8_t* block;

  UNPAD_INLINE UnpackedBlock(Streams chunk, size_t index)
      : block(chunk.data + index * kRows * kQuadBytes) {}

  void prefetch_header(size_t) const {}

  UNPAD_INLINE U32 quants(int quad, int vector) const { return load<U32>(at(quad, vector)); }
  UNPAD_INLINE U32 channel_pair(int step, int vector, int last) const {
    return quants(2 * step + last, vector);
  }
  UNPAD_INLINE F32 scales(int group, int vector) const { return load(at(kQuads + group, vector)); }
  UNPAD_INLINE F32 mins(int group, int vector) const { return scales(Groups + group, vector); }

  UNPAD_INLINE U16 lane_scales(int vector) const { return (U16)scales(1, vector); }

  // Quads 2 * step and 2 * step + 1.
  UNPAD_INLINE void set_quads(int step, int vector, U32 even, U32 odd) const {
    if constexpr (kHasMatrixDot) {
      store(at(2 * step, vector), pair_channels(even, odd, 0));
      store(at(2 * step + 1, vector), pair_channels(even, odd, 1));
    } else {
      store(at(2 * step, vector), even), store(at(2 * step + 1, vector), odd);
    }
  }
  // Mins follow the scales, as further groups.
  UNPAD_INLINE void set_scales(int group, int vector, F32 scales) const {
    store(at(kQuads + group, vector), scales);
  }

 private:
  UNPAD_INLINE uint8_t* at(int row, int vector) const {
    return block + row * kQuadBytes + vector * sizeof(U32);
  }
};

constexpr int lane_groups_input(int i) {
  return i / 2 % 2 * 16 + i / 16 * 8 + i / 4 % 2 * 4 + i / 8 % 2 * 2 + i % 2;
}

template <class Packed>
using UnpackedOf =
    UnpackedBlock<Packed::kGroups, Packed::kHasMins, Packed::kSigned, Packed::kSpans>;

// Calls body.operator()<F>() with a quantised `format` as the compile-time constant F.
template <class Body>
UNPAD_INLINE void with_format(Format format, Body&& body) {
  with_constant<kFormats - kFirstQuantised>(
      int(stored_as(format)) - kFirstQuantised + 1,
      [&](auto index) { body.template operator()<Format(kFirstQuantised + index() - 1)>(); });
}

}  // namespace unpad::UNPAD_SIMD
