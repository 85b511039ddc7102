// The matmul kernel for bf16 weights on CPUs with a bf16 dot product, which multiplies two inputs
// per lane and sums in F32. Activations are rounded to bf16, and packed as [block][row][32 inputs].
#include "kernels/bf16_dot.h"
#include "kernels/float_macrokernel.h"

namespace unpad {
using namespace simd;

namespace {

struct Bf16DotWeights : Bf16Weights {
  static constexpr bool kPairedActivations = true;

  template <int kRows, int kVectors>
  static UNPAD_INLINE void add_pair(F32 (&acc)[kRows][kVectors], const U32* pairs, const float* x,
                                    int64_t pair) {
    UNPAD_UNROLL
    for (int r = 0; r < kRows; ++r) {
      UNPAD_UNROLL
      for (int v = 0; v < kVectors; ++v)
        acc[r][v] = dot_bf16(acc[r][v], pairs[v], x + r * kBlock / 2 + pair);
    }
  }
};

void pack_row(Format, const float* x, int width, uint8_t* tile, int row, int rows) {
  for (int i = 0; i < round_up(width, kBlock); i += kLanes)
    store_bf16((uint16_t*)tile + (i / kBlock * rows + row) * kBlock + i % kBlock,
               load_partial(x + i, width - i));
}

void multiply(const MatmulTask& task) {
  if (task.matrix.format == Format::kBf16) return float_macrokernel<Bf16DotWeights>(task);
  bf12_macrokernel<Bf16DotWeights>(task);
}

}  // namespace

template <>
const MatmulKernel& bf16_dot_kernel<kIsa>() {
  // Packed rows fill half of their room, so a row block takes 3 MiB. Reading it from L3 costs less
  // than reading and unpacking the weights more often.
  static constexpr MatmulKernel kKernel{kFloatTileRows, 6 << 20, pack_row, multiply};
  return kKernel;
}

}  // namespace unpad
