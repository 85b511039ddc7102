// What attention needs for a bf16 KV cache. attention.h describes the layout.
#pragma once

#include "kernels/attention.h"
#include "kernels/bf16_dot.h"

namespace unpad::UNPAD_SIMD {

// The values of a page that holds only `depth` tokens. The others have a weight of zero, but may
// be NaN, so each chunk is multiplied from a copy without them.
inline void multiply_partial_page(PairMatmul multiply, PairProduct product, int depth) {
  constexpr int kPairs = kPageTokens / 2;
  alignas(64) uint32_t copy[kPairs][kPanel];
  const uint8_t* chunk = product.weights;
  const int chunks = std::exchange(product.panels, 1);
  product.weights = (const uint8_t*)copy;
  for (int index = 0; index < chunks; ++index, chunk += product.panel_bytes) {
    for (int pair = 0; pair < product.pairs; ++pair) {
      const uint32_t kept = pair + kPairs < depth ? 0xffffffff : pair < depth ? 0xffff : 0;
      for (int i = 0; i < kPanel; i += kLanes)
        store(copy[pair] + i, load<U32>(chunk + pair * kQuadBytes + 4 * i) & kept);
    }
    multiply(product);
    product.acc += product.acc_panel_stride, product.prefetch.bytes = 0;
  }
}

}  // namespace unpad::UNPAD_SIMD
