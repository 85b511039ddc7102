#pragma once

#include "kernels/rowwise.h"
#include "simd/math.h"

namespace unpad::UNPAD_SIMD {

UNPAD_INLINE F32 activate(Activation activation, F32 x) {
  switch (activation) {
    case Activation::kSilu:
      return silu(x);
    case Activation::kGelu:
      return gelu(x);
    case Activation::kGeluTanh:
      return gelu_tanh(x);
    case Activation::kRelu:
      return max(F32{}, x);
    case Activation::kRelu2:
      return max(F32{}, x) * max(F32{}, x);
    case Activation::kSigmoid:
      return sigmoid(x);
    default:
      return x;
  }
}

}  // namespace unpad::UNPAD_SIMD
