// Parses one superblock of one channel from GGUF's layout into one byte per quant and sub-scale, or
// into a grid type's indices and signs. matrix.cpp packs the result.
#pragma once

#include <algorithm>
#include <cstring>

#include "kernels/formats.h"

namespace unpad {
namespace {

struct Superblock {
  uint8_t quants[8 * kBlock];
  uint16_t scale, minimum;  // f16
  int8_t sub_scales[16], sub_mins[16];
};

struct GridSuperblock {
  uint16_t indices[64];
  uint8_t signs[32];  // a bit for each weight
  uint16_t scale;     // f16
  uint8_t sub_scales[16];
};

template <class Word>
inline Word read_word(const uint8_t* from) {
  Word word;
  std::memcpy(&word, from, sizeof word);
  return word;
}

inline float channel_factor(Format format, const uint8_t* superblock) {
  return format == Format::kNvfp4Scaled
             ? read_word<float>(superblock + quant_layout(format).file_bytes)
             : 1;
}

// Reads a `bits`-wide field of each of `count` quants into bit `first_bit` and up. GGUF stores the
// first `run` fields in the low bits of `run` bytes, the next `run` in the bits above, and so on
// until those bytes are full.
template <int bits, int run>
inline void read_plane(const uint8_t* __restrict from, int count, int first_bit,
                       uint8_t* __restrict quants) {
  // Runs too short for vectors go a word at a time, as the packer reads them: loading a word from
  // four byte stores would stall.
  if constexpr (run < 32) {
    constexpr uint32_t kMask = ((1u << bits) - 1) * 0x01010101u;
    _Pragma("GCC unroll 8") for (int first = 0; first < count; first += 4) {
      const int index = first / run, shift = index % (8 / bits) * bits;
      const uint8_t* bytes = from + index / (8 / bits) * run + first % run;
      uint32_t word = run > 1    ? read_word<uint32_t>(bytes)
                      : bits < 4 ? bytes[0]
                                 : read_word<uint16_t>(bytes);
      word >>= shift;
      if (run == 1) {
        word = (word & ((1 << 2 * bits) - 1)) | (word >> 2 * bits & ((1 << 2 * bits) - 1)) << 16;
        word |= word << (8 - bits);
      }
      word = (word & kMask) << first_bit | (first_bit ? read_word<uint32_t>(quants + first) : 0);
      std::memcpy(quants + first, &word, sizeof word);
    }
    return;
  }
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

// The first `digits` base-3 digits of each of `run` bytes, which are fractions of 256.
inline void read_trits(const uint8_t* from, int run, int digits, uint8_t* quants) {
  for (int digit = 0, power = 1; digit < digits; ++digit, power *= 3) {
    for (int i = 0; i < run; ++i) *quants++ = uint8_t(from[i] * power) * 3 >> 8;
  }
}

// An FP4 type's scale becomes a signed exponent, with NVFP4's three bits of mantissa after it.
template <Format kFormat>
inline void read_fp4(const uint8_t* from, Superblock& superblock) {
  if constexpr (kFormat == Format::kMxfp4) {
    // Exponents 0 and 1 would be subnormal scales, and both count as 0.
    superblock.sub_scales[0] = std::max<int>(from[0], 1) - 128;
    return read_plane<4, 16>(from + 1, kBlock, 0, superblock.quants);
  }
  read_plane<4, 8>(from + 4, 2 * kBlock, 0, superblock.quants);
  for (int group = 0; group < 4; ++group) {
    int bits = from[group] == 0x7f ? 0 : from[group] & 0x7f, exponent = -8;
    if (bits == 0) std::memset(superblock.quants + 16 * group, 0, 16);
    for (; bits > 0 && bits < 8; bits *= 2) --exponent;  // subnormal in E4M3
    superblock.sub_scales[group] = bits + 8 * exponent;
  }
}

template <Format kFormat>
inline void read_superblock(const uint8_t* from, Superblock& superblock) {
  using enum Format;
  constexpr QuantLayout q = quant_layout(kFormat);
  constexpr int kHeader = q.has_mins() ? 4 : 2;
  if constexpr (!q.has_header()) return read_fp4<kFormat>(from, superblock);
  constexpr bool kHeaderLast = kFormat == kQ2K || kFormat == kQ3K || kFormat == kQ6K ||
                               kFormat == kTq1_0 || kFormat == kTq2_0;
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
  } else if constexpr (kFormat == kQ1_0 || kFormat == kQ2_0) {
    read_plane<q.low_bits, 1>(body, q.superblock_blocks * kBlock, 0, quants);
  } else if constexpr (kFormat == kTq1_0) {
    read_trits(body, 32, 5, quants);
    read_trits(body + 32, 16, 5, quants + 160);
    read_trits(body + 48, 4, 4, quants + 240);
  } else if constexpr (kFormat == kTq2_0) {
    read_plane<2, 32>(body, 256, 0, quants);
  } else if constexpr (kFormat == kQ6K) {
    read_plane<4, 64>(body, 256, 0, quants);
    read_plane<2, 32>(body + 128, 256, 4, quants);
    std::memcpy(sub_scales, body + 192, 16);
  }
  if (kFormat == kIq4Xs || kFormat == kQ3K) {
    for (int i = 0; i < 8 * q.groups; ++i) sub_scales[i] -= 32;
  }
}

// Seven signs, and the eighth that makes their number even.
inline uint8_t with_parity(uint32_t bits) {
  bits &= 127;
  return bits | __builtin_parity(bits) << 7;
}

template <Format kFormat>
inline void read_superblock(const uint8_t* from, GridSuperblock& superblock) {
  using enum Format;
  auto& [indices, signs, scale, sub_scales] = superblock;
  const uint8_t* const body = kFormat == kIq1M ? from : from + 2;
  scale = read_word<uint16_t>(from);
  if constexpr (kFormat == kIq1S) {
    for (int i = 0; i < 32; ++i) {
      const int word = read_word<uint16_t>(body + 32 + i / 4 * 2);
      indices[i] = body[i] | (word >> i % 4 * 3 & 7) << 8;
      signs[i] = word >> 15 ? 255 : 0;
      sub_scales[i / 4] = word >> 12 & 7;
    }
  } else if constexpr (kFormat == kIq1M) {
    for (int i = 0; i < 32; ++i) {
      const int nibble = body[32 + i / 2] >> i % 2 * 4;
      indices[i] = body[i] | (nibble & 7) << 8;
      signs[i] = nibble & 8 ? 255 : 0;
    }
    // Each of four words has four sub-scales, then a quarter of the scale.
    const uint64_t words = read_word<uint64_t>(body + 48);
    for (int i = 0; i < 16; ++i) sub_scales[i] = words >> (i / 4 * 16 + i % 4 * 3) & 7;
    scale = 0;
    for (int i = 0; i < 4; ++i) scale |= (words >> (16 * i + 12) & 15) << 4 * i;
  } else if constexpr (kFormat == kIq2Xxs || kFormat == kIq3Xxs) {
    constexpr int kLookups = quant_layout(kFormat).grid.lookups;
    for (int block = 0; block < 8; ++block) {
      const uint32_t word =
          read_word<uint32_t>(body + (kLookups == 4 ? 8 * block + 4 : 64 + 4 * block));
      for (int i = 0; i < kLookups; ++i) indices[block * kLookups + i] = body[8 * block + i];
      for (int i = 0; i < 4; ++i) signs[4 * block + i] = with_parity(word >> 7 * i);
      sub_scales[block] = word >> 28;
    }
  } else if constexpr (kFormat == kIq2Xs) {
    for (int i = 0; i < 32; ++i) {
      const int word = read_word<uint16_t>(body + 2 * i);
      indices[i] = word & 511, signs[i] = with_parity(word >> 9);
    }
    read_plane<4, 1>(body + 64, 16, 0, sub_scales);
  } else if constexpr (kFormat == kIq2S) {
    for (int i = 0; i < 32; ++i) indices[i] = body[i] | (body[64 + i / 4] >> i % 4 * 2 & 3) << 8;
    std::memcpy(signs, body + 32, 32);
    read_plane<4, 1>(body + 72, 16, 0, sub_scales);
  } else {
    for (int i = 0; i < 64; ++i) indices[i] = body[i] | (body[64 + i / 8] >> i % 8 & 1) << 8;
    std::memcpy(signs, body + 72, 32);
    read_plane<4, 1>(body + 104, 8, 0, sub_scales);
  }
}

}  // namespace
}  // namespace unpad
