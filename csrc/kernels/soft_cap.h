#pragma once

#include "runtime/isa.h"

namespace unpad {

// x = cap * tanh(x / cap), in place.
template <Isa>
void soft_cap(float* x, int count, float cap);

}  // namespace unpad
