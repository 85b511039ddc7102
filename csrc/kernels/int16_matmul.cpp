#include "kernels/pair_microkernel.h"

namespace unpad {
using namespace simd;

namespace {

struct Int16Pairs {
  static UNPAD_INLINE U32 add(U32 sum, const float* activations, U32 weights) {
    const U32 pair = splat_u32(activations);
    return kHasDot ? pinned(dot_words(sum, pair, weights))
                   : add_in_place(sum, (U32)madd_words(pair, weights));
  }
  static UNPAD_INLINE U32 add_from(U32 sum, const float* activations, const U32* weights) {
#ifdef UNPAD_TARGET_AVX2
    // GCC would load the weights into registers first, and spill a sum.
    if constexpr (!kHasDot) {
      U32 product;
      asm volatile("vpmaddwd %2, %1, %0"
                   : "=x"(product)
                   : "x"(splat_u32(activations)), "m"(*weights));
      return add_in_place(sum, product);
    }
#endif
    asm volatile("" : "+r"(weights));
    return add(sum, activations, load<U32>(weights));
  }
};

}  // namespace

template <>
void int16_matmul<kIsa>(const PairProduct& op) {
  multiply_pairs<Int16Pairs>(op);
}

}  // namespace unpad
