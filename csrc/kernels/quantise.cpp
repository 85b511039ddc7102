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
    const uint8_t* at = from.streams().unit(block * kQuads + quad, Weights::kBlockBytes / kQuads);
    UNPAD_UNROLL
    for (int i = 0; i < 4; ++i) values[4 * quad + i] = Weights::at(at, i / 2, i % 2, vector);
  }
}

// What turns a stored Q8_0 byte into a signed one, and back.
constexpr uint32_t kQ8SignFlip = kSignedQuants ? 0 : 0x80808080;

void read_q8_0(const Matrix& from, int64_t index, int vector, Column& values) {
  const PackedBlock<Format::kQ8_0> block(from.streams(), index);
  for (int i = 0; i < kBlock; ++i) {
    const U32 quants = block.quants(i / 4, vector) ^ kQ8SignFlip;
    values[i] = to_float((I32)(quants << (24 - i % 4 * 8)) >> 24) * block.scales(0, vector);
  }
}

// Rounds as ggml's reference quantiser does, so quant= gives the same weights as a converted file.
template <Format kFormat>
void write_quants(const Column& values, const Matrix& to, int64_t index, int vector) {
  constexpr QuantLayout q = quant_layout(kFormat);
  constexpr bool kNibbles = kFormat == Format::kQ4_0;
  F32 signed_amax{}, amax{}, not_finite{};
  for (F32 x : values) {
    signed_amax = abs(x) > amax ? x : signed_amax;
    amax = max(abs(x), amax), not_finite += x - x;
  }
  const F32 scale = kNibbles ? signed_amax / -8 : amax / 127;
  const F32 inverse = abs(scale) > 1e-30f ? 1 / scale : F32{};
  uint8_t* block = PackedBlock<kFormat>(to.streams(), index).block;
  store_half((uint16_t*)block + vector * kLanes, scale + not_finite);

  U32 rows[q.low_bits] = {};
  UNPAD_UNROLL
  for (int i = 0; i < kBlock; ++i) {
    F32 x = values[i] * inverse;
    x = kNibbles ? min(x + 8.5f, splat(15))
                 : x + (x < 0 ? splat(-0.49999997f) : splat(0.49999997f));
    const U32 quants = (U32) __builtin_convertvector(max(x, splat(-128)), I32) & 0xff;
    rows[i / 4 % q.low_bits] |= quants << (i % 4 * 8 + i / 4 / q.low_bits * 4);
  }
  for (int row = 0; row < q.low_bits; ++row)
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
  const auto write =
      to.format == Format::kQ4_0 ? write_quants<Format::kQ4_0> : write_quants<Format::kQ8_0>;
  for (int64_t block = 0; block < to.total_blocks(); ++block) {
    for (int vector = 0; vector < kPanelVectors; ++vector) {
      Column values;
      read(from, from.first_block(0) + block, vector, values);
      write(values, to, to.first_block(0) + block, vector);
    }
  }
}

}  // namespace unpad
