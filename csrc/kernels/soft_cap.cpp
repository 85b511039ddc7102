#include "kernels/soft_cap.h"

#include "simd/math.h"

namespace unpad {
using namespace simd;

template <>
void soft_cap<kIsa>(float* x, int count, float cap) {
  for (int i = 0; i < count; i += kLanes) {
    const F32 logit = load_first(x + i, count - i), t = exp(abs(logit) * (-2 / cap));
    const F32 size = (1.0f - t) / (1.0f + t) * cap;
    store_first(x + i, logit < 0 ? -size : size, count - i);
  }
}

}  // namespace unpad
