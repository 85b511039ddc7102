// The formats of weight matrices, and the packed layout of a block of each quantised one.
#pragma once

#include <cstdint>
#include <iterator>

namespace unpad {

constexpr int kPanel = 32;
constexpr int kBlock = 32;
constexpr int kQuads = kBlock / 4;
constexpr int kQuadBytes = kPanel * 4;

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
  kMxfp4,
  kNvfp4,
  kQ1_0,
  kQ2_0,
  kTq1_0,
  kTq2_0,
  kIq1S,
  kIq1M,
  kIq2Xxs,
  kIq2Xs,
  kIq2S,
  kIq3Xxs,
  kIq3S,
  // Stored as Q8_0, but made only at load: all blocks of a channel have one scale, and the first
  // two inputs of a block's quads have a norm of at most kInt8MaxNorm, as do the last two.
  kInt8,
  // Stored as NVFP4. In its source rows, a float follows each superblock: the channel's factor.
  kNvfp4Scaled,
};
constexpr int kInt8MaxNorm = 208, kInt8MaxInputs = 1 << 16;
constexpr int kFirstQuantised = int(Format::kQ8_0), kFormats = int(Format::kIq3S) + 1;

constexpr bool is_quantised(Format format) { return int(format) >= kFirstQuantised; }

// How a block stores its quants.
enum class Coding {
  kPlanes,    // in bit planes
  kSigns,     // in one plane, whose bits stand for 0 and 2
  kCodebook,  // in one plane of 4-bit indices into the type's codebook
  kBase3,     // five to a byte: quads 0 to 4 in the block, and the rest after the header's scales
  kGrid,      // see GridLayout
};

enum class Scaling {
  kHalf,       // the header's f16 scale
  kSubScaled,  // that, times a sub-scale
  // No header. A signed byte for each group is the scale's exponent, and 0 or 3 bits of mantissa.
  kE8M0,
  kE5M3,
};

// The IQ1, IQ2 and IQ3 types, in which an index into a grid gives the magnitudes of 4 or 8 weights.
// A block has three parts:
//
//   [lookups][32 channels]       the low byte of each index
//   [32 channels][4]             except in IQ1, the signs: that of input 4q + i is bit
//                                q / 2 + q % 2 * 4 of byte i
//   [field_bytes][32 channels]   a channel's fields, from bit 0 up: the rest of each index, the
//                                sub-scales, and IQ1's signs, each of which serves 8 or 32 weights
//
// With `parity`, every 8 weights have an even number of minus signs. The top four sign bits follow
// from that, so they hold the last four bits of the fields.
struct GridLayout {
  int lookups = 0, high_bits = 0;
  int field_bytes = 0, scale_bits = 0;
  float unit = 0;  // sub-scale s multiplies the header's scale by (2 s + 1) unit
  bool parity = false;
  int shared_signs = 0;  // per block

  constexpr int fields_offset() const { return lookups * kPanel + (shared_signs ? 0 : kQuadBytes); }
};

// The packed layout of a GGUF quantised type. Each weight is an unsigned quant, and each group of
// 16 or 32 inputs has a scale: weight = scale * (quant - zero_point), or scale * quant + min. (On
// Arm, 8-bit quants are signed: see stores_signed.)
//
// A superblock is 1 to 8 blocks. Its header is an f16 scale per channel, then an f16 min if the
// type has one; a lone block starts with it. With sub-scales, each block starts with int8
// sub-scales (and sub-mins), one per group and channel, which multiply the f16 values. The quants
// follow, in one or two bit planes. A plane of b bits is [b][32 channels][4] bytes, and holds quad
// q in row q % b, at bit q / b * b.
struct QuantLayout {
  int file_bytes;  // of one channel's superblock in a GGUF file
  int superblock_blocks;
  int low_bits, high_bits;
  int groups;      // per block
  int zero_point;  // 0 for a type with mins
  Scaling scaling = Scaling::kHalf;
  Coding coding = Coding::kPlanes;
  GridLayout grid = {};

  constexpr bool has_mins() const { return zero_point == 0; }
  constexpr bool has_byte_quants() const { return zero_point == 128; }
  constexpr bool has_header() const { return scaling <= Scaling::kSubScaled; }
  constexpr bool header_apart() const { return has_header() && superblock_blocks > 1; }
  // A float for each channel multiplies its whole row.
  constexpr bool has_channel_factors() const { return scaling == Scaling::kE5M3; }
  // Q2_K's sub-scale and sub-min are four bits each.
  constexpr bool scale_and_min_share_byte() const { return has_mins() && low_bits == 2; }
  constexpr int sub_scale_rows() const {
    if (scaling == Scaling::kHalf) return 0;
    return groups * (has_mins() && !scale_and_min_share_byte() ? 2 : 1);
  }
  constexpr int header_bytes() const {
    return kPanel * (has_mins() ? 4 : 2) + (coding == Coding::kBase3 ? 5 * kQuadBytes : 0);
  }
  constexpr int quants_offset() const {
    return has_header() && !header_apart() ? header_bytes() : sub_scale_rows() * kPanel;
  }
  constexpr int block_bytes() const {
    if (coding == Coding::kGrid) return grid.fields_offset() + grid.field_bytes * kPanel;
    return quants_offset() + (low_bits + high_bits) * kQuadBytes;
  }
};

constexpr QuantLayout grid_type(int file_bytes, int groups, int zero_point, GridLayout grid) {
  return {file_bytes, 8, 0, 0, groups, zero_point, Scaling::kSubScaled, Coding::kGrid, grid};
}

constexpr QuantLayout kQuantLayouts[] = {
    {34, 1, 8, 0, 1, 128},                                           // Q8_0
    {18, 1, 4, 0, 1, 8},                                             // Q4_0
    {20, 1, 4, 0, 1, 0},                                             // Q4_1
    {22, 1, 4, 1, 1, 16},                                            // Q5_0
    {24, 1, 4, 1, 1, 0},                                             // Q5_1
    {18, 1, 4, 0, 1, 128, Scaling::kHalf, Coding::kCodebook},        // IQ4_NL
    {136, 8, 4, 0, 1, 128, Scaling::kSubScaled, Coding::kCodebook},  // IQ4_XS
    {84, 8, 2, 0, 2, 0, Scaling::kSubScaled},                        // Q2_K
    {110, 8, 2, 1, 2, 4, Scaling::kSubScaled},                       // Q3_K
    {144, 8, 4, 0, 1, 0, Scaling::kSubScaled},                       // Q4_K
    {176, 8, 4, 1, 1, 0, Scaling::kSubScaled},                       // Q5_K
    {210, 8, 4, 2, 2, 32, Scaling::kSubScaled},                      // Q6_K
    {17, 1, 4, 0, 1, 12, Scaling::kE8M0, Coding::kCodebook},         // MXFP4
    {36, 2, 4, 0, 2, 12, Scaling::kE5M3, Coding::kCodebook},         // NVFP4
    {18, 4, 1, 0, 1, 1, Scaling::kHalf, Coding::kSigns},             // Q1_0
    {18, 2, 2, 0, 1, 1},                                             // Q2_0
    {54, 8, 1, 0, 1, 1, Scaling::kHalf, Coding::kBase3},             // TQ1_0
    {66, 8, 2, 0, 1, 1},                                             // TQ2_0
    grid_type(50, 1, 9, {4, 3, 2, 3, 0.125f, false, 1}),             // IQ1_S
    grid_type(56, 2, 9, {4, 3, 3, 3, 0.125f, false, 4}),             // IQ1_M
    grid_type(66, 1, 43, {4, 0, 0, 4, 0.125f, true}),                // IQ2_XXS
    grid_type(74, 2, 43, {4, 1, 1, 4, 0.125f, true}),                // IQ2_XS
    grid_type(82, 2, 43, {4, 2, 2, 4, 0.125f}),                      // IQ2_S
    grid_type(98, 1, 62, {8, 0, 0, 4, 0.25f, true}),                 // IQ3_XXS
    grid_type(110, 1, 15, {8, 1, 2, 4, 1}),                          // IQ3_S
};
static_assert(std::size(kQuantLayouts) == kFormats - kFirstQuantised);

constexpr Format stored_as(Format format) {
  return format == Format::kInt8          ? Format::kQ8_0
         : format == Format::kNvfp4Scaled ? Format::kNvfp4
                                          : format;
}

constexpr QuantLayout quant_layout(Format format) {
  return kQuantLayouts[int(stored_as(format)) - kFirstQuantised];
}

// Whether blocks take so long to decode that no microkernel does it (coded_weights.h).
constexpr bool only_unpacks(Format format) {
  return is_quantised(format) && quant_layout(format).coding >= Coding::kBase3;
}

// A superblock's inputs, and its size per channel in a file. For float types it is one block.
constexpr int superblock_inputs(Format format) {
  return kBlock * (is_quantised(format) ? quant_layout(format).superblock_blocks : 1);
}
constexpr int superblock_file_bytes(Format format) {
  if (!is_quantised(format)) return kBlock * (format == Format::kF32 ? 4 : 2);
  return quant_layout(format).file_bytes + (format == Format::kNvfp4Scaled ? sizeof(float) : 0);
}

// A packed block, without a header that is kept apart.
constexpr int packed_block_bytes(Format format) {
  if (is_quantised(format)) return quant_layout(format).block_bytes();
  return format == Format::kBf12 ? kBlock * kPanel * 3 / 2 : kPanel * superblock_file_bytes(format);
}

}  // namespace unpad
