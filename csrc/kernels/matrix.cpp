#include "kernels/matrix.h"

#include <algorithm>
#include <cmath>

#include "simd/simd.h"

namespace unpad {
using namespace simd;

namespace {

constexpr int kLargestBlock = channel_block_bytes(Format::kF32);
constexpr uint32_t kSignBits = 0x80808080;

float from_half(const uint8_t* half) {
  const uint16_t lanes[kLanes] = {load<uint16_t>(half)};
  return load_half(lanes)[0];
}

void to_half(float value, uint8_t* half) {
  uint16_t lanes[kLanes];
  store_half(lanes, splat(value));
  store(half, lanes[0]);
}

// Between one channel's block in file order and its place in a strip's block.
template <bool kPack>
UNPAD_INLINE void move_block(Format format, uint8_t* file, uint8_t* packed, int lane) {
  const auto move = [&]<class Unit>(uint8_t* from, uint8_t* to, int units, Unit flip) {
    for (int unit = 0; unit < units; ++unit) {
      uint8_t* in_file = from + unit * sizeof(Unit);
      uint8_t* in_strip = to + (unit * kStrip + lane) * sizeof(Unit);
      store(kPack ? in_strip : in_file, Unit(load<Unit>(kPack ? in_file : in_strip) ^ flip));
    }
  };
  if (is_quantised(format)) move(file, packed, 1, uint16_t{0});
  switch (format) {
    case Format::kF32:
      return move(file, packed, 32, uint32_t{0});
    case Format::kF16:
      return move(file, packed, 32, uint16_t{0});
    case Format::kBf16:
      return move(file, packed, 16, uint32_t{0});
    case Format::kQ8_0:
      return move(file + 2, packed + 2 * kStrip, 8, kSignBits);
    case Format::kQ4_0:
      return move(file + 2, packed + 2 * kStrip, 4, uint32_t{0});
  }
}

void decode_block(Format format, const uint8_t* block, float* __restrict values) {
  const float scale = is_quantised(format) ? from_half(block) : 1;
  switch (format) {
    case Format::kF32:
      std::memcpy(values, block, kBlock * sizeof(float));
      break;
    case Format::kF16:
      for (int i = 0; i < kBlock; i += kLanes)
        store(values + i, load_half((const uint16_t*)block + i));
      break;
    case Format::kBf16:
      for (int i = 0; i < kBlock; ++i)
        store(values + i, uint32_t{load<uint16_t>(block + 2 * i)} << 16);
      break;
    case Format::kQ8_0:
      for (int i = 0; i < kBlock; ++i) values[i] = scale * int8_t(block[2 + i]);
      break;
    case Format::kQ4_0:
      for (int i = 0; i < kBlock / 2; ++i) {
        values[i] = scale * ((block[2 + i] & 15) - 8);
        values[i + 16] = scale * ((block[2 + i] >> 4) - 8);
      }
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

}  // namespace

template <>
void pack_rows<kIsa>(const StoredRows& rows, const Matrix& matrix) {
  const int stored_bytes = channel_block_bytes(rows.format);
  for (int start = 0; start < rows.count; start += 16) {
    const int count = std::min(16, rows.count - start);
    uint8_t* strips[16];
    int lanes[16];
    for (int i = 0; i < count; ++i) {
      strips[i] = matrix.strip(rows.channel(start + i) / kStrip);
      lanes[i] = rows.channel(start + i) % kStrip;
    }
    for (int64_t block = 0; block < matrix.blocks(); ++block) {
      const int64_t left = rows.row_bytes - block * stored_bytes;
      for (int i = 0; i < count; ++i) {
        auto* source = const_cast<uint8_t*>(rows.data) + (start + i + 1) * rows.row_bytes - left;
        uint8_t padded[kLargestBlock], converted[kLargestBlock];
        if (left < stored_bytes) {
          std::memset(padded, 0, sizeof padded);
          source = static_cast<uint8_t*>(std::memcpy(padded, source, left));
        }
        if (rows.format != matrix.format) {
          float values[kBlock];
          decode_block(rows.format, source, values);
          quantise_block(matrix.format, values, source = converted);
        }
        move_block<true>(matrix.format, source, strips[i] + block * matrix.block_bytes(), lanes[i]);
      }
    }
  }
}

template <>
void unpack_channel<kIsa>(const Matrix& matrix, int channel, float* out) {
  uint8_t* packed = matrix.strip(channel / kStrip);
  for (int start = 0; start < matrix.inputs; start += kBlock, packed += matrix.block_bytes()) {
    uint8_t block[kLargestBlock];
    float values[kBlock];
    move_block<false>(matrix.format, block, packed, channel % kStrip);
    decode_block(matrix.format, block, values);
    std::copy_n(values, std::min(kBlock, matrix.inputs - start), out + start);
  }
}

}  // namespace unpad
