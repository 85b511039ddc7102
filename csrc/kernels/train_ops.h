// Training kernels: forward and backward passes over packed sequences, which are [token][channel]
// matrices with no padding. unpad/nn/packed.py defines the ops.
//
// The split into tasks depends only on shapes and the forest, and the tasks' partial sums are added
// in order, so results are bitwise reproducible for any number of threads.
#pragma once

#include <cstdint>

#include "kernels/train_forest.h"
#include "runtime/isa.h"
#include "runtime/omp_pool.h"

namespace unpad::train {

// A row-major float view. `data` is null for an absent optional argument.
struct Matrix {
  float* data = nullptr;
  int64_t stride = 0;

  float* operator[](int64_t row) const { return data + row * stride; }
  Matrix at(int64_t row, int64_t column) const {
    return data ? Matrix{(*this)[row] + column, stride} : Matrix{};
  }
  explicit operator bool() const { return data; }
};

// An op's tensors. The backward pass takes a second such struct for the gradients: it reads the
// outputs' gradients and writes the inputs'.
struct ConvTensors {
  Matrix x, weight, bias, y;
};
struct ConvShape {
  int64_t channels, taps;
  bool silu;
};

// `initial` and `final` are [sequence][channels * state size].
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

// `initial` and `final` are [sequence][heads * key size * value size].
struct GatedDeltaRuleTensors {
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
  Matrix q, k, v, slopes, y, logsumexps;
};
struct AttentionShape {
  int64_t heads, kv_heads, head_size, window;
  float scale, dropout;
  uint32_t seed;
};

// Each kernel runs forward when `grads` is null, and backward otherwise. Scans take `initial` and
// `final` only where every segment is a root.
template <Isa>
void causal_conv(const ConvShape&, const Forest&, const ConvTensors&, const ConvTensors* grads,
                 const OmpPool&);
template <Isa>
void selective_scan(const SelectiveScanShape&, const Forest&, const ScanTensors&,
                    const ScanTensors* grads, const OmpPool&);
template <Isa>
void mamba2_scan(const Mamba2ScanShape&, const Forest&, const ScanTensors&,
                 const ScanTensors* grads, const OmpPool&);
template <Isa>
void gated_delta_rule(const GatedDeltaRuleShape&, const Forest&, const GatedDeltaRuleTensors&,
                      const GatedDeltaRuleTensors* grads, const OmpPool&);
template <Isa>
void gated_norm(const NormShape&, const NormTensors&, const NormTensors* grads, const OmpPool&);
template <Isa>
void attention(const AttentionShape&, const Forest&, const AttentionTensors&,
               const AttentionTensors* grads, const OmpPool&);

}  // namespace unpad::train
