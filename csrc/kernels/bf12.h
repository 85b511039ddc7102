// BF12: bf16 weights in 12 bits, without loss. Decode reads a quarter fewer bytes.
//
// A bf16 value's low byte (the mantissa and one exponent bit) is stored as it is. Its high byte
// (the sign and seven exponent bits) varies little within a block, so it is stored as a 4-bit index
// into a table of 16 bytes: both signs of the block's eight highest exponent values. If the block
// holds a zero, the lowest of the eight stands for that.
//
// Each block has a Bf12Header, and 8 quads of:
//
//   64 bytes   indices: the low nibbles for the first input pair, the high ones for the second
//   128 bytes  the low bytes of the first pair, then of the second
//
// A quad with a weight that its table lacks is an exception. The high bytes of its first pair take
// the indices' place, and those of its second pair are one line of Matrix::exceptions. So no
// weights take more than 16 bits. Bytes are ordered so that zip_bytes restores the BF16 layout.
#pragma once

#include <algorithm>
#include <array>

#include "kernels/streams.h"
#include "simd/simd.h"

namespace unpad::UNPAD_SIMD {

constexpr int kBf12QuadBytes = packed_block_bytes(Format::kBf12) / kQuads;
constexpr int kBf12ZeroTable = 128;  // added to the lowest exponent value if the block holds a zero

alignas(64) constexpr auto kBf12Tables = [] {
  std::array<std::array<uint8_t, 16>, 256> tables{};
  for (int table = 0; table < 256; ++table) {
    for (int index = 0; index < 16; ++index) {
      const bool zero = table >= kBf12ZeroTable && index % 8 == 0;
      tables[table][index] = (index / 8) << 7 | (zero ? 0 : (table + index % 8) & 0x7f);
    }
  }
  return tables;
}();

// kVectors vectors of each of a quad's two input pairs, of which the high bytes are decoded.
template <int kVectors>
struct Bf12Part {
  const uint8_t* bytes;
  U32 high[2][kVectors / 2];

  // Vectors `vector` and `vector` + 1 of one pair, as in a BF16 block. `vector` is even.
  UNPAD_INLINE void pairs(int second, int vector, U32* out) const {
    const U32 low = load<U32>(bytes + 64 + 64 * second + vector / 2 * sizeof(U32));
    out[0] = zip_bytes<0>(low, high[second][vector / 2]);
    out[1] = zip_bytes<1>(low, high[second][vector / 2]);
  }
};

struct Bf12Quad {
  int index;  // in its block
  const uint8_t* bytes;
};

class Bf12Block {
 public:
  UNPAD_INLINE Bf12Block(const Matrix& matrix, int64_t index)
      : header_address_(matrix.headers() + index * sizeof(Bf12Header)),
        header_(load<Bf12Header>(header_address_)),
        quads_{streams_of(matrix).unit(index * kQuads, kBf12QuadBytes), matrix.stream_stride},
        table_(kBf12Tables[header_.table].data()),
        exceptions_(matrix.exceptions) {}

  UNPAD_INLINE Bf12Quad quad(int index) const {
    return {index, quads_.unit(index, kBf12QuadBytes)};
  }

  // The part from vector `first` on, which is even. The branch ends here, before any arithmetic:
  // with a copy of that in each arm, GCC spills accumulators.
  template <int kVectors>
  UNPAD_INLINE Bf12Part<kVectors> part(Bf12Quad quad, int first) const {
    if (header_.exception_quads >> quad.index & 1) [[unlikely]]
      return decode<kVectors, true>(quad, first);
    return decode<kVectors, false>(quad, first);
  }

  // Prefetches what lies outside the streams: this block's exceptions, and later headers.
  UNPAD_INLINE void prefetch_rest() const {
    __builtin_prefetch(exceptions_.lines + int64_t{header_.first_exception} * 64);
    __builtin_prefetch(header_address_ + 128);
  }

  // Stores the block as `Weights`. Quads go to the streams in turn, and lie kStep bytes apart in
  // each. Exceptions are mended afterwards, which keeps branches out of the loop.
  template <class Weights, int kStep>
  UNPAD_INLINE void unpack(Streams to) const {
    const uint8_t* from = quads_.data;
    uint8_t* out = to.data;
    UNPAD_NO_UNROLL
    for (int stream = 0; stream < kStreams; ++stream, from += quads_.stride, out += to.stride) {
      UNPAD_UNROLL
      for (int i = 0; i < kQuads / kStreams; ++i)
        unpack_quad<Weights, false>({0, from + i * kBf12QuadBytes}, out + i * kStep);
    }
    for (unsigned left = header_.exception_quads; left; left &= left - 1) {
      const int index = __builtin_ctz(left);
      unpack_quad<Weights, true>(quad(index), to.unit(index, kStep));
    }
  }

 private:
  template <int kVectors, bool kException>
  UNPAD_INLINE Bf12Part<kVectors> decode(Bf12Quad quad, int first) const {
    const int at = unsigned(first) / 2 * sizeof(U32);
    Bf12Part<kVectors> part{quad.bytes + at};
    UNPAD_UNROLL
    for (int i = 0; i < kVectors / 2; ++i) {
      const U32 stored = load<U32>(part.bytes + i * sizeof(U32));
      if constexpr (kException) {
        part.high[0][i] = stored;
        part.high[1][i] = load<U32>(exception_line(quad.index) + at + i * sizeof(U32));
      } else {
        part.high[1][i] = lookup_bytes(table_, and_constant<0x0f0f0f0f>(stored >> 4));
        part.high[0][i] = lookup_bytes(table_, and_constant<0x0f0f0f0f>(stored));
      }
    }
    return part;
  }

  template <class Weights, bool kException>
  UNPAD_INLINE void unpack_quad(Bf12Quad quad, uint8_t* to) const {
    asm volatile("" : "+r"(to), "+r"(quad.bytes));  // or else each access computes its own address
    constexpr int kVectors = kPanel / kLanes;
    const auto part = decode<kVectors, kException>(quad, 0);
    UNPAD_UNROLL
    for (int second = 0; second < 2; ++second) {
      UNPAD_UNROLL
      for (int vector = 0; vector < kVectors; vector += 2) {
        U32 pairs[2];
        part.pairs(second, vector, pairs);
        Weights::store_pairs(to, second, vector, pairs[0]);
        Weights::store_pairs(to, second, vector + 1, pairs[1]);
      }
    }
  }

  // Clamped, so that a damaged header cannot cause a read out of bounds.
  UNPAD_INLINE const uint8_t* exception_line(int quad) const {
    const int earlier = __builtin_popcount(header_.exception_quads & ((1u << quad) - 1));
    return exceptions_.lines +
           std::min(int64_t{header_.first_exception} + earlier, exceptions_.capacity - 1) * 64;
  }

  const uint8_t* const header_address_;
  const Bf12Header header_;
  const Streams quads_;
  const uint8_t* const table_;
  const Bf12Exceptions& exceptions_;
};

}  // namespace unpad::UNPAD_SIMD
