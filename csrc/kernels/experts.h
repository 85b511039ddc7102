// The mixture-of-experts MLP. Rows are sorted by expert, so each expert's weights are read once for
// all its rows, and there is no padding to an expert capacity.
//
// The first job runs gate_up for each group of rows, and packs the result as the input of down. In
// the second job each task owns some output columns, and adds up the experts' down projections in
// order of expert id. So results are batch-invariant, and no per-expert output buffer is needed.
#pragma once

#include "kernels/projection.h"

namespace unpad {

struct Experts {
  static constexpr int kGroupRows = 96;  // an expert with more rows has several groups
  static constexpr int kSmallBatchAssignments =
      128;  // up to this many, threads split a group's gate_up
  static constexpr int kMaxColumns = 512;

  struct Assignment {
    int32_t row;
    float weight;
  };
  struct Group {
    int32_t expert, first, size;  // a range of the assignments, which are sorted by expert
  };

  // All experts concatenated, each padded to whole panels. A gated panel is half gate, half up.
  Matrix gate_up, down;
  int count, top_k;
  Activation activation;
  Rows x, routes, out;
  uint8_t* shared;
  bool ungated;  // gate_up has only up channels
  ClampedGate clamp;
  const float *gate_up_bias, *down_bias;  // optional; per channel

  int width() const { return gate_up.inputs; }
  int hidden() const { return down.inputs; }
  // An invalid id, NaN included, becomes expert 0, so that indexing stays in bounds.
  int expert_of(int row, int slot) const {
    const float id = routes[row][slot];
    return id >= 0 && id < count ? int(id) : 0;
  }
};

// Byte offsets in the buffer that threads share, for steps of up to `rows` rows.
struct ExpertsLayout {
  int64_t ends, assignments, groups, hidden, packed_x, bytes;

  ExpertsLayout(const Experts& op, int64_t rows) {
    const int64_t assignment_count = rows * op.top_k;
    bytes = 0;
    const auto allocate = [&](int64_t size) {
      return (bytes += round_up(size, 64)) - round_up(size, 64);
    };
    ends = allocate(op.count * sizeof(int32_t));
    assignments = allocate(assignment_count * sizeof(Experts::Assignment));
    groups = allocate((op.count + assignment_count / Experts::kGroupRows) * sizeof(Experts::Group));
    hidden = allocate(std::min<int64_t>(assignment_count, Experts::kSmallBatchAssignments) *
                      op.hidden() * sizeof(float));
    packed_x = allocate(assignment_count * packed_row_bytes(op.down));
  }
};

// Byte offsets in a thread's scratch: the projections' own scratch, then a group's rows as floats,
// then those rows packed.
struct ExpertsScratch {
  int64_t floats, packed_x, bytes;

  explicit ExpertsScratch(const Experts& op) {
    floats = round_up(
        std::max(projection_scratch_bytes(op.gate_up), projection_scratch_bytes(op.down)), 64);
    const int64_t widest = std::max({op.width(), op.hidden(), Experts::kMaxColumns});
    packed_x = floats + round_up(Experts::kGroupRows * widest * sizeof(float), 64);
    bytes = packed_x + Experts::kGroupRows * packed_row_bytes(op.gate_up);
  }
};

template <Isa>
void run_experts(const Experts& op, const Workspace& workspace);

}  // namespace unpad
