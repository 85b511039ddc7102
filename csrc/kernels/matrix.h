// Weights, repacked at load.
//
// A matrix is a run of strips of 32 output channels, and a strip is a run of blocks of 32 inputs,
// so a thread reads one sequential stream. Inside a block the channels lie across SIMD lanes: each
// output is then summed in one order whatever the tile's shape, and no lanes are added together.
//
//   F32, F16   [32 inputs][32 channels]
//   BF16       [16 input pairs][32 channels][2], so a shift or a mask widens a vector
//   Q8_0       32 f16 scales, then [8 input quads][32 channels][4] bytes holding q + 128
//   Q4_0       32 f16 scales, then [4 quads][32 channels][4] bytes: input i low, i + 16 high
#pragma once

#include "kernels/rows.h"

namespace unpad {

constexpr int kStrip = 32;
constexpr int kBlock = 32;

enum class Format { kF32, kF16, kBf16, kQ8_0, kQ4_0 };

constexpr bool is_quantised(Format format) { return format >= Format::kQ8_0; }

// Bytes of one channel's block: the same here as in a file.
constexpr int channel_block_bytes(Format format) {
  constexpr int kBytes[] = {128, 64, 64, 34, 18};
  return kBytes[int(format)];
}

struct Matrix {
  Format format;
  int channels;
  int inputs;
  uint8_t* data;

  int strips() const { return ceil_div(channels, kStrip); }
  int blocks() const { return ceil_div(inputs, kBlock); }
  int64_t block_bytes() const { return kStrip * channel_block_bytes(format); }
  int64_t strip_bytes() const { return blocks() * block_bytes(); }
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

// Converts to the matrix's format if the rows have another.
template <Isa>
void pack_rows(const StoredRows& rows, const Matrix& matrix);

// One channel as floats: an embedding.
template <Isa>
void unpack_channel(const Matrix& matrix, int channel, float* out);

}  // namespace unpad
