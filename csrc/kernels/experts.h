// Routed experts. Rows are grouped by expert, so each expert's weights are read once for all of its
// rows, and nothing is padded to a capacity.
//
// The first job takes an expert's rows to its hidden layer, and keeps that staged for the second.
// The second gives each task some columns of the output, to which it adds the experts in order of
// id. A row's sum is then the same in any batch, and no expert's output is ever stored.
#pragma once

#include "kernels/projection.h"

namespace unpad {

struct Experts {
  static constexpr int kGroupRows = 96;    // an expert with more rows has several groups
  static constexpr int kFewChoices = 128;  // up to here, threads share a group's hidden layer
  static constexpr int kMostColumns = 512;

  struct Choice {
    int32_t row;
    float share;
  };
  struct Group {
    int32_t expert, first, size;  // in the choices, which are sorted by expert
  };

  // The experts one after another, each in whole strips. In gate_up, half a strip gates the rest.
  Matrix gate_up, down;
  int count, active;
  Function function;
  Rows x, routes, out;
  uint8_t* shared;

  int width() const { return gate_up.inputs; }
  int hidden() const { return down.inputs; }
};

// Where the parts of the shared buffer start, for steps of up to `rows` rows.
struct ExpertsLayout {
  int64_t ends, choices, groups, hidden, staged, bytes;

  ExpertsLayout(const Experts& op, int64_t rows) {
    const int64_t chosen = rows * op.active;
    bytes = 0;
    const auto take = [&](int64_t size) {
      return (bytes += round_up(size, 64)) - round_up(size, 64);
    };
    ends = take(op.count * sizeof(int32_t));
    choices = take(chosen * sizeof(Experts::Choice));
    groups = take((op.count + chosen / Experts::kGroupRows) * sizeof(Experts::Group));
    hidden = take(std::min<int64_t>(chosen, Experts::kFewChoices) * op.hidden() * sizeof(float));
    staged = take(chosen * staged_row_bytes(op.down));
  }
};

// Each thread's scratch: the projections' own, a group's rows as floats, and the same staged.
struct ExpertsScratch {
  int64_t floats, staged, bytes;

  explicit ExpertsScratch(const Experts& op) {
    floats = round_up(
        std::max(projection_scratch_bytes(op.gate_up), projection_scratch_bytes(op.down)), 64);
    const int64_t widest = std::max({op.width(), op.hidden(), Experts::kMostColumns});
    staged = floats + round_up(Experts::kGroupRows * widest * sizeof(float), 64);
    bytes = staged + Experts::kGroupRows * staged_row_bytes(op.gate_up);
  }
};

template <Isa>
void run_experts(const Experts& op, const Workspace& workspace);

}  // namespace unpad
