// Norms and elementwise ops. Each row is independent and contiguous, and columns map to lanes.
#pragma once

#include "kernels/rows.h"

namespace unpad {

enum class Activation { kIdentity, kSilu, kGelu, kGeluTanh, kRelu, kRelu2, kSigmoid };

struct Norm {
  int group = 0;  // columns normalised together; 0 for no norm
  float eps = 0;
  bool subtract_mean = false;
  const float* weight = nullptr;  // as wide as the row
  const float* bias = nullptr;    // optional
};

// out = activation(factor * x) * times + plus. `times` and `plus` are optional.
struct Elementwise {
  Rows x, times, plus, out;
  float factor;
  Activation activation;
};

// Rotates some columns of each head. `angles` has each row's cosines, then its sines.
struct Rope {
  Rows x, angles, out;
  int head_size, start;
  bool interleaved;  // pairs are adjacent columns, instead of columns i and i + frequencies
};

template <Isa>
void rotate_heads(const Rope& op, ThreadPool& pool);

template <Isa>
void norm_row(const Norm& norm, const float* x, int width, float* out);

template <Isa>
void elementwise(const Elementwise& op, ThreadPool& pool);

}  // namespace unpad
