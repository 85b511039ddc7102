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
  Upcoming next;  // optional: the weights that are read after these
};

inline int64_t staged_row_bytes(const Matrix& matrix) {
  return int64_t{matrix.blocks()} * (is_quantised(matrix.format) ? kBlock + 12 : kBlock * 4);
}

// Tiles take a quantised strip in chunks of at most this many blocks, which stay in the first-level
// cache, and a panel has at most this many rows.
constexpr int kChunkBlocks = 12, kMostPanelRows = 192;

// A normed row, or a chunk spread into bytes and a panel's sums.
inline int64_t projection_scratch_bytes(const Matrix& matrix) {
  constexpr int kPanel = kChunkBlocks * (kQuads + 4) * kQuadBytes + kMostPanelRows * kStrip * 4;
  return std::max<int64_t>(int64_t{matrix.blocks()} * kBlock * 4,
                           is_quantised(matrix.format) ? kPanel : 0);
}

inline Upcoming strips_of(const Matrix& matrix) {
  return {matrix.data, matrix.strip_bytes(), matrix.strips()};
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
