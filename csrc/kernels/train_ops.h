// Forward and backward passes over sequences laid end to end. unpad/nn/packed.py defines the ops.
//
// Work is cut into tasks by shapes and offsets alone, and tasks' partial sums are added in order,
// so no bit of a result depends on the number of threads or their timing.
#pragma once

#include <cstdint>
#include <vector>

#include "runtime/isa.h"
#include "runtime/team.h"

namespace unpad::train {

// Rows of adjacent floats. An optional argument that was not given has no data.
struct Matrix {
  float* data = nullptr;
  int64_t stride = 0;

  float* operator[](int64_t row) const { return data + row * stride; }
  Matrix at(int64_t row, int64_t column) const {
    return data ? Matrix{(*this)[row] + column, stride} : Matrix{};
  }
  explicit operator bool() const { return data; }
};

// Where each sequence starts, then the number of tokens.
using Offsets = std::vector<int64_t>;

// An op's tensors. Its backward takes a second set, for their gradients: it reads those of the
// outputs and writes those of the inputs.
struct ConvTensors {
  Matrix x, weight, bias, y;
};
struct ConvShape {
  int64_t channels, taps;
  bool silu;
};

// States have a row of channels x state size for each sequence.
struct ScanTensors {
  Matrix x, dt, a, b, c, skip, dt_bias, gate, initial, y, final;
};
struct SelectiveScanShape {
  int64_t channels, state;
  bool softplus;
};
struct Mamba2ScanShape {
  int64_t heads, head_size, groups, state;
  bool softplus;
  float dt_min, dt_max;
};

// States have a row of heads x key size x value size for each sequence.
struct DeltaTensors {
  Matrix q, k, v, dt, a, beta, dt_bias, initial, y, final;
};
struct GatedDeltaRuleShape {
  int64_t heads, key_heads, key_size, value_size;
  bool tiled;
};

struct NormTensors {
  Matrix x, gate, weight, y;
};
struct NormShape {
  int64_t tokens, channels, group;
  float eps;
};

struct AttentionTensors {
  Matrix q, k, v, slopes, y, log_sums;
};
struct AttentionShape {
  int64_t heads, kv_heads, head_size, window;
  float scale, dropout;
  uint32_t seed;
};

// Each runs forward when `grads` is null, and backward otherwise.
template <Isa>
void causal_conv(const ConvShape&, const Offsets&, const ConvTensors&, const ConvTensors* grads,
                 const Team&);
template <Isa>
void selective_scan(const SelectiveScanShape&, const Offsets&, const ScanTensors&,
                    const ScanTensors* grads, const Team&);
template <Isa>
void mamba2_scan(const Mamba2ScanShape&, const Offsets&, const ScanTensors&,
                 const ScanTensors* grads, const Team&);
template <Isa>
void gated_delta_rule(const GatedDeltaRuleShape&, const Offsets&, const DeltaTensors&,
                      const DeltaTensors* grads, const Team&);
template <Isa>
void gated_norm(const NormShape&, const NormTensors&, const NormTensors* grads, const Team&);
template <Isa>
void attention(const AttentionShape&, const Offsets&, const AttentionTensors&,
               const AttentionTensors* grads, const Team&);

}  // namespace unpad::train
