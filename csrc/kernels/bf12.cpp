#include "kernels/bf12.h"

namespace unpad {
using namespace simd;

namespace {

constexpr int kLineVectors = 64 / sizeof(U8);
constexpr int kBf16QuadBytes = packed_block_bytes(Format::kBf16) / kQuads;

UNPAD_INLINE U8 max_bytes(U8 a, U8 b) { return a > b ? a : b; }

template <int Distance = kLanes / 2>
UNPAD_INLINE uint8_t reduce_max_bytes(U8 x) {
  if constexpr (Distance > 0)
    return reduce_max_bytes<Distance / 2>(max_bytes(x, (U8)shuffle_xor<Distance>((F32)x)));
  return std::max({x[0], x[1], x[2], x[3]});
}

UNPAD_INLINE bool any_bit(U8 x) { return mask_ge(splat(-1), to_float((I32)x != 0)); }

// Zipping rotates the five bits of a byte's index in two 16-byte lanes, so four zips undo one.
UNPAD_INLINE void unzip_bytes(U32& a, U32& b) {
  UNPAD_UNROLL
  for (int round = 0; round < 4; ++round) {
    const U32 first = zip_bytes<0>(a, b);
    b = zip_bytes<1>(a, b), a = first;
  }
}

// Returns false if the exceptions do not fit.
bool compress_block(Streams bf16, Bf12Header& header, Streams quads,
                    const Bf12Exceptions& exceptions) {
  U8 high[kBlock / 2][kLineVectors], top{}, zeros{};
  for (int pair = 0; pair < kBlock / 2; ++pair) {
    const uint8_t* from = bf16.unit(pair / 2, kBf16QuadBytes) + pair % 2 * kBf16QuadBytes / 2;
    UNPAD_UNROLL
    for (int v = 0; v < kLineVectors; ++v, from += 2 * sizeof(U32)) {
      U32 first = load<U32>(from), second = load<U32>(from + sizeof(U32));
      unzip_bytes(first, second);
      store(quads.unit(pair / 2, kBf12QuadBytes) + 64 + pair % 2 * 64 + v * sizeof(U8), first);
      high[pair][v] = (U8)second;
      const U8 exponents = (U8)second & 0x7f;
      top = max_bytes(top, exponents), zeros |= (U8)(exponents == 0);
    }
  }
  const uint8_t lowest = std::max(reduce_max_bytes(top) - 7, 0);
  header = {.table = uint8_t(lowest + (any_bit(zeros) ? kBf12ZeroTable : 0))};
  for (int quad = 0; quad < kQuads; ++quad) {
    U8 wrong{};
    const auto index_of = [&](U8 bytes) {
      const U8 index =
          (max_bytes(bytes & 0x7f, U8{} + lowest) - lowest) | ((U8)((U32)bytes >> 4) & 8);
      // Checked by decoding, so that no input can lose a bit.
      wrong |= bytes ^ (U8)lookup_bytes(kBf12Tables[header.table].data(), (U32)index);
      return (U32)index;
    };
    uint8_t* indices = quads.unit(quad, kBf12QuadBytes);
    UNPAD_UNROLL
    for (int v = 0; v < kLineVectors; ++v)
      store(indices + v * sizeof(U8), index_of(high[2 * quad][v]) | index_of(high[2 * quad + 1][v])
                                                                        << 4);
    if (any_bit(wrong)) {
      header.exception_quads |= 1 << quad;
      std::memcpy(indices, high[2 * quad], 64);
    }
  }
  if (!header.exception_quads) return true;
  const int count = __builtin_popcount(header.exception_quads);
  int64_t line = __atomic_fetch_add(exceptions.used, count, __ATOMIC_RELAXED);
  if (line < 0 || line > exceptions.capacity - count) return false;
  header.first_exception = line;
  for (int quad = 0; quad < kQuads; ++quad) {
    if (header.exception_quads >> quad & 1)
      std::memcpy(exceptions.lines + line++ * 64, high[2 * quad + 1], 64);
  }
  return true;
}

}  // namespace

template <>
bool compress_matrix<kIsa>(const Matrix& bf16, const Matrix& matrix) {
  const auto quads_of = [](const Matrix& of, int64_t block) {
    return Streams{streams_of(of).unit(block * kQuads, of.block_bytes() / kQuads),
                   of.stream_stride};
  };
  for (int64_t index = 0; index < matrix.total_blocks(); ++index) {
    const int64_t block = matrix.first_block(0) + index;
    Bf12Header header;
    if (!compress_block(quads_of(bf16, bf16.first_block(0) + index), header,
                        quads_of(matrix, block), matrix.exceptions))
      return false;
    store(matrix.headers() + block * sizeof header, header);
  }
  return true;
}

}  // namespace unpad
