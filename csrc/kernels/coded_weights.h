// Loaders for the blocks that take long to decode: grids and base 3 (formats.h). They only unpack,
// so these types need no microkernels of their own.
#pragma once

#include "kernels/quantised_weights.h"

namespace unpad::UNPAD_SIMD {

template <Format kFormat>
class GridBlock : public PackedBase<kFormat> {
  using Base = PackedBase<kFormat>;
  static constexpr GridLayout g = Base::q.grid;
  static constexpr int kScalesAt = g.lookups * g.high_bits;
  static constexpr int kSignsAt = kScalesAt + Base::kGroups * g.scale_bits;

 public:
  using Base::block;

  UNPAD_INLINE GridBlock(Streams streams, size_t index) : Base(streams, index) {
    if constexpr (g.high_bits > 0) {
      UNPAD_UNROLL
      for (int first = 0; first < kPanel; first += 2 * kLanes) {
        const uint8_t* fields = block + g.fields_offset() + first;
        U16 high = load_uint8_words(fields);
        if (kScalesAt > 8) high |= load_uint8_words(fields + kPanel) << 8;
        UNPAD_UNROLL
        for (int i = 0; i < g.lookups; ++i) {
          const int shift = 8 - i * g.high_bits;
          const U16 bits = (shift < 0 ? high >> -shift : high << shift) &
                           uint16_t(((1 << g.high_bits) - 1) << 8);
          store(indices_[i] + first, load_uint8_words(block + i * kPanel + first) | bits);
        }
      }
      // Reading the indices back is faster than taking them out of vector registers.
      asm volatile("" : "+m"(indices_));
    }
  }

  template <class Unpacked>
  UNPAD_INLINE void unpack(int vector, const Unpacked& to) const {
    U32 signs{}, fields{};
    UNPAD_UNROLL
    for (int i = kScalesAt / 8; i < g.field_bytes; ++i)
      fields |= load_uint8(block + g.fields_offset() + i * kPanel + vector * kLanes) << 8 * i;
    if (!g.shared_signs) signs = load<U32>(block + g.lookups * kPanel + vector * sizeof(U32));
    if (g.parity) {
      fields |= signs >> 28 << 8 * g.field_bytes;
      U32 folded = signs ^ signs << 16;
      folded ^= folded << 8;
      signs ^= (folded ^ folded << 4) & 0xf0000000;
    }
    // The 4-bit codes of quads 2 * step and 2 * step + 1.
    const auto codes = [&](int step) __attribute__((always_inline)) {
      const int shared = kSignsAt + step * g.shared_signs / 4;
      const U32 bits = g.shared_signs ? (U32)((I32)(fields << (31 - shared)) >> 31) : signs >> step;
      return entries(step, vector) | (bits & 0x11111111);
    };
    const auto set_codes = [&](int step, U32 both) __attribute__((always_inline)) {
      to.set_quads(step, vector, quants(index_nibbles(both)), quants(index_nibbles(both >> 4)));
    };
    UNPAD_UNROLL
    for (int step = 0; step < kQuads / 2; ++step) {
      if constexpr (g.lookups == 8) {
        const U32 even = entries(2 * step, vector) | (signs >> step & 0x01010101);
        const U32 odd = entries(2 * step + 1, vector) | (signs >> (step + 4) & 0x01010101);
        to.set_quads(step, vector, quants(even), quants(odd));
      } else if constexpr (!Unpacked::kLaneGroups) {
        set_codes(step, codes(step));
      } else if (step < 2) {
        const U32 first = codes(step), second = codes(step + 2);
        set_codes(2 * step, (first & 0xffff) | second << 16);
        set_codes(2 * step + 1, first >> 16 | (second & 0xffff0000));
      }
    }
    const F32 unit = this->header_scales(0, vector) * g.unit;
    const auto sub_scale = [&](int group) __attribute__((always_inline)) {
      return fields >> (kScalesAt + group * g.scale_bits) & ((1 << g.scale_bits) - 1);
    };
    if constexpr (Unpacked::kLaneGroups) {
      to.set_scales(0, vector, unit);
      to.set_scales(1, vector, (F32)(sub_scale(0) << 1 | sub_scale(1) << 17 | 0x00010001));
    } else {
      UNPAD_UNROLL
      for (int group = 0; group < Base::kGroups; ++group)
        to.set_scales(group, vector, fma(to_float((I32)sub_scale(group)), unit + unit, unit));
    }
  }

 private:
  static UNPAD_INLINE U32 quants(U32 codes) {
    return lookup_bytes(kCodeQuants<kFormat>.data(), codes);
  }

  UNPAD_INLINE U32 entries(int lookup, int vector) const {
    constexpr const uint32_t* kGrid = codebook(kFormat).grid;
    if constexpr (g.high_bits > 0) return gather(kGrid, indices_[lookup] + vector * kLanes);
    return gather(kGrid, block + lookup * kPanel + vector * kLanes);
  }

  alignas(64) uint16_t indices_[g.lookups][kPanel];
};

// Where quad `quad` of a superblock's block `block` is: a row of the header, or -1 for the block's
// own, and the digit there.
struct TritPlace {
  int row, digit;

  constexpr TritPlace(int block, int quad)
      : row(quad < 5 ? -1 : (3 * block + quad - 5) / 5),
        digit(quad < 5 ? quad : (3 * block + quad - 5) % 5) {}
};
constexpr uint16_t kPowersOf3[] = {1, 3, 9, 27, 81};

// A byte is a fraction of 256, whose first five digits in base 3 are quants.
template <Format kFormat>
class Base3Block : public PackedBase<kFormat> {
 public:
  UNPAD_INLINE Base3Block(Streams streams, size_t index)
      : PackedBase<kFormat>(streams, index), position_(index % 8) {}

  UNPAD_INLINE uint8_t* row(TritPlace place) const {
    return place.row < 0 ? this->block : this->header + 2 * kPanel + place.row * kQuadBytes;
  }

  template <class Unpacked>
  UNPAD_INLINE void unpack(int vector, const Unpacked& to) const {
    UNPAD_UNROLL
    for (int step = 0; step < kQuads / 2; ++step)
      to.set_quads(step, vector, quants(2 * step, vector), quants(2 * step + 1, vector));
    to.set_scales(0, vector, this->header_scales(0, vector));
  }

 private:
  UNPAD_INLINE U32 quants(int quad, int vector) const {
    typedef int8_t I8 __attribute__((vector_size(sizeof(U8))));
    const TritPlace place(position_, quad);
    const U16 words = load<U16>(row(place) + vector * sizeof(U32));
    const uint16_t power = kPowersOf3[place.digit];
    const I8 centred = (I8)(((words * power & 0x00ff) | (words & 0xff00) * power) ^ 0x8080);
    return (U32)(-(centred > int8_t{85 - 128}) - (centred > int8_t{170 - 128}));
  }

  const unsigned position_;  // in the superblock
};

template <Format kFormat>
using LoaderOf =
    std::conditional_t<!only_unpacks(kFormat), PackedBlock<kFormat>,
                       std::conditional_t<quant_layout(kFormat).coding == Coding::kGrid,
                                          GridBlock<kFormat>, Base3Block<kFormat>>>;

}  // namespace unpad::UNPAD_SIMD
