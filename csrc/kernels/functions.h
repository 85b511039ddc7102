#pragma once

#include "kernels/rowwise.h"
#include "simd/math.h"

namespace unpad::UNPAD_SIMD {

UNPAD_INLINE F32 apply(Function function, F32 x) {
  switch (function) {
    case Function::kSilu:
      return silu(x);
    case Function::kGelu:
      return gelu(x);
    case Function::kGeluTanh:
      return gelu_tanh(x);
    case Function::kRelu:
      return max(F32{}, x);
    case Function::kSigmoid:
      return sigmoid(x);
    default:
      return x;
  }
}

}  // namespace unpad::UNPAD_SIMD
