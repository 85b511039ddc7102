// LoRA adapters inside a projection: sums += (norm(x) A^T * scales) B^T, for each row's adapter.
//
// Both matrices are stored as strips of 16 outputs, [input][16], in F32 or F16. Outputs map to SIMD
// lanes and inputs are added in order, so a row's result does not depend on the rows beside it.
//
// A merged projection has one A for all its linear maps, which take a range of its outputs each.
// A strip of B covers half a panel (matrix.h), and holds only the range that those channels take.
#pragma once

#include <algorithm>
#include <span>

#include "kernels/matmul.h"
#include "kernels/rowwise.h"
#include "runtime/step.h"

namespace unpad {

constexpr int kStrip = kPanel / 2;
constexpr int kLoraTileRows = 6;

// One adapter's matrices for one projection.
struct Lora {
  struct Strip {
    int first, count;  // of A's outputs
    int64_t offset;    // in `weights`, in bytes
  };

  int rank = 0;  // A's outputs, in whole strips; 0 if the adapter leaves the projection alone
  bool half = false;
  const uint8_t* weights = nullptr;  // A, then B
  const float* scales = nullptr;     // for each output of A
  const Strip* strips = nullptr;     // two for each panel, and one more that marks their end
  int64_t following_bytes = 0;       // the next projection's A, which lies after B

  int input_bytes() const { return kStrip * (half ? 2 : 4); }
};

// A projection's adapters in one step.
struct LoraBatch {
  std::span<const AdapterRows> rows;  // empty if no row has an adapter
  const Lora* loras = nullptr;        // by adapter
  Rows hidden;                        // receives norm(x) A^T * scales

  // Each task of shrink_rows takes up to kLoraTileRows rows of one adapter.
  int tasks(const AdapterRows& it) const {
    return loras[it.adapter].rank ? ceil_div(it.rows.size(), kLoraTileRows) : 0;
  }
  int tasks() const {
    int count = 0;
    for (const AdapterRows& it : rows) count += tasks(it);
    return count;
  }
};

// Fills some rows of `hidden`. Scratch holds kLoraTileRows normalised rows.
template <Isa>
void shrink_rows(const LoraBatch& batch, int task, const Norm& norm, const Rows& x, float* scratch);

// Adds hidden B^T to one panel's sums, which are [row][32 channels] for rows [first, end).
template <Isa>
void expand_rows(const LoraBatch& batch, int panel, int first, int end, float* sums);

// Prefetches part `part` of `parts` of what follows this panel's task: the next panel's strips, and
// a share of the next projection's A. Not inline, or GCC drops the call as having no effect.
template <Isa>
void prefetch_loras(const LoraBatch& batch, int panel, int panels, int part, int parts);

}  // namespace unpad
