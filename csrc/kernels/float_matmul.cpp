// The matmul kernel for float weights with F32 activations, packed as [block][row][32 inputs].
#include "kernels/float_macrokernel.h"

namespace unpad {
using namespace simd;

namespace {

void pack_row(Format, const float* x, int width, uint8_t* tile, int row, int rows) {
  for (int i = 0; i < round_up(width, kBlock); i += kLanes)
    store((float*)tile + (i / kBlock * rows + row) * kBlock + i % kBlock,
          load_partial(x + i, width - i));
}

void multiply(const MatmulTask& task) {
  switch (task.matrix.format) {
    case Format::kF32:
      return float_macrokernel<F32Weights>(task);
    case Format::kF16:
      return float_macrokernel<F16Weights>(task);
    case Format::kBf16:
      return float_macrokernel<Bf16Weights>(task);
    default:
      return bf12_macrokernel<Bf16Weights>(task);
  }
}

}  // namespace

template <>
const MatmulKernel& float_kernel<kIsa>() {
  // AVX2 multiplies slowly enough to read its rows from L3, and more rows share each conversion.
  constexpr int kRowBlockBytes = kIsa == Isa::kAvx2 ? 3 << 20 : 768 << 10;
  static constexpr MatmulKernel kKernel{kFloatTileRows, kRowBlockBytes, pack_row, multiply};
  return kKernel;
}

}  // namespace unpad
