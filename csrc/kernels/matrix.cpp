#include "kernels/matrix.h"

#include <algorithm>
#include <cmath>

#include "kernels/float_tile.h"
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
    store(block + at * kStrip + lane * sizeof element, element);
  }
}

template <int kBits>
UNPAD_INLINE void pack_plane(const uint8_t* levels, int from_bit, uint8_t* plane) {
  UNPAD_UNROLL
  for (int row = 0; row < kBits; ++row) {
    uint32_t bytes = 0;
    UNPAD_UNROLL
    for (int quad = row; quad < kQuads; quad += kBits) {
      const uint32_t mask = ((1u << kBits) - 1) * 0x01010101u;
      bytes |= (load<uint32_t>(levels + 4 * quad) >> from_bit & mask) << (quad - row);
    }
    store(plane + row * kQuadBytes, bytes);
  }
}

template <Format kFormat>
UNPAD_INLINE void pack_unit(const uint8_t* from, uint8_t* to, int lane) {
  constexpr Quantisation q = quantisation(kFormat);
  Unit unit;
  read_unit<kFormat>(from, unit);
  if constexpr (is_centred(q) && !q.look_up) {
    for (int i = 0; i < q.unit_blocks * kBlock; ++i) unit.levels[i] -= q.zero_point;
  }
  store(to + 2 * lane, unit.scale);
  if (q.has_minima()) store(to + 2 * (kStrip + lane), unit.minimum);
  to += q.header_bytes();
  for (int block = 0; block < q.unit_blocks; ++block, to += q.block_bytes()) {
    for (int row = 0; row < q.multiplier_rows(); ++row) {
      const int8_t* multipliers =
          row < q.groups ? unit.scale_multipliers : unit.minimum_multipliers;
      to[row * kStrip + lane] = multipliers[block * q.groups + row % q.groups];
    }
    uint8_t* planes = to + q.levels_offset() + 4 * lane;
    pack_plane<q.low_bits>(unit.levels + block * kBlock, 0, planes);
    pack_plane<q.high_bits>(unit.levels + block * kBlock, q.low_bits,
                            planes + q.low_bits * kQuadBytes);
  }
}

void decode_block(Format format, const uint8_t* block, float* __restrict values) {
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

// Rounds as GGUF's reference does, so that quant= gives the weights of a converted file.
void quantise_block(Format format, const float* values, uint8_t* block) {
  F32 highest{}, lowest{}, not_finite{};
  for (int i = 0; i < kBlock; i += kLanes) {
    const F32 x = load(values + i);
    highest = max(x, highest), lowest = min(x, lowest), not_finite += x - x;
  }
  const float high = reduce_max(highest), low = -reduce_max(-lowest);
  float extreme = high > -low ? high : low;
  if (high == -low && high > 0)
    extreme = *std::find_if(values, values + kBlock, [&](float x) { return std::abs(x) == high; });
  const bool nibbles = format == Format::kQ4_0;
  const float scale = nibbles ? extreme / -8 : std::abs(extreme) / 127;
  to_half(scale + reduce_sum(not_finite), block);

  int8_t levels[kBlock];
  const float inverse = std::abs(scale) > 1e-30f ? 1 / scale : 0;
  for (int i = 0; i < kBlock; i += kLanes) {
    F32 x = load(values + i) * inverse;
    x = nibbles ? min(x + 8.5f, splat(15)) : x + (x < 0 ? splat(-0.49999997f) : splat(0.49999997f));
    store_int8(levels + i, __builtin_convertvector(max(x, splat(-128)), I32));
  }
  if (!nibbles) std::memcpy(block + 2, levels, kBlock);
  for (int i = 0; nibbles && i < kBlock / 2; ++i) block[2 + i] = levels[i] | levels[i + 16] << 4;
}

// Calls pack(unit in the file, its bytes, unit in the strip, lane). Sixteen rows go together,
// since they share cache lines in the strip.
template <class Pack>
void for_each_unit(const StoredRows& rows, const Matrix& matrix, const Pack& pack) {
  const int64_t file_bytes = unit_file_bytes(rows.format), packed_bytes = matrix.unit_bytes();
  const int units = matrix.units();
  for (int start = 0; start < rows.count; start += 16) {
    const int count = std::min(16, rows.count - start);
    uint8_t* strips[16];
    int lanes[16];
    for (int i = 0; i < count; ++i) {
      strips[i] = matrix.strip(rows.channel(start + i) / kStrip);
      lanes[i] = rows.channel(start + i) % kStrip;
    }
    for (int unit = 0; unit < units; ++unit) {
      const uint8_t* from = rows.data + start * rows.row_bytes + unit * file_bytes;
      const int64_t bytes = std::min(file_bytes, rows.row_bytes - unit * file_bytes);
      for (int i = 0; i < count; ++i, from += rows.row_bytes)
        pack(from, bytes, strips[i] + unit * packed_bytes, lanes[i]);
    }
  }
}

template <class Weights>
void unpack_floats(const uint8_t* strip, int inputs, int lane, float* out) {
  for (int i = 0; i < inputs; ++i)
    out[i] = Weights::at(strip, i / 2, i % 2, lane / kLanes)[lane % kLanes];
}

}  // namespace

template <>
void pack_rows<kIsa>(const StoredRows& rows, const Matrix& matrix) {
  if (matrix.format == Format::kF16) return for_each_unit(rows, matrix, pack_floats<uint16_t>);
  if (!is_quantised(matrix.format)) return for_each_unit(rows, matrix, pack_floats<uint32_t>);
  with_format(matrix.format, [&]<Format kFormat>() {
    for_each_unit(rows, matrix, [&](const uint8_t* from, int64_t, uint8_t* to, int lane) {
      uint8_t converted[unit_file_bytes(Format::kQ8_0)];
      if constexpr (kFormat == Format::kQ8_0 || kFormat == Format::kQ4_0) {
        if (rows.format != kFormat) {
          float values[kBlock];
          decode_block(rows.format, from, values);
          quantise_block(kFormat, values, converted);
          from = converted;
        }
      }
      pack_unit<kFormat>(from, to, lane);
    });
  });
}

template <>
void unpack_channel<kIsa>(const Matrix& matrix, int channel, float* out) {
  const uint8_t* strip = matrix.strip(channel / kStrip);
  const int place = channel % kStrip, vector = place / kLanes, lane = place % kLanes;
  if (matrix.format == Format::kF32)
    return unpack_floats<F32Weights>(strip, matrix.inputs, place, out);
  if (matrix.format == Format::kF16)
    return unpack_floats<F16Weights>(strip, matrix.inputs, place, out);
  if (matrix.format == Format::kBf16)
    return unpack_floats<Bf16Weights>(strip, matrix.inputs, place, out);
  with_format(matrix.format, [&]<Format kFormat>() {
    constexpr Quantisation q = quantisation(kFormat);
    for (int index = 0; index < matrix.blocks(); ++index) {
      const StoredBlock<kFormat> block(strip, index);
      for (int quad = 0; quad < kQuads; ++quad) {
        const int group = quad * q.groups / kQuads;
        const float scale = block.scales(group, vector)[lane];
        const float minimum = q.has_minima() ? block.minima(group, vector)[lane] : 0;
        const uint32_t levels = block.levels(quad, vector)[lane];
        for (int i = 0; i < 4; ++i) {
          const uint8_t level = levels >> 8 * i;
          *out++ = scale * (is_centred(q) ? int8_t(level) : level - q.zero_point) + minimum;
        }
      }
    }
  });
}

}  // namespace unpad
