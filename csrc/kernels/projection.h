// out = function(norm(x) W' + bias) + residual, in two jobs: stage the rows, then multiply.
#pragma once

#include <algorithm>

#include "kernels/matrix.h"
#include "kernels/rowwise.h"

namespace unpad {

struct Projection {
  Matrix matrix;
  Norm norm;
  const float* bias;  // optional; by channel, in whole strips
  Function function;
  bool gated;  // each strip's first half gates its second
  Rows x, residual, out;
  uint8_t* staged;
};

inline int64_t staged_row_bytes(const Matrix& matrix) {
  return int64_t{matrix.blocks()} * (is_quantised(matrix.format) ? kBlock + 8 : kBlock * 4);
}

// A normed row, or a strip spread into bytes.
inline int64_t projection_scratch_bytes(const Matrix& matrix) {
  const bool unpacks = is_quantised(matrix.format) && matrix.format != Format::kQ8_0;
  return int64_t{matrix.blocks()} * (unpacks ? kStrip * 34 : kBlock * 4);
}

template <Isa>
void project(const Projection& op, const Workspace& workspace);

}  // namespace unpad
