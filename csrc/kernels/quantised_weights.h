// Loaders for one block of a quantised panel (layout: QuantLayout in matrix.h). Each call returns
// one vector of channels. Only the loader differs between types, so they share one microkernel.
#pragma once

#include <array>

#include "kernels/matrix.h"
#include "simd/simd.h"

namespace unpad::UNPAD_SIMD {

// Where the ISA multiplies s8 x s8, 8-bit quants are stored with the zero point subtracted.
// Narrower quants have the same value as u8 and as s8.
constexpr bool stores_signed(QuantLayout q) { return kSignedQuants && q.quant_bits() == 8; }

constexpr std::array<uint8_t, 16> kIq4Codebook = [] {
  constexpr int kValues[] = {-127, -104, -83, -65, -49, -35, -22, -10,
                             1,    13,   25,  38,  53,  69,  89,  113};
  std::array<uint8_t, 16> quants{};
  for (int i = 0; i < 16; ++i) quants[i] = kValues[i] + (kSignedQuants ? 0 : 128);
  return quants;
}();

template <Format kFormat>
struct PackedBlock {
  static constexpr QuantLayout q = quant_layout(kFormat);
  static constexpr int kGroups = q.groups, kPackedBytes = q.block_bytes();
  static constexpr bool kHasMins = q.has_mins(), kSigned = stores_signed(q);
  // How often a block's int16 sums are widened (integer_int16.h).
  static constexpr int kSpans = q.quant_bits() == 8 ? 2 : kGroups;

  uint8_t *block, *header;

  UNPAD_INLINE PackedBlock(Streams streams, size_t index)
      : block(streams.unit(index, kPackedBytes)),
        header(q.superblock_blocks == 1
                   ? block
                   : streams.headers() + index / q.superblock_blocks * q.header_bytes()) {}

  UNPAD_INLINE void prefetch_header(size_t index) const {
    if constexpr (q.superblock_blocks > 1) __builtin_prefetch(header + 256 + index % 2 * 64);
  }

  UNPAD_INLINE U32 quants(int quad, int vector) const {
    U32 bits = plane<q.low_bits, 0>(quad, vector);
    if constexpr (q.high_bits > 0) bits |= plane<q.high_bits, q.low_bits>(quad, vector);
    if constexpr (q.codebook) return lookup_bytes(kIq4Codebook.data(), bits);
    return bits;
  }

  // Quads 2 * step and 2 * step + 1 of a vector's first or last two channels, for i8mm.
  UNPAD_INLINE auto channel_pair(int step, int vector, int last) const {
    const U32 even = quants(2 * step, vector), odd = quants(2 * step + 1, vector);
    return last ? __builtin_shufflevector(even, odd, 2, 6, 3, 7)
                : __builtin_shufflevector(even, odd, 0, 4, 1, 5);
  }

  UNPAD_INLINE F32 scales(int group, int vector) const { return scale_or_min(0, group, vector); }
  UNPAD_INLINE F32 mins(int group, int vector) const { return scale_or_min(1, group, vector); }

 private:
  // The bit plane that starts at bit `kBefore` of the quant, shifted to that position.
  template <int kBits, int kBefore>
  UNPAD_INLINE U32 plane(int quad, int vector) const {
    const int row = kBefore + quad % kBits, shift = quad / kBits * kBits - kBefore;
    const U32 bytes =
        load<U32>(block + q.quants_offset() + row * kQuadBytes + vector * sizeof(U32));
    if (kBits == 8) return bytes;
    if (kBits == 4 && shift == 4) return high_nibbles(bytes);
    return (shift < 0 ? bytes << -shift : bytes >> shift) &
           (((1u << kBits) - 1) << kBefore) * 0x01010101u;
  }

  UNPAD_INLINE F32 scale_or_min(int is_min, int group, int vector) const {
    const F32 super_scale = load_half((const uint16_t*)header + is_min * kPanel + vector * kLanes);
    if (q.superblock_blocks == 1) return super_scale;
    const int row = q.scale_and_min_share_byte() ? group : is_min * kGroups + group;
    const I32 bytes = load_int8(block + row * kPanel + vector * kLanes);
    return super_scale * to_float(q.scale_and_min_share_byte() ? bytes >> 4 * is_min & 15 : bytes);
  }
};

// A block unpacked to one byte per quant and F32 scales, so that many tiles share one unpacking.
template <int Groups, bool HasMins, bool Signed, int Spans>
struct UnpackedBlock {
  static constexpr int kGroups = Groups, kSpans = Spans, kPackedBytes = 0;
  static constexpr bool kHasMins = HasMins, kSigned = Signed;
  static constexpr int kRows = kQuads + Groups * (1 + HasMins);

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

  template <class Packed>
  UNPAD_INLINE void fill(const Packed& from) const {
    for (int v = 0; v < kPanel / kLanes; ++v) {
      UNPAD_UNROLL
      for (int quad = 0; quad < kQuads; ++quad) {
        if constexpr (kHasMatrixDot)
          store(at(quad, v), from.channel_pair(quad / 2, v, quad % 2));
        else
          store(at(quad, v), from.quants(quad, v));
      }
      for (int group = 0; group < Groups; ++group) {
        store(at(kQuads + group, v), from.scales(group, v));
        if (HasMins) store(at(kQuads + Groups + group, v), from.mins(group, v));
      }
    }
  }

 private:
  UNPAD_INLINE uint8_t* at(int row, int vector) const {
    return block + row * kQuadBytes + vector * sizeof(U32);
  }
};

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
