// A linear layer with fused prologue and epilogue: out = activation(norm(x) W^T + bias) + residual.
//
// The first job normalises the rows and packs them into `packed_x`, tile by tile, as the weights'
// matmul kernel (matmul.h) wants them. In the second job, each task multiplies a block of rows that
// fits the cache by one weight panel (matrix.h).
//
// Adapters (lora.h) add no job: A is applied by more tasks of the first, and B by each task of the
// second, before its epilogue.
#pragma once

#include <algorithm>

#include "kernels/lora.h"
#include "kernels/matmul.h"
#include "kernels/rowwise.h"

namespace unpad {

// gpt-oss's gate: g sigmoid(alpha g) (u + 1), with g at most the limit and u within it.
struct ClampedGate {
  float alpha, limit;  // a limit of 0 means an ordinary gate
};

struct Projection {
  Matrix matrix;
  Norm norm;
  const float* bias;  // optional; per channel, padded to whole panels
  Activation activation;
  bool gated;  // each panel is 16 gate, then 16 up channels: out = activation(gate) * up
  Rows x, residual, out;
  uint8_t* packed_x;
  PrefetchHint next;  // optional: the next matmul's weights
  ClampedGate clamp;  // in place of `activation`
  LoraBatch lora;
  uint8_t* outliers;  // optional: kOutlierRowBytes for each row, to round its inputs less
};

// Scratch holds a normalised row, or an unpacked chunk and a row block's accumulators.
inline int64_t projection_scratch_bytes(const Matrix& matrix) {
  return std::max<int64_t>(int64_t{matrix.blocks()} * kBlock * 4,
                           kAccumulatorBytes + kMaxChunkBytes);
}

// With adapters, it holds several normalised rows, or a second copy of the accumulators too.
constexpr int kLoraSumsOffset = kAccumulatorBytes + kMaxChunkBytes;
inline int64_t lora_scratch_bytes(int inputs) {
  return std::max<int64_t>(kLoraTileRows * round_up(inputs, kBlock) * 4,
                           kLoraSumsOffset + kMaxCodedBlockRows * kPanel * 4);
}

inline PrefetchHint prefetch_hint_for(const Matrix& matrix, Isa isa) {
  const int streams = stream_count(isa);
  return {matrix.data, int64_t{matrix.blocks()} * matrix.block_bytes() / streams, matrix.panels(),
          streams, matrix.stream_stride};
}

template <Isa>
void project(const Projection& op, const Workspace& workspace);

// project() in two single-threaded parts, for ops that schedule their own tasks: pack all the rows,
// then multiply them by the panels in any order.
template <Isa>
void pack_activations(const Projection& op, const Workspace& workspace, int thread);
template <Isa>
void multiply_panel(const Projection& op, int panel, const Workspace& workspace, int thread);

}  // namespace unpad
