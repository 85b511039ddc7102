// Makes a latent cache's values from its keys: one chunk of a page, transposed into the layout that
// other caches store their values in (attention.h). A block's queries share the work.
#pragma once

#include "kernels/attention.h"
#include "simd/simd.h"

namespace unpad::UNPAD_SIMD {

// Interleaves units of kSize 16-bit words of a and b, within each 16 bytes: the first half of each,
// or the second.
template <int kSize, int kHalf, int... Word>
UNPAD_INLINE U32 zip(U32 a, U32 b, std::integer_sequence<int, Word...>) {
  return (U32)__builtin_shufflevector((U16)a, (U16)b,
                                      (Word / 8 * 8 + kHalf * 4 + Word % 8 / (2 * kSize) * kSize +
                                       Word % kSize + Word / kSize % 2 * 2 * kLanes)...);
}
template <int kSize>
UNPAD_INLINE void zip(U32& a, U32& b) {
  constexpr std::make_integer_sequence<int, 2 * kLanes> words;
  const U32 first = zip<kSize, 0>(a, b, words);
  b = zip<kSize, 1>(a, b, words), a = first;
}

// Exchanges the odd runs of kRun lanes of a for the even runs of b.
template <int kRun, int... Lane>
UNPAD_INLINE void exchange_runs(U32& a, U32& b, std::integer_sequence<int, Lane...>) {
  const U32 first = __builtin_shufflevector(a, b, (Lane & kRun ? kLanes + Lane - kRun : Lane)...);
  b = __builtin_shufflevector(a, b, (Lane & kRun ? kLanes + Lane : Lane + kRun)...), a = first;
}

constexpr int kVectorQuads = kLanes / 4;

// Transposes a square of vectors whose elements are quads of lanes.
template <int kStep = 1>
UNPAD_INLINE void transpose_quads(U32 (&x)[kVectorQuads]) {
  if constexpr (kStep < kVectorQuads) {
    UNPAD_UNROLL
    for (int i = 0; i < kVectorQuads; ++i) {
      if (!(i & kStep))
        exchange_runs<4 * kStep>(x[i], x[i + kStep], std::make_integer_sequence<int, kLanes>{});
    }
    transpose_quads<2 * kStep>(x);
  }
}

// Writes [kRows][32] words. read(row, column, a, b, c, d) gives, within each quad of lanes, columns
// [column, +2) of that quad's rows 0 and 1 in a, and of its rows 2 and 3 in b. The next two columns
// go in c and d.
template <int kRows, class Read>
UNPAD_INLINE void write_transposed(uint8_t* to, const Read& read) {
  for (int column = 0; column < kPanel; column += kLanes) {
    for (int row = 0; row < kRows; row += kLanes) {
      U32 x[4][kVectorQuads];
      UNPAD_UNROLL
      for (int quad = 0; quad < kVectorQuads; ++quad) {
        read(row, column + 4 * quad, x[0][quad], x[2][quad], x[1][quad], x[3][quad]);
        zip<4>(x[0][quad], x[1][quad]), zip<4>(x[2][quad], x[3][quad]);
      }
      UNPAD_UNROLL
      for (int i = 0; i < 4; ++i) {
        transpose_quads(x[i]);
        UNPAD_UNROLL
        for (int quad = 0; quad < kVectorQuads; ++quad)
          store(to + ((row + 4 * quad + i) * kPanel + column) * 4, x[i][quad]);
      }
    }
  }
}

inline void int16_values_of(const uint8_t* keys, uint8_t* values) {
  write_transposed<kPageTokens / 2>(values, [=](int token, int at, U32& a, U32& b, U32& c, U32& d) {
    const uint8_t* const from = keys + (at / 2 * kPageTokens + token) * 4;
    a = load<U32>(from), b = load<U32>(from + 64);
    c = load<U32>(from + 128), d = load<U32>(from + 192);
    zip<1>(a, b), zip<1>(c, d);
  });
}

// The values are F32, whatever the keys are.
template <class Keys>
void float_values_of(const uint8_t* keys, uint8_t* values) {
  write_transposed<kPageTokens>(values, [=](int token, int at, U32& a, U32& b, U32& c, U32& d) {
    const int pair = at / 2, vector = token / kLanes;
    a = (U32)Keys::at(keys, pair, 0, vector), b = (U32)Keys::at(keys, pair, 1, vector);
    c = (U32)Keys::at(keys, pair + 1, 0, vector), d = (U32)Keys::at(keys, pair + 1, 1, vector);
    zip<2>(a, b), zip<2>(c, d);
  });
}

}  // namespace unpad::UNPAD_SIMD
