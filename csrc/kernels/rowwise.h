// Ops that treat each row alone.
#pragma once

#include "kernels/rows.h"

namespace unpad {

enum class Function { kIdentity, kSilu, kGelu, kGeluTanh, kRelu, kSigmoid };

struct Norm {
  int group = 0;  // 0 for no norm
  float eps = 0;
  bool centred = false;
  const float* weight = nullptr;  // as wide as the row
  const float* bias = nullptr;    // optional
};

// out = function(factor * x) * times + plus. Rows with no data are left out.
struct Elementwise {
  Rows x, times, plus, out;
  float factor;
  Function function;
};

template <Isa>
void norm_row(const Norm& norm, const float* x, int width, float* out);

template <Isa>
void elementwise(const Elementwise& op, ThreadPool& pool);

}  // namespace unpad
