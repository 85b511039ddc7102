#include "kernels/bf16_dot.h"
#include "kernels/pair_microkernel.h"

namespace unpad {
using namespace simd;

namespace {

struct Bf16Pairs {
  static UNPAD_INLINE U32 add(U32 sum, const float* activations, U32 weights) {
    return (U32)dot_bf16((F32)sum, weights, activations);
  }
  static UNPAD_INLINE U32 add_from(U32 sum, const float* activations, const U32* weights) {
    return add(sum, activations, load<U32>(weights));
  }
};

}  // namespace

template <>
void bf16_pair_matmul<kIsa>(const PairProduct& op) {
  multiply_pairs<Bf16Pairs>(op);
}

}  // namespace unpad
