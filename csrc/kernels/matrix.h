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
//   quantised  see QuantLayout in formats.h
//
// A quad is 4 consecutive inputs: what one 32-bit lane of an int8 dot product consumes.
//
// The blocks lie in one or more sequential streams (streams.h). Headers that are not part of a
// block follow the streams.
#pragma once

#include "kernels/formats.h"
#include "kernels/rows.h"

namespace unpad {

constexpr int kMaxStreams = 4;

// A Zen 3 core reads 4 streams up to half again as fast as one. A Zen 5 reads one a fifth faster.
constexpr int stream_count(Isa isa) { return base_isa(isa) == Isa::kAvx2 ? kMaxStreams : 1; }

struct Bf12Header {
  uint32_t first_exception;  // a line of Bf12Exceptions
  uint8_t table;
  uint8_t exception_quads;  // a bit for each
  uint16_t unused;
};

// What a panel keeps outside its blocks.
constexpr int64_t panel_header_bytes(Format format, int64_t blocks) {
  if (!is_quantised(format)) return format == Format::kBf12 ? blocks * sizeof(Bf12Header) : 0;
  const QuantLayout q = quant_layout(format);
  if (q.has_channel_factors()) return kPanel * sizeof(float);
  return q.header_apart() ? blocks / q.superblock_blocks * q.header_bytes() : 0;
}

// Lines of 64 bytes, which all BF12 matrices of a model share.
struct Bf12Exceptions {
  uint8_t* lines;
  int64_t capacity;
  int64_t* used;
};

struct Matrix {
  Format format;
  int channels;
  int inputs;
  uint8_t* data;
  Bf12Exceptions exceptions;
  // An odd number of cache lines, so that the streams do not compete for cache sets or DRAM banks.
  // A lone stream runs on through the others' room, so a matrix has one size on every ISA.
  int64_t stream_stride = round_up(stream_bytes(), 64) | 64;
  int first_panel = 0;  // of a slice, in the whole matrix

  int panels() const { return ceil_div(channels, kPanel); }
  int blocks() const { return ceil_div(inputs, kBlock); }
  int64_t total_blocks() const { return int64_t{panels()} * blocks(); }
  int block_bytes() const { return packed_block_bytes(format); }
  int64_t stream_bytes() const {
    const int units_per_block = is_quantised(format) ? 1 : kQuads;
    return ceil_div(total_blocks() * units_per_block, kMaxStreams) * block_bytes() /
           units_per_block;
  }
  int64_t bytes() const {
    return kMaxStreams * stream_stride + panels() * panel_header_bytes(format, blocks());
  }

  uint8_t* headers() const { return data + kMaxStreams * stream_stride; }
  // Blocks are numbered through the whole matrix.
  int64_t first_block(int panel) const { return int64_t{first_panel + panel} * blocks(); }
  // A panel's 32 factors, if the format has them.
  float* channel_factors(int panel) const {
    return (float*)headers() + int64_t{first_panel + panel} * kPanel;
  }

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

// Makes a Q8_0, INT8, Q5_0 or Q4_0 matrix from an F32, F16, BF16 or Q8_0 one of the same shape.
template <Isa>
void quantise_matrix(const Matrix& from, const Matrix& to);

// Makes a BF12 matrix from a BF16 one of the same shape. False if the exceptions are full.
template <Isa>
bool compress_matrix(const Matrix& bf16, const Matrix& matrix);

// Dequantises one channel, for an embedding lookup.
template <Isa>
void unpack_channel(const Matrix& matrix, int channel, float* out);

// Dequantises `count` superblocks in a file's layout.
template <Isa>
void dequantise(Format format, const uint8_t* from, int64_t count, float* out);

}  // namespace unpad
