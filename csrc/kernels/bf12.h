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

#include "kernels/matrix.h"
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

struct Bf12Quad {
  int index;  // in its block
  const uint8_t* bytes;
};

class Bf12Block {
 public:
  UNPAD_INLINE Bf12Block(const Matrix& matrix, int64_t index)
      : header_address_(matrix.streams().headers() + index * sizeof(Bf12Header)),
        header_(load<Bf12Header>(header_address_)),
        quads_{matrix.streams().unit(index * kQuads, kBf12QuadBytes), matrix.stream_stride},
        table_(kBf12Tables[header_.table].data()),
        exceptions_(matrix.exceptions) {}

  UNPAD_INLINE bool is_exception(int quad) const { return header_.exception_quads >> quad & 1; }

  UNPAD_INLINE Bf12Quad quad(int index) const {
    return {index, quads_.unit(index, kBf12QuadBytes)};
  }

  // Vectors `vector` and `vector` + 1 of one of the quad's two input pairs, as in a BF16 block.
  // `vector` is even.
  template <bool kException>
  UNPAD_INLINE void pairs(Bf12Quad quad, int second, int vector, U32* out) const {
    const int at = unsigned(vector) / 2 * sizeof(U32);
    const uint8_t* bytes = quad.bytes + at;
    U32 high = load<U32>(bytes);
    if constexpr (!kException)
      high = lookup_bytes(table_, and_constant<0x0f0f0f0f>(second ? high >> 4 : high));
    else if (second)
      high = load<U32>(exception_line(quad.index) + at);
    const U32 low = load<U32>(bytes + 64 + 64 * second);
    out[0] = zip_bytes<0>(low, high), out[1] = zip_bytes<1>(low, high);
  }

  // Prefetches what lies outside the streams: this block's exceptions, and later headers.
  UNPAD_INLINE void prefetch_rest() const {
    __builtin_prefetch(exceptions_.lines + int64_t{header_.first_exception} * 64);
    __builtin_prefetch(header_address_ + 128);
  }

  // Calls body(pair, vector, pairs) for each vector of the BF16 block.
  template <class Body>
  UNPAD_INLINE void unpack(const Body& body) const {
    for (unsigned quad = 0; quad < kQuads; ++quad) {
      const auto decode = [&]<bool kException>() __attribute__((always_inline)) {
        UNPAD_UNROLL
        for (int second = 0; second < 2; ++second) {
          UNPAD_UNROLL
          for (int vector = 0; vector < kPanel / kLanes; vector += 2) {
            U32 out[2];
            pairs<kException>(this->quad(quad), second, vector, out);
            body(2 * quad + second, vector, out[0]), body(2 * quad + second, vector + 1, out[1]);
          }
        }
      };
      if (is_exception(quad)) [[unlikely]]
        decode.template operator()<true>();
      else
        decode.template operator()<false>();
    }
  }

 private:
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
