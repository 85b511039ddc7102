// The matmul kernel for bf16 weights on CPUs with a bf16 dot product, which multiplies two inputs
// per lane and sums in F32. Activations are rounded to bf16, and packed as [block][row][32 inputs].
#include "kernels/float_macrokernel.h"

namespace unpad {
using namespace simd;

namespace {

// sum + each lane's 2 weights . activations[2 * pair, +2).
UNPAD_INLINE F32 dot_bf16(F32 sum, U32 weights, const float* activations, int64_t pair) {
#if defined(UNPAD_TARGET_AVX512)
  return _mm512_dpbf16_ps(sum, (__m512bh)weights, (__m512bh)splat_u32(activations + pair));
#else
  // A plain load and a lane index, since a broadcast would take a vector pipe.
  const float two_inputs = activations[pair];
  asm("bfdot %0.4s, %1.8h, %2.2h[0]" : "+w"(sum) : "w"(weights), "w"(two_inputs));
  return sum;
#endif
}

struct Bf16DotWeights : Bf16Weights {
  static constexpr bool kPairedActivations = true;

  template <int kRows, int kVectors>
  static UNPAD_INLINE void add_pair(F32 (&acc)[kRows][kVectors], const U32* pairs, const float* x,
                                    int64_t pair) {
    UNPAD_UNROLL
    for (int r = 0; r < kRows; ++r) {
      UNPAD_UNROLL
      for (int v = 0; v < kVectors; ++v)
        acc[r][v] = dot_bf16(acc[r][v], pairs[v], x + r * kBlock / 2, pair);
    }
  }
};

// Rounds to nearest even. A NaN is made quiet, since rounding could turn it into a number.
UNPAD_INLINE auto to_bf16(F32 x) {
  typedef uint16_t Halves __attribute__((vector_size(sizeof(F32) / 2)));
  const U32 bits = (U32)x, rounded = bits + 0x7fff + (bits >> 16 & 1);
  return __builtin_convertvector((x == x ? rounded : bits | 0x400000) >> 16, Halves);
}

void pack_row(Format, const float* x, int width, uint8_t* tile, int row, int rows) {
  for (int i = 0; i < round_up(width, kBlock); i += kLanes)
    store((uint16_t*)tile + (i / kBlock * rows + row) * kBlock + i % kBlock,
          to_bf16(load_partial(x + i, width - i)));
}

void multiply(const MatmulTask& task) {
  if (task.matrix.format == Format::kBf16) return float_macrokernel<Bf16DotWeights>(task);
  bf12_macrokernel<Bf16DotWeights>(task);
}

}  // namespace

template <>
const MatmulKernel& bf16_dot_kernel<kIsa>() {
  // Packed rows fill half of their room, so a row block is as large as the float kernel's.
  static constexpr MatmulKernel kKernel{kFloatTileRows, 1536 << 10, pack_row, multiply};
  return kKernel;
}

}  // namespace unpad
