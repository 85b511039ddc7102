// Parses one superblock of one channel from GGUF's layout into one byte per quant and sub-scale,
// which matrix.cpp then packs.
#pragma once

#include <cstring>

#include "kernels/matrix.h"

namespace unpad {
namespace {

struct Superblock {
  uint8_t quants[8 * kBlock];
  uint16_t scale, minimum;  // f16
  int8_t sub_scales[16], sub_mins[16];
};

// Reads a `bits`-wide field of each of `count` quants into bit `first_bit` and up. GGUF stores the
// first `run` fields in the low bits of `run` bytes, the next `run` in the bits above, and so on
// until those bytes are full.
template <int bits, int run>
inline void read_plane(const uint8_t* __restrict from, int count, int first_bit,
                       uint8_t* __restrict quants) {
  for (int index = 0; index < count / run; ++index) {
    const uint8_t* bytes = from + index / (8 / bits) * run;
    const int shift = index % (8 / bits) * bits;
    for (int i = 0; i < run; ++i) {
      const uint8_t part = (bytes[i] >> shift & ((1 << bits) - 1)) << first_bit;
      quants[index * run + i] = first_bit ? quants[index * run + i] | part : part;
    }
  }
}

// The eight 6-bit sub-scales and eight 6-bit sub-mins of Q4_K and Q5_K.
inline void read_scales_and_mins_k4(const uint8_t* from, Superblock& superblock) {
  for (int i = 0; i < 4; ++i) {
    superblock.sub_scales[i] = from[i] & 63;
    superblock.sub_mins[i] = from[i + 4] & 63;
    superblock.sub_scales[i + 4] = (from[i + 8] & 15) | from[i] >> 6 << 4;
    superblock.sub_mins[i + 4] = from[i + 8] >> 4 | from[i + 4] >> 6 << 4;
  }
}

template <Format kFormat>
inline void read_superblock(const uint8_t* from, Superblock& superblock) {
  using enum Format;
  constexpr QuantLayout q = quant_layout(kFormat);
  constexpr int kHeader = q.has_mins() ? 4 : 2;
  constexpr bool kHeaderLast = kFormat == kQ2K || kFormat == kQ3K || kFormat == kQ6K;
  const uint8_t* header = kHeaderLast ? from + q.file_bytes - kHeader : from;
  const uint8_t* body = kHeaderLast ? from : from + kHeader;
  std::memcpy(&superblock.scale, header, 2);
  if (q.has_mins()) std::memcpy(&superblock.minimum, header + 2, 2);
  if (q.has_mins() && q.superblock_blocks > 1)
    superblock.minimum ^= 0x8000;  // K-quants subtract the min

  uint8_t* const quants = superblock.quants;
  uint8_t* const sub_scales = reinterpret_cast<uint8_t*>(superblock.sub_scales);
  if constexpr (kFormat == kQ8_0) {
    for (int i = 0; i < kBlock; ++i) quants[i] = body[i] ^ 128;
  } else if constexpr (kFormat == kQ4_0 || kFormat == kQ4_1 || kFormat == kIq4Nl) {
    read_plane<4, 16>(body, kBlock, 0, quants);
  } else if constexpr (kFormat == kQ5_0 || kFormat == kQ5_1) {
    read_plane<4, 16>(body + 4, kBlock, 0, quants);
    read_plane<1, 1>(body, kBlock, 4, quants);
  } else if constexpr (kFormat == kIq4Xs) {
    read_plane<4, 1>(body + 2, 8, 0, sub_scales);
    read_plane<2, 1>(body, 8, 4, sub_scales);
    read_plane<4, 16>(body + 6, 256, 0, quants);
  } else if constexpr (kFormat == kQ2K) {
    std::memcpy(sub_scales, body, 16);
    read_plane<2, 32>(body + 16, 256, 0, quants);
  } else if constexpr (kFormat == kQ3K) {
    read_plane<2, 32>(body + 32, 256, 0, quants);
    read_plane<1, 32>(body, 256, 2, quants);
    read_plane<4, 8>(body + 96, 16, 0, sub_scales);
    read_plane<2, 4>(body + 104, 16, 4, sub_scales);
  } else if constexpr (kFormat == kQ4K || kFormat == kQ5K) {
    read_scales_and_mins_k4(body, superblock);
    read_plane<4, 32>(body + (kFormat == kQ5K ? 44 : 12), 256, 0, quants);
    if (kFormat == kQ5K) read_plane<1, 32>(body + 12, 256, 4, quants);
  } else {
    read_plane<4, 64>(body, 256, 0, quants);
    read_plane<2, 32>(body + 128, 256, 4, quants);
    std::memcpy(sub_scales, body + 192, 16);
  }
  if (kFormat == kIq4Xs || kFormat == kQ3K) {
    for (int i = 0; i < 8 * q.groups; ++i) sub_scales[i] -= 32;
  }
}

}  // namespace
}  // namespace unpad
