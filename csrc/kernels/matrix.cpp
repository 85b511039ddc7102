#include "kernels/matrix.h"

#include <algorithm>
#include <cmath>

#include "kernels/float_matmul.h"
#include "kernels/gguf_blocks.h"
#include "kernels/quantised_weights.h"

namespace unpad {
using namespace simd;

namespace {

float from_half(const uint8_t* half) {
  const uint16_t lanes[kLanes] = {load<uint16_t>(half)};
  return load_half(lanes)[0];
}

void to_half(float value, uint8_t* half) {
  uint16_t lanes[kLanes];
  store_half(lanes, splat(value));
  store(half, lanes[0]);
}

template <class Element>
void pack_floats(const uint8_t* from, int64_t bytes, uint8_t* block, int lane) {
  for (int64_t at = 0; at < bytes; at += sizeof(Element)) {
    Element element = 0;  // a BF16 row of odd length ends inside a pair
    if (at + int(sizeof element) <= bytes)
      element = load<Element>(from + at);
    else
      std::memcpy(&element, from + at, bytes - at);
    store(block + at * kPanel + lane * sizeof element, element);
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
UNPAD_INLINE void pack_superblock(const uint8_t* from, uint8_t* to, int lane) {
  constexpr QuantLayout q = quant_layout(kFormat);
  Superblock superblock;
  read_superblock<kFormat>(from, superblock);
  if constexpr (stores_signed(q) && !q.codebook) {
    for (int i = 0; i < q.superblock_blocks * kBlock; ++i) superblock.quants[i] -= q.zero_point;
  }
  store(to + 2 * lane, superblock.scale);
  if (q.has_mins()) store(to + 2 * (kPanel + lane), superblock.minimum);
  to += q.header_bytes();
  for (int block = 0; block < q.superblock_blocks; ++block, to += q.block_bytes()) {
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

void dequantise_block(Format format, const uint8_t* block, float* __restrict values) {
  if (format == Format::kF32) {
    std::memcpy(values, block, kBlock * sizeof(float));
  } else if (format == Format::kF16) {
    for (int i = 0; i < kBlock; i += kLanes)
      store(values + i, load_half((const uint16_t*)block + i));
  } else if (format == Format::kBf16) {
    for (int i = 0; i < kBlock; ++i)
      store(values + i, uint32_t{load<uint16_t>(block + 2 * i)} << 16);
  } else {
    const float scale = from_half(block);
    for (int i = 0; i < kBlock; i += kLanes)
      store(values + i, to_float(load_int8(block + 2 + i)) * scale);
  }
}

// Rounds as ggml's reference quantiser does, so quant= gives the same weights as a converted file.
void quantise_block(Format format, const float* values, uint8_t* block) {
  F32 vmax{}, vmin{}, not_finite{};
  for (int i = 0; i < kBlock; i += kLanes) {
    const F32 x = load(values + i);
    vmax = max(x, vmax), vmin = min(x, vmin), not_finite += x - x;
  }
  const float high = reduce_max(vmax), low = -reduce_max(-vmin);
  float signed_amax = high > -low ? high : low;
  if (high == -low && high > 0)
    signed_amax =
        *std::find_if(values, values + kBlock, [&](float x) { return std::abs(x) == high; });
  const bool nibbles = format == Format::kQ4_0;
  const float scale = nibbles ? signed_amax / -8 : std::abs(signed_amax) / 127;
  to_half(scale + reduce_sum(not_finite), block);

  int8_t quants[kBlock];
  const float inverse = std::abs(scale) > 1e-30f ? 1 / scale : 0;
  for (int i = 0; i < kBlock; i += kLanes) {
    F32 x = load(values + i) * inverse;
    x = nibbles ? min(x + 8.5f, splat(15)) : x + (x < 0 ? splat(-0.49999997f) : splat(0.49999997f));
    store_int8(quants + i, __builtin_convertvector(max(x, splat(-128)), I32));
  }
  if (!nibbles) std::memcpy(block + 2, quants, kBlock);
  for (int i = 0; nibbles && i < kBlock / 2; ++i) block[2 + i] = quants[i] | quants[i + 16] << 4;
}

// Calls pack(source superblock, its bytes, packed superblock, lane). Takes 16 rows at a time,
// because they write to the same cache lines of the panel.
template <class Pack>
void for_each_superblock(const SourceRows& rows, const Matrix& matrix, const Pack& pack) {
  const int64_t file_bytes = superblock_file_bytes(rows.format);
  const int64_t packed_bytes = matrix.superblock_bytes();
  const int superblocks = matrix.superblocks();
  for (int start = 0; start < rows.count; start += 16) {
    const int count = std::min(16, rows.count - start);
    uint8_t* panels[16];
    int lanes[16];
    for (int i = 0; i < count; ++i) {
      panels[i] = matrix.panel(rows.channel(start + i) / kPanel);
      lanes[i] = rows.channel(start + i) % kPanel;
    }
    for (int superblock = 0; superblock < superblocks; ++superblock) {
      const uint8_t* from = rows.data + start * rows.row_bytes + superblock * file_bytes;
      const int64_t bytes = std::min(file_bytes, rows.row_bytes - superblock * file_bytes);
      for (int i = 0; i < count; ++i, from += rows.row_bytes)
        pack(from, bytes, panels[i] + superblock * packed_bytes, lanes[i]);
    }
  }
}

template <class Weights>
void unpack_floats(const uint8_t* panel, int inputs, int lane, float* out) {
  for (int i = 0; i < inputs; ++i)
    out[i] = Weights::at(panel, i / 2, i % 2, lane / kLanes)[lane % kLanes];
}

}  // namespace

template <>
void pack_rows<kIsa>(const SourceRows& rows, const Matrix& matrix) {
  if (matrix.format == Format::kF16)
    return for_each_superblock(rows, matrix, pack_floats<uint16_t>);
  if (!is_quantised(matrix.format)) return for_each_superblock(rows, matrix, pack_floats<uint32_t>);
  with_format(matrix.format, [&]<Format kFormat>() {
    for_each_superblock(rows, matrix, [&](const uint8_t* from, int64_t, uint8_t* to, int lane) {
      uint8_t converted[superblock_file_bytes(Format::kQ8_0)];
      if constexpr (kFormat == Format::kQ8_0 || kFormat == Format::kQ4_0) {
        if (rows.format != kFormat) {
          float values[kBlock];
          dequantise_block(rows.format, from, values);
          quantise_block(kFormat, values, converted);
          from = converted;
        }
      }
      pack_superblock<kFormat>(from, to, lane);
    });
  });
}

template <>
void unpack_channel<kIsa>(const Matrix& matrix, int channel, float* out) {
  const uint8_t* panel = matrix.panel(channel / kPanel);
  const int panel_lane = channel % kPanel, vector = panel_lane / kLanes, lane = panel_lane % kLanes;
  if (matrix.format == Format::kF32)
    return unpack_floats<F32Weights>(panel, matrix.inputs, panel_lane, out);
  if (matrix.format == Format::kF16)
    return unpack_floats<F16Weights>(panel, matrix.inputs, panel_lane, out);
  if (matrix.format == Format::kBf16)
    return unpack_floats<Bf16Weights>(panel, matrix.inputs, panel_lane, out);
  with_format(matrix.format, [&]<Format kFormat>() {
    constexpr QuantLayout q = quant_layout(kFormat);
    for (int index = 0; index < matrix.blocks(); ++index) {
      const PackedBlock<kFormat> block(panel, index);
      for (int quad = 0; quad < kQuads; ++quad) {
        const int group = quad * q.groups / kQuads;
        const float scale = block.scales(group, vector)[lane];
        const float minimum = q.has_mins() ? block.mins(group, vector)[lane] : 0;
        const uint32_t quants = block.quants(quad, vector)[lane];
        for (int i = 0; i < 4; ++i) {
          const uint8_t quant = quants >> 8 * i;
          *out++ = scale * (stores_signed(q) ? int8_t(quant) : quant - q.zero_point) + minimum;
        }
      }
    }
  });
}

}  // namespace unpad
