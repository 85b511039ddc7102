// Weight matrices, packed at load for the matmul microkernels.
//
// A matrix is a sequence of panels of 32 output channels, and a panel is a sequence of blocks of 32
// inputs, so a thread reads one sequential stream. Within a block, channels map to SIMD lanes. So
// no horizontal sum is needed, and each output is accumulated in the same order for any tile shape,
// which makes results batch-invariant. The layout of a block:
//
//   F32, F16   [32 inputs][32 channels]
//   BF16       [16 input pairs][32 channels][2], so a shift or a mask converts a vector to F32
//   quantised  see QuantLayout
//
// A quad is 4 consecutive inputs: what one 32-bit lane of an int8 dot product consumes.
#pragma once

#include "kernels/rows.h"

namespace unpad {

constexpr int kPanel = 32;
constexpr int kBlock = 32;
constexpr int kQuads = kBlock / 4;
constexpr int kQuadBytes = kPanel * 4;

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

// The packed layout of a GGUF quantised type. Each weight is an unsigned quant, and each group of
// 16 or 32 inputs has a scale: weight = scale * (quant - zero_point), or scale * quant + min. (On
// Arm, 8-bit quants are signed: see stores_signed.)
//
// A superblock is 1 block, or 8 for the K-quants and IQ4_XS. It starts with an f16 scale per
// channel, then an f16 min if the type has one. In a superblock of 8, each block starts with int8
// sub-scales (and sub-mins), one per group and channel, which multiply the f16 values. The quants
// follow, in one or two bit planes. A plane of b bits is [b][32 channels][4] bytes, and holds quad
// q in row q % b, at bit q / b * b.
struct QuantLayout {
  int file_bytes;  // of one channel's superblock in a GGUF file
  int superblock_blocks;
  int low_bits, high_bits;
  int groups;             // per block
  int zero_point;         // 0 for a type with mins
  bool codebook = false;  // the stored bits index kIq4Codebook

  constexpr bool has_mins() const { return zero_point == 0; }
  constexpr int quant_bits() const { return codebook ? 8 : low_bits + high_bits; }
  // Q2_K's sub-scale and sub-min are four bits each.
  constexpr bool scale_and_min_share_byte() const { return low_bits + high_bits == 2; }
  constexpr int sub_scale_rows() const {
    return superblock_blocks == 1 ? 0
                                  : groups * (has_mins() && !scale_and_min_share_byte() ? 2 : 1);
  }
  constexpr int header_bytes() const { return kPanel * (has_mins() ? 4 : 2); }
  constexpr int quants_offset() const { return sub_scale_rows() * kPanel; }
  constexpr int block_bytes() const {
    return quants_offset() + (low_bits + high_bits) * kQuadBytes;
  }
  constexpr int superblock_bytes() const {
    return header_bytes() + superblock_blocks * block_bytes();
  }
};

constexpr QuantLayout kQuantLayouts[] = {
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

constexpr QuantLayout quant_layout(Format format) {
  return kQuantLayouts[int(format) - kFirstQuantised];
}

// A superblock's inputs, and its size per channel in a file. For float types it is one block.
constexpr int superblock_inputs(Format format) {
  return kBlock * (is_quantised(format) ? quant_layout(format).superblock_blocks : 1);
}
constexpr int superblock_file_bytes(Format format) {
  if (is_quantised(format)) return quant_layout(format).file_bytes;
  return kBlock * (format == Format::kF32 ? 4 : 2);
}

struct Matrix {
  Format format;
  int channels;
  int inputs;
  uint8_t* data;

  int panels() const { return ceil_div(channels, kPanel); }
  int blocks() const { return ceil_div(inputs, kBlock); }
  int superblocks() const { return superblock_inputs(format) == kBlock ? blocks() : blocks() / 8; }
  int64_t superblock_bytes() const {
    return is_quantised(format) ? quant_layout(format).superblock_bytes()
                                : kPanel * superblock_file_bytes(format);
  }
  int64_t panel_bytes() const { return superblocks() * superblock_bytes(); }
  int64_t bytes() const { return panels() * panel_bytes(); }
  uint8_t* panel(int64_t index) const { return data + index * panel_bytes(); }
};

// Weight rows in the checkpoint's layout, and the channels of a Matrix that they are packed into.
struct SourceRows {
  Format format;
  const uint8_t* data;
  int count;
  int64_t row_bytes;
  int first;
  // -1 for whole panels. For a gated MLP, 0 (gate) or 1 (up): the half of each panel to fill.
  // Interleaving the two lets one task compute both and apply the gate.
  int half;

  int64_t channel(int64_t row) const {
    row += first;
    return half < 0 ? row : row / 16 * kPanel + half * 16 + row % 16;
  }
};

// Packs rows into the matrix. If the formats differ it quantises, from floats or Q8_0 to Q8_0 or
// Q4_0.
template <Isa>
void pack_rows(const SourceRows& rows, const Matrix& matrix);

// Dequantises one channel, for an embedding lookup.
template <Isa>
void unpack_channel(const Matrix& matrix, int channel, float* out);

}  // namespace unpad
