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
  return int64_t{matrix.blocks()} * (is_quantised(matrix.format) ? kBlock + 12 : kBlock * 4);
}

// A normed row, or a strip spread into bytes.
inline int64_t projection_scratch_bytes(const Matrix& matrix) {
  const bool unpacks = is_quantised(matrix.format) && matrix.format != Format::kQ8_0;
  return int64_t{matrix.blocks()} * (unpacks ? (kQuads + 4) * kQuadBytes : kBlock * 4);
}

template <Isa>
void project(const Projection& op, const Workspace& workspace);

// The same on the calling thread, for ops that deal out their own tasks: stage all the rows, then
// multiply them by each strip in any order.
template <Isa>
void stage_rows(const Projection& op, const Workspace& workspace, int thread);
template <Isa>
void multiply_strip(const Projection& op, int strip, const Workspace& workspace, int thread);

}  // namespace unpad
