// Weights, repacked at load.
//
// A matrix is a run of strips of 32 output channels, and a strip is a run of blocks of 32 inputs,
// so a thread reads one sequential stream. Inside a block the channels lie across SIMD lanes: each
// output is then summed in one order whatever the tile's shape, and no lanes are added together.
//
//   F32, F16   [32 inputs][32 channels]
//   BF16       [16 input pairs][32 channels][2], so a shift or a mask widens a vector
//   quantised  see Quantisation
#pragma once

#include "kernels/rows.h"

namespace unpad {

constexpr int kStrip = 32;
constexpr int kBlock = 32;
constexpr int kQuads = kBlock / 4;
constexpr int kQuadBytes = kStrip * 4;

enum class Format {
  kF32,
  kF16,
  kBf16,
  kQ8_0,
  kQ4_0,
  kQ4_1,
  kQ5_0,
  kQ5_1,
  kIq4Nl,
  kIq4Xs,
  kQ2K,
  kQ3K,
  kQ4K,
  kQ5K,
  kQ6K,
};
constexpr int kFirstQuantised = int(Format::kQ8_0), kFormats = int(Format::kQ6K) + 1;

constexpr bool is_quantised(Format format) { return int(format) >= kFirstQuantised; }

// Every quantised type is an unsigned level for each weight, and a scale for each group of inputs:
// weight = scale * (level - zero point), or scale * level + minimum. (On Arm, levels of eight bits
// are signed: see is_centred.)
//
// A unit of 1 or 8 blocks starts with an f16 scale for each channel, then an f16 minimum if the
// type has one. In a unit of 8, each block starts with bytes that multiply those, for each group.
// Then come the levels, in one or two planes. A plane of b bits is [b][32 channels][4] bytes, and
// holds the four inputs of quad q in row q % b, at bit q / b * b.
struct Quantisation {
  int file_bytes;  // of one channel's unit
  int unit_blocks;
  int low_bits, high_bits;
  int groups;      // in a block
  int zero_point;  // 0 for a type with minima
  bool look_up = false;

  constexpr bool has_minima() const { return zero_point == 0; }
  constexpr int level_bits() const { return look_up ? 8 : low_bits + high_bits; }
  // Q2_K's two multipliers are four bits each, and share a byte.
  constexpr bool shares_multipliers() const { return low_bits + high_bits == 2; }
  constexpr int multiplier_rows() const {
    return unit_blocks == 1 ? 0 : groups * (has_minima() && !shares_multipliers() ? 2 : 1);
  }
  constexpr int header_bytes() const { return kStrip * (has_minima() ? 4 : 2); }
  constexpr int levels_offset() const { return multiplier_rows() * kStrip; }
  constexpr int block_bytes() const {
    return levels_offset() + (low_bits + high_bits) * kQuadBytes;
  }
  constexpr int unit_bytes() const { return header_bytes() + unit_blocks * block_bytes(); }
};

constexpr Quantisation kQuantisations[] = {
    {34, 1, 8, 0, 1, 128},         // Q8_0
    {18, 1, 4, 0, 1, 8},           // Q4_0
    {20, 1, 4, 0, 1, 0},           // Q4_1
    {22, 1, 4, 1, 1, 16},          // Q5_0
    {24, 1, 4, 1, 1, 0},           // Q5_1
    {18, 1, 4, 0, 1, 128, true},   // IQ4_NL
    {136, 8, 4, 0, 1, 128, true},  // IQ4_XS
    {84, 8, 2, 0, 2, 0},           // Q2_K
    {110, 8, 2, 1, 2, 4},          // Q3_K
    {144, 8, 4, 0, 1, 0},          // Q4_K
    {176, 8, 4, 1, 1, 0},          // Q5_K
    {210, 8, 4, 2, 2, 32},         // Q6_K
};

constexpr Quantisation quantisation(Format format) {
  return kQuantisations[int(format) - kFirstQuantised];
}

// The inputs in a unit, and the bytes that a file gives one channel's.
constexpr int unit_inputs(Format format) {
  return kBlock * (is_quantised(format) ? quantisation(format).unit_blocks : 1);
}
constexpr int unit_file_bytes(Format format) {
  if (is_quantised(format)) return quantisation(format).file_bytes;
  return kBlock * (format == Format::kF32 ? 4 : 2);
}

struct Matrix {
  Format format;
  int channels;
  int inputs;
  uint8_t* data;

  int strips() const { return ceil_div(channels, kStrip); }
  int blocks() const { return ceil_div(inputs, kBlock); }
  int units() const { return unit_inputs(format) == kBlock ? blocks() : blocks() / 8; }
  int64_t unit_bytes() const {
    return is_quantised(format) ? quantisation(format).unit_bytes()
                                : kStrip * unit_file_bytes(format);
  }
  int64_t strip_bytes() const { return units() * unit_bytes(); }
  int64_t bytes() const { return strips() * strip_bytes(); }
  uint8_t* strip(int64_t index) const { return data + index * strip_bytes(); }
};

// Rows as a file stores them, and the channels that they become.
struct StoredRows {
  Format format;
  const uint8_t* data;
  int count;
  int64_t row_bytes;
  int first;
  // -1, or which half of each strip the rows take. A gate and what it gates share strips, so that
  // one task computes both.
  int half;

  int64_t channel(int64_t row) const {
    row += first;
    return half < 0 ? row : row / 16 * kStrip + half * 16 + row % 16;
  }
};

// Rows of another format are quantised, which takes floats or Q8_0 to Q8_0 or Q4_0.
template <Isa>
void pack_rows(const StoredRows& rows, const Matrix& matrix);

// One channel as floats: an embedding.
template <Isa>
void unpack_channel(const Matrix& matrix, int channel, float* out);

}  // namespace unpad
