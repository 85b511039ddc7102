// Quantises packed weights at load. Channels are SIMD lanes, so no horizontal reduction is needed.
#include "kernels/float_microkernel.h"
#include "kernels/quantised_weights.h"

namespace unpad {
using namespace simd;

namespace {

// One vector of channels, for each of a block's inputs.
using Column = F32[kBlock];

template <class Weights>
void read_floats(const Matrix& from, int64_t block, int vector, Column& values) {
  for (int quad = 0; quad < kQuads; ++quad) {
    const uint8_t* at = streams_of(from).unit(block * kQuads + quad, Weights::kBlockBytes / kQuads);
    UNPAD_UNROLL
    for (int i = 0; i < 4; ++i) values[4 * quad + i] = Weights::at(at, i / 2, i % 2, vector);
  }
}

// What turns a stored Q8_0 byte into a signed one, and back.
constexpr uint32_t kQ8SignFlip = kSignedQuants ? 0 : 0x80808080;

void read_q8_0(const Matrix& from, int64_t index, int vector, Column& values) {
  const PackedBlock<Format::kQ8_0> block(streams_of(from), index);
  for (int i = 0; i < kBlock; ++i) {
    const U32 quants = block.quants(i / 4, vector) ^ kQ8SignFlip;
    values[i] = to_float((I32)(quants << (24 - i % 4 * 8)) >> 24) * block.scales(0, vector);
  }
}

// Rounds as ggml's reference quantiser does, so quant= gives the same weights as a converted file.
// NaN if a weight is not finite.
F32 block_scale(const Column& values, Format format) {
  F32 signed_amax{}, amax{}, not_finite{};
  for (F32 x : values) {
    signed_amax = abs(x) > amax ? x : signed_amax;
    amax = max(abs(x), amax), not_finite += x - x;
  }
  const QuantLayout q = quant_layout(format);
  return (q.has_byte_quants() ? amax / 127 : signed_amax / float(-q.zero_point)) + not_finite;
}

// The least f16 scale at which every block of the panel's channels meets INT8's bounds.
template <class Read>
F32 channel_scale(const Matrix& from, int panel, int vector, Read read) {
  F32 scale{}, largest_squares{}, not_finite{};
  for (int block = 0; block < from.blocks(); ++block) {
    Column values;
    read(from, from.first_block(panel) + block, vector, values);
    F32 squares[2]{};
    for (int i = 0; i < kBlock; ++i) squares[i / 2 % 2] += values[i] * values[i];
    const F32 own = block_scale(values, Format::kQ8_0);
    largest_squares = max(max(squares[0], squares[1]), largest_squares);
    scale = max(own, scale), not_finite += own - own;
  }
  // Rounding may add a half to each of 16 weights, and so 2 to their norm.
  for (int lane = 0; lane < kLanes; ++lane)
    scale[lane] =
        std::max(scale[lane], __builtin_sqrtf(largest_squares[lane]) / (kInt8MaxNorm - 2));
  uint16_t halves[kLanes];
  store_half(halves, scale * 1.001f + 0x1p-24f + not_finite);  // so that it is not rounded down
  return load_half(halves);
}

template <Format kFormat>
void write_quants(const Column& values, F32 scale, const Matrix& to, int64_t index, int vector) {
  constexpr QuantLayout q = quant_layout(kFormat);
  constexpr bool kNibbles = q.low_bits == 4;
  const F32 inverse = abs(scale) > 1e-30f ? 1 / scale : F32{};
  uint8_t* block = PackedBlock<kFormat>(streams_of(to), index).block;
  store_half((uint16_t*)block + vector * kLanes, scale);

  U32 rows[q.low_bits + q.high_bits] = {};
  UNPAD_UNROLL
  for (int i = 0; i < kBlock; ++i) {
    F32 x = values[i] * inverse;
    x = kNibbles ? min(x + (q.zero_point + 0.5f), splat(2 * q.zero_point - 1))
                 : x + (x < 0 ? splat(-0.49999997f) : splat(0.49999997f));
    const U32 quants = (U32) __builtin_convertvector(max(x, splat(-128)), I32);
    const U32 low = quants & ((1 << q.low_bits) - 1);
    rows[i / 4 % q.low_bits] |= low << (i % 4 * 8 + i / 4 / q.low_bits * 4);
    if constexpr (q.high_bits) rows[q.low_bits] |= (quants >> 4 & 1) << (i % 4 * 8 + i / 4);
  }
  for (int row = 0; row < q.low_bits + q.high_bits; ++row)
    store(block + q.quants_offset() + row * kQuadBytes + vector * sizeof(U32),
          kNibbles ? rows[row] : rows[row] ^ kQ8SignFlip);
}

}  // namespace

template <>
void quantise_matrix<kIsa>(const Matrix& from, const Matrix& to) {
  const auto read = from.format == Format::kF32    ? read_floats<F32Weights>
                    : from.format == Format::kF16  ? read_floats<F16Weights>
                    : from.format == Format::kBf16 ? read_floats<Bf16Weights>
                                                   : read_q8_0;
  const bool by_channel = to.format == Format::kInt8;
  const auto write = to.format == Format::kQ4_0   ? write_quants<Format::kQ4_0>
                     : to.format == Format::kQ5_0 ? write_quants<Format::kQ5_0>
                                                  : write_quants<Format::kQ8_0>;
  for (int panel = 0; panel < to.panels(); ++panel) {
    F32 scales[kPanelVectors];
    for (int vector = 0; by_channel && vector < kPanelVectors; ++vector)
      scales[vector] = channel_scale(from, panel, vector, read);
    for (int block = 0; block < to.blocks(); ++block) {
      for (int vector = 0; vector < kPanelVectors; ++vector) {
        Column values;
        read(from, from.first_block(panel) + block, vector, values);
        const F32 scale = by_channel ? scales[vector] : block_scale(values, to.format);
        write(values, scale, to, to.first_block(panel) + block, vector);
      }
    }
  }
}

}  // namespace unpad
