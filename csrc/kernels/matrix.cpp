#include "kernels/matrix.h"

#include <algorithm>

#include "kernels/bf12.h"
#include "kernels/coded_weights.h"
#include "kernels/float_microkernel.h"
#include "kernels/gguf_blocks.h"

namespace unpad {
using namespace simd;

namespace {

template <Format kFormat, class Element>
void pack_floats(const uint8_t* from, int64_t bytes, const Matrix& matrix, int64_t block,
                 int lane) {
  constexpr int kQuadSize = packed_block_bytes(kFormat) / kQuads, kPerChannel = kQuadSize / kPanel;
  const Streams quads{streams_of(matrix).unit(block * kQuads, kQuadSize), matrix.stream_stride};
  uint8_t padded[kBlock * sizeof(float)];
  if (bytes < kQuads * kPerChannel) {
    std::fill(std::copy_n(from, bytes, padded), std::end(padded), 0);
    from = padded;
  }
  for (int quad = 0; quad < kQuads; ++quad) {
    uint8_t* to = quads.unit(quad, kQuadSize) + lane * sizeof(Element);
    for (int at = 0; at < kPerChannel; at += sizeof(Element), from += sizeof(Element))
      store(to + at * kPanel, load<Element>(from));
  }
}

template <int kBits>
UNPAD_INLINE void pack_plane(const uint8_t* quants, int from_bit, uint8_t* plane) {
  UNPAD_UNROLL
  for (int row = 0; row < kBits; ++row) {
    uint32_t bytes = 0;
    UNPAD_UNROLL
    for (int quad = row; quad < kQuads; quad += kBits) {
      const uint32_t mask = ((1u << kBits) - 1) * 0x01010101u;
      bytes |= (load<uint32_t>(quants + 4 * quad) >> from_bit & mask) << (quad - row);
    }
    store(plane + row * kQuadBytes, bytes);
  }
}

template <Format kFormat>
UNPAD_INLINE void pack_grid(const uint8_t* from, Streams streams, int64_t first_block, int lane) {
  constexpr QuantLayout q = quant_layout(kFormat);
  constexpr GridLayout g = q.grid;
  GridSuperblock superblock;
  read_superblock<kFormat>(from, superblock);
  store(PackedBase<kFormat>(streams, first_block).header + 2 * lane, superblock.scale);
  for (int block = 0; block < q.superblock_blocks; ++block) {
    uint8_t* to = PackedBase<kFormat>(streams, first_block + block).block;
    uint32_t fields = 0, signs = 0;
    int at = 0;
    for (int i = 0; i < g.lookups; ++i, at += g.high_bits) {
      const int index = superblock.indices[block * g.lookups + i];
      to[i * kPanel + lane] = index, fields |= index >> 8 << at;
    }
    for (int group = 0; group < q.groups; ++group, at += g.scale_bits)
      fields |= superblock.sub_scales[block * q.groups + group] << at;
    for (int i = 0; i < g.shared_signs; ++i)
      fields |= (superblock.signs[4 * block + i] & 1) << at++;
    for (int i = 0; i < g.field_bytes; ++i)
      to[g.fields_offset() + i * kPanel + lane] = fields >> 8 * i;
    if (g.shared_signs) continue;
    // The product moves bit i of a nibble to bit 0 of byte i.
    const auto spread = [](uint32_t nibble) { return nibble * 0x204081 & 0x01010101; };
    for (int step = 0; step < 4; ++step) {
      const uint8_t bits = superblock.signs[4 * block + step];
      signs |= (spread(bits & 15) | spread(bits >> 4) << 4) << step;
    }
    if (g.parity) signs = (signs & 0x0fffffff) | fields >> 8 * g.field_bytes << 28;
    store(to + g.lookups * kPanel + 4 * lane, signs);
  }
}

template <Format kFormat>
UNPAD_INLINE void pack_base3(const uint8_t* from, Streams streams, int64_t first_block, int lane) {
  Superblock superblock;
  read_superblock<kFormat>(from, superblock);
  // Four numbers below 243, one in each byte: those of the blocks, then those of the header.
  uint32_t numbers[8 + 5] = {};
  for (int quad = 0; quad < 8 * kQuads; ++quad) {
    const TritPlace place(quad / kQuads, quad % kQuads);
    numbers[place.row < 0 ? quad / kQuads : 8 + place.row] +=
        load<uint32_t>(superblock.quants + 4 * quad) * kPowersOf3[4 - place.digit];
  }
  uint8_t* header = PackedBase<kFormat>(streams, first_block).header;
  store(header + 2 * lane, superblock.scale);
  for (int row = 0; row < 8 + 5; ++row) {
    uint8_t* to = row < 8 ? PackedBase<kFormat>(streams, first_block + row).block
                          : header + 2 * kPanel + (row - 8) * kQuadBytes;
    for (int i = 0; i < 4; ++i)
      to[4 * lane + i] = ceil_div(uint8_t(numbers[row] >> 8 * i) * 256, 243);
  }
}

template <Format kFormat>
UNPAD_INLINE void pack_planes(const uint8_t* from, Streams streams, int64_t first_block, int lane) {
  constexpr QuantLayout q = quant_layout(kFormat);
  Superblock superblock;
  read_superblock<kFormat>(from, superblock);
  if constexpr (stores_signed(q) && q.coding == Coding::kPlanes) {
    for (int i = 0; i < q.superblock_blocks * kBlock; ++i) superblock.quants[i] -= q.zero_point;
  }
  uint8_t* header = PackedBlock<kFormat>(streams, first_block).header;
  if (q.has_header()) store(header + 2 * lane, superblock.scale);
  if (q.has_mins()) store(header + 2 * (kPanel + lane), superblock.minimum);
  for (int block = 0; block < q.superblock_blocks; ++block) {
    uint8_t* to = PackedBlock<kFormat>(streams, first_block + block).block;
    for (int row = 0; row < q.sub_scale_rows(); ++row) {
      const int8_t* sub_scales = row < q.groups ? superblock.sub_scales : superblock.sub_mins;
      to[row * kPanel + lane] = sub_scales[block * q.groups + row % q.groups];
    }
    uint8_t* planes = to + q.quants_offset() + 4 * lane;
    pack_plane<q.low_bits>(superblock.quants + block * kBlock, 0, planes);
    pack_plane<q.high_bits>(superblock.quants + block * kBlock, q.low_bits,
                            planes + q.low_bits * kQuadBytes);
  }
}

// Calls pack(source superblock, its bytes, the matrix, its first block there, lane). Takes 16 rows
// at a time, because they write to the same cache lines of the panel.
template <class Pack>
void for_each_superblock(const SourceRows& rows, const Matrix& matrix, const Pack& pack) {
  const int64_t file_bytes = superblock_file_bytes(rows.format);
  const int size = superblock_inputs(matrix.format) / kBlock, superblocks = matrix.blocks() / size;
  for (int start = 0; start < rows.count; start += 16) {
    const int count = std::min(16, rows.count - start);
    int64_t first_blocks[16];
    int lanes[16];
    for (int i = 0; i < count; ++i) {
      first_blocks[i] = matrix.first_block(rows.channel(start + i) / kPanel);
      lanes[i] = rows.channel(start + i) % kPanel;
    }
    for (int superblock = 0; superblock < superblocks; ++superblock) {
      const uint8_t* from = rows.data + start * rows.row_bytes + superblock * file_bytes;
      const int64_t bytes = std::min(file_bytes, rows.row_bytes - superblock * file_bytes);
      for (int i = 0; i < count; ++i, from += rows.row_bytes)
        pack(from, bytes, matrix, first_blocks[i] + superblock * size, lanes[i]);
    }
  }
}

template <class Weights>
void unpack_floats(const Matrix& matrix, int64_t first_block, int lane, float* out) {
  const Streams streams = streams_of(matrix);
  for (int start = 0, inputs = matrix.inputs; start < inputs; start += 4) {
    const uint8_t* quad =
        streams.unit(first_block * kQuads + start / 4, Weights::kBlockBytes / kQuads);
    UNPAD_UNROLL
    for (int i = 0; i < 4; ++i) {
      if (start + i >= inputs) break;
      if constexpr (std::is_same_v<Weights, F32Weights>)
        out[start + i] = load<float>(quad + (i * kPanel + lane) * sizeof(float));
      else
        out[start + i] = Weights::at(quad, i / 2, i % 2, lane / kLanes)[lane % kLanes];
    }
  }
}

void unpack_bf12(const Matrix& matrix, int64_t first_block, int lane, float* out) {
  const int vector = lane / kLanes;
  for (int index = 0; index < matrix.blocks(); ++index) {
    const Bf12Block block(matrix, first_block + index);
    for (int pair = 0; pair < kBlock / 2; ++pair) {
      U32 pairs[2];
      block.part<2>(block.quad(pair / 2), vector & ~1).pairs(pair % 2, 0, pairs);
      for (int odd = 0; odd < 2; ++odd) *out++ = widen_bf16(pairs[vector % 2], odd)[lane % kLanes];
    }
  }
}

}  // namespace

template <>
void pack_rows<kIsa>(const SourceRows& rows, const Matrix& matrix) {
  if (matrix.format == Format::kF32)
    return for_each_superblock(rows, matrix, pack_floats<Format::kF32, uint32_t>);
  if (matrix.format == Format::kF16)
    return for_each_superblock(rows, matrix, pack_floats<Format::kF16, uint16_t>);
  if (matrix.format == Format::kBf16)
    return for_each_superblock(rows, matrix, pack_floats<Format::kBf16, uint32_t>);
  with_format(matrix.format, [&]<Format kFormat>() {
    for_each_superblock(
        rows, matrix, [&](const uint8_t* from, int64_t, const Matrix& to, int64_t block, int lane) {
          constexpr Coding kCoding = quant_layout(kFormat).coding;
          if constexpr (kCoding == Coding::kGrid)
            pack_grid<kFormat>(from, streams_of(to), block, lane);
          else if constexpr (kCoding == Coding::kBase3)
            pack_base3<kFormat>(from, streams_of(to), block, lane);
          else
            pack_planes<kFormat>(from, streams_of(to), block, lane);
        });
  });
  if (!quant_layout(matrix.format).has_channel_factors()) return;
  for (int row = 0; row < rows.count; ++row) {
    const int64_t channel = rows.channel(row);
    matrix.channel_factors(channel / kPanel)[channel % kPanel] =
        channel_factor(rows.format, rows.data + row * rows.row_bytes);
  }
}

template <>
void unpack_channel<kIsa>(const Matrix& matrix, int channel, float* out) {
  const int64_t first = matrix.first_block(channel / kPanel);
  const int panel_lane = channel % kPanel, vector = panel_lane / kLanes, lane = panel_lane % kLanes;
  if (matrix.format == Format::kF32)
    return unpack_floats<F32Weights>(matrix, first, panel_lane, out);
  if (matrix.format == Format::kF16)
    return unpack_floats<F16Weights>(matrix, first, panel_lane, out);
  if (matrix.format == Format::kBf16)
    return unpack_floats<Bf16Weights>(matrix, first, panel_lane, out);
  if (matrix.format == Format::kBf12) return unpack_bf12(matrix, first, panel_lane, out);
  with_format(matrix.format, [&]<Format kFormat>() {
    constexpr QuantLayout q = quant_layout(kFormat);
    using Unpacked = UnpackedOf<LoaderOf<kFormat>>;
    alignas(64) uint8_t unpacked[Unpacked::kRows * kQuadBytes];
    const Unpacked block({unpacked, 0}, 0);
    const float factor =
        q.has_channel_factors() ? matrix.channel_factors(channel / kPanel)[panel_lane] : 1;
    for (int index = 0; index < matrix.blocks(); ++index) {
      LoaderOf<kFormat>(streams_of(matrix), first + index).unpack(vector, block);
      for (int quad = 0; quad < kQuads; ++quad) {
        const int group = quad * q.groups / kQuads;
        const float scale = block.scales(group, vector)[lane];
        const float minimum = q.has_mins() ? block.mins(group, vector)[lane] : 0;
        const uint32_t quants = block.quants(quad, vector)[lane];
        for (int i = 0; i < 4; ++i) {
          const uint8_t quant = quants >> 8 * i;
          *out++ = (scale * (stores_signed(q) ? int8_t(quant) : quant - q.zero_point) + minimum) *
                   factor;
        }
      }
    }
  });
}

}  // namespace unpad
