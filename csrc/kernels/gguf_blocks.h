// Takes apart one channel's unit as GGUF stores it.
#pragma once

#include <cstring>

#include "kernels/matrix.h"

namespace unpad {
namespace {

struct Unit {
  uint8_t levels[8 * kBlock];
  uint16_t scale, minimum;  // f16
  int8_t scale_multipliers[16], minimum_multipliers[16];
};

// Adds `bits` bits to each of `count` levels, from bit `at` up. Runs of `run` levels lie one over
// another in the same bytes until those are full.
template <int bits, int run>
inline void read_plane(const uint8_t* __restrict from, int count, int at,
                       uint8_t* __restrict levels) {
  for (int index = 0; index < count / run; ++index) {
    const uint8_t* bytes = from + index / (8 / bits) * run;
    const int shift = index % (8 / bits) * bits;
    for (int i = 0; i < run; ++i) {
      const uint8_t part = (bytes[i] >> shift & ((1 << bits) - 1)) << at;
      levels[index * run + i] = at ? levels[index * run + i] | part : part;
    }
  }
}

// Q4_K's and Q5_K's sixteen multipliers of six bits.
inline void read_multipliers(const uint8_t* from, Unit& unit) {
  for (int i = 0; i < 4; ++i) {
    unit.scale_multipliers[i] = from[i] & 63;
    unit.minimum_multipliers[i] = from[i + 4] & 63;
    unit.scale_multipliers[i + 4] = (from[i + 8] & 15) | from[i] >> 6 << 4;
    unit.minimum_multipliers[i + 4] = from[i + 8] >> 4 | from[i + 4] >> 6 << 4;
  }
}

template <Format kFormat>
inline void read_unit(const uint8_t* from, Unit& unit) {
  using enum Format;
  constexpr Quantisation q = quantisation(kFormat);
  constexpr int kHeader = q.has_minima() ? 4 : 2;
  constexpr bool kHeaderLast = kFormat == kQ2K || kFormat == kQ3K || kFormat == kQ6K;
  const uint8_t* header = kHeaderLast ? from + q.file_bytes - kHeader : from;
  const uint8_t* body = kHeaderLast ? from : from + kHeader;
  std::memcpy(&unit.scale, header, 2);
  if (q.has_minima()) std::memcpy(&unit.minimum, header + 2, 2);
  if (q.has_minima() && q.unit_blocks > 1) unit.minimum ^= 0x8000;  // these types subtract it

  uint8_t* const levels = unit.levels;
  uint8_t* const multipliers = reinterpret_cast<uint8_t*>(unit.scale_multipliers);
  if constexpr (kFormat == kQ8_0) {
    for (int i = 0; i < kBlock; ++i) levels[i] = body[i] ^ 128;
  } else if constexpr (kFormat == kQ4_0 || kFormat == kQ4_1 || kFormat == kIq4Nl) {
    read_plane<4, 16>(body, kBlock, 0, levels);
  } else if constexpr (kFormat == kQ5_0 || kFormat == kQ5_1) {
    read_plane<4, 16>(body + 4, kBlock, 0, levels);
    read_plane<1, 1>(body, kBlock, 4, levels);
  } else if constexpr (kFormat == kIq4Xs) {
    read_plane<4, 1>(body + 2, 8, 0, multipliers);
    read_plane<2, 1>(body, 8, 4, multipliers);
    read_plane<4, 16>(body + 6, 256, 0, levels);
  } else if constexpr (kFormat == kQ2K) {
    std::memcpy(multipliers, body, 16);
    read_plane<2, 32>(body + 16, 256, 0, levels);
  } else if constexpr (kFormat == kQ3K) {
    read_plane<2, 32>(body + 32, 256, 0, levels);
    read_plane<1, 32>(body, 256, 2, levels);
    read_plane<4, 8>(body + 96, 16, 0, multipliers);
    read_plane<2, 4>(body + 104, 16, 4, multipliers);
  } else if constexpr (kFormat == kQ4K || kFormat == kQ5K) {
    read_multipliers(body, unit);
    read_plane<4, 32>(body + (kFormat == kQ5K ? 44 : 12), 256, 0, levels);
    if (kFormat == kQ5K) read_plane<1, 32>(body + 12, 256, 4, levels);
  } else {
    read_plane<4, 64>(body, 256, 0, levels);
    read_plane<2, 32>(body + 128, 256, 4, levels);
    std::memcpy(multipliers, body + 192, 16);
  }
  if (kFormat == kIq4Xs || kFormat == kQ3K) {
    for (int i = 0; i < 8 * q.groups; ++i) multipliers[i] -= 32;
  }
}

}  // namespace
}  // namespace unpad
