// Leaves the kernels' loops rolled: unrolled, they take several times as long to compile.
#pragma once

#include_next "simd/types.h"

#undef UNPAD_UNROLL
#define UNPAD_UNROLL
