// Weight matrices, packed at load for the matmul microkernels.
//
// A matrix is a sequence of panels of 32 output channels, and a panel is a sequence of blocks of 32
// inputs. Within a block, channels map to SIMD lanes. So
// no horizontal sum is needed, and each output is accumulated in the same order for any tile shape,
// which makes results batch-invariant. The layout of a block:
//
//   F32, F16   [32 inputs][32 channels]
//   BF16       [16 input pairs][32 channels][2], so a shift or a mask converts a vector to F32
//   BF12       BF16 in 12 bits: see bf12.h
//   quantised  see QuantLayout
//
// A quad is 4 consecutive inputs: what one 32-bit lane of an int8 dot product consumes.
//
// The matrix is striped over 4 regions of memory, so a thread reads 4 sequential streams. Hardware
// prefetchers keep only a few lines in flight for each stream, and a Zen 3 core reads 4 streams up
// to half again as fast as one. Units (quantised blocks, or float quads) go to the streams in turn.
// Headers that are not part of a block follow the streams.
#pragma once

#include "kernels/rows.h"

namespace unpad {

constexpr int kPanel = 32;
constexpr int kBlock = 32;
constexpr int kQuads = kBlock / 4;
constexpr int kQuadBytes = kPanel * 4;
constexpr int kStreams = PrefetchHint::kStreams;

enum class Format {
  kF32,
  kF16,
  kBf16,
  kBf12,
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
  // Stored as Q8_0, but made only at load: all blocks of a channel have one scale, and the first
  // two inputs of a block's quads have a norm of at most kInt8MaxNorm, as do the last two.
  kInt8,
};
constexpr int kInt8MaxNorm = 208, kInt8MaxInputs = 1 << 16;
constexpr int kFirstQuantised = int(Format::kQ8_0), kFormats = int(Format::kQ6K) + 1;

constexpr bool is_quantised(Format format) { return int(format) >= kFirstQuantised; }

// The packed layout of a GGUF quantised type. Each weight is an unsigned quant, and each group of
// 16 or 32 inputs has a scale: weight = scale * (quant - zero_point), or scale * quant + min. (On
// Arm, 8-bit quants are signed: see stores_signed.)
//
// A superblock is 1 block, or 8 for the K-quants and IQ4_XS. Its header is an f16 scale per
// channel, then an f16 min if the type has one; a lone block starts with it. In a superblock of 8,
// each block starts with int8 sub-scales (and sub-mins), one per group and channel, which multiply
// the f16 values. The quants follow, in one or two bit planes. A plane of b bits is
// [b][32 channels][4] bytes, and holds quad q in row q % b, at bit q / b * b.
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
  constexpr int quants_offset() const {
    return superblock_blocks == 1 ? header_bytes() : sub_scale_rows() * kPanel;
  }
  constexpr int block_bytes() const {
    return quants_offset() + (low_bits + high_bits) * kQuadBytes;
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

constexpr Format stored_as(Format format) {
  return format == Format::kInt8 ? Format::kQ8_0 : format;
}

constexpr QuantLayout quant_layout(Format format) {
  return kQuantLayouts[int(stored_as(format)) - kFirstQuantised];
}

// A superblock's inputs, and its size per channel in a file. For float types it is one block.
constexpr int superblock_inputs(Format format) {
  return kBlock * (is_quantised(format) ? quant_layout(format).superblock_blocks : 1);
}
constexpr int superblock_file_bytes(Format format) {
  if (is_quantised(format)) return quant_layout(format).file_bytes;
  return kBlock * (format == Format::kF32 ? 4 : 2);
}

// A packed block, without a header that is kept apart.
constexpr int packed_block_bytes(Format format) {
  if (is_quantised(format)) return quant_layout(format).block_bytes();
  return format == Format::kBf12 ? kBlock * kPanel * 3 / 2 : kPanel * superblock_file_bytes(format);
}

struct Bf12Header {
  uint32_t first_exception;  // a line of Bf12Exceptions
  uint8_t table;
  uint8_t exception_quads;  // a bit for each
  uint16_t unused;
};

// Lines of 64 bytes, which all BF12 matrices of a model share.
struct Bf12Exceptions {
  uint8_t* lines;
  int64_t capacity;
  int64_t* used;
};

struct Streams {
  uint8_t* data;
  int64_t stride;

  uint8_t* unit(uint64_t index, int bytes) const {
    return data + index % kStreams * stride + index / kStreams * bytes;
  }
  uint8_t* headers() const { return data + kStreams * stride; }
};

struct Matrix {
  Format format;
  int channels;
  int inputs;
  uint8_t* data;
  Bf12Exceptions exceptions;
  // An odd number of cache lines, so that the streams do not compete for cache sets or DRAM banks.
  int64_t stream_stride = round_up(stream_bytes(), 64) | 64;
  int first_panel = 0;  // of a slice, in the whole matrix

  int panels() const { return ceil_div(channels, kPanel); }
  int blocks() const { return ceil_div(inputs, kBlock); }
  int64_t total_blocks() const { return int64_t{panels()} * blocks(); }
  int block_bytes() const { return packed_block_bytes(format); }
  int64_t stream_bytes() const {
    const int units_per_block = is_quantised(format) ? 1 : kQuads;
    return ceil_div(total_blocks() * units_per_block, kStreams) * block_bytes() / units_per_block;
  }
  int64_t bytes() const {
    const int header_bytes = format == Format::kBf12 ? sizeof(Bf12Header)
                             : superblock_inputs(format) > kBlock
                                 ? quant_layout(format).header_bytes() / 8
                                 : 0;
    return kStreams * stream_stride + total_blocks() * header_bytes;
  }

  Streams streams() const { return {data, stream_stride}; }
  // Blocks are numbered through the whole matrix.
  int64_t first_block(int panel) const { return int64_t{first_panel + panel} * blocks(); }
  // How far the first stream has been read when a block's turn comes. For prefetching.
  const uint8_t* position(int64_t block) const { return data + block * block_bytes() / kStreams; }

  Matrix slice(int first, int count) const {
    Matrix part = *this;
    part.first_panel += first, part.channels = count * kPanel;
    return part;
  }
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

// Packs rows of the matrix's own format into it.
template <Isa>
void pack_rows(const SourceRows& rows, const Matrix& matrix);

// Makes a Q8_0, INT8 or Q4_0 matrix from an F32, F16, BF16 or Q8_0 one of the same shape.
template <Isa>
void quantise_matrix(const Matrix& from, const Matrix& to);

// Makes a BF12 matrix from a BF16 one of the same shape. False if the exceptions are full.
template <Isa>
bool compress_matrix(const Matrix& bf16, const Matrix& matrix);

// Dequantises one channel, for an embedding lookup.
template <Isa>
void unpack_channel(const Matrix& matrix, int channel, float* out);

}  // namespace unpad
