#include "kernels/soft_cap.h"

#include "simd/math.h"

namespace unpad {
using namespace simd;

template <>
void soft_cap<kIsa>(float* x, int count, float cap) {
  for (int i = 0; i < count; i += kLanes) {
    const F32 logit = load_partial(x + i, count - i), t = exp(abs(logit) * (-2 / cap));
    const F32 magnitude = (1.0f - t) / (1.0f + t) * cap;
    store_partial(x + i, logit < 0 ? -magnitude : magnitude, count - i);
  }
}

}  // namespace unpad
