#include "kernels/experts.h"

#include "kernels/prefetch.h"
#include "simd/simd.h"

namespace unpad {
using namespace simd;

namespace {

using Assignment = Experts::Assignment;
using Group = Experts::Group;

// In a large batch, a task's output columns must fit L2.
constexpr int kLargeBatchColumns = 128;
constexpr int kGroupsPerPackTask = 16;

class ExpertPass {
 public:
  ExpertPass(const Experts& op, const Workspace& workspace)
      : op_(op),
        workspace_(workspace),
        layout_(op, op.x.count),
        scratch_(op),
        assignments_((Assignment*)(op.shared + layout_.assignments)),
        groups_((Group*)(op.shared + layout_.groups)),
        small_batch_(int64_t{op.x.count} * op.top_k <= Experts::kSmallBatchAssignments) {}

  void run() {
    group_by_expert();
    ThreadPool& pool = workspace_.pool;
    const int panels = op_.gate_up.panels() / op_.count;
    const bool split = small_batch_ && pool.threads() > 1;
    const int parts = split ? std::min<int>(panels, ceil_div(4 * pool.threads(), group_count_)) : 1;
    pool.run(group_count_ * parts, [&](int task, int thread) {
      const Group& group = groups_[task / parts];
      const int part = task % parts;
      const Rows hidden =
          parts > 1 ? shared_hidden(group) : scratch_rows(group, op_.hidden(), thread);
      project_up(group, panels * part / parts, panels * (part + 1) / parts, hidden, thread);
      if (parts == 1) pack_hidden(group, hidden, thread);
    });
    if (parts > 1) {
      const int tasks = ceil_div(group_count_, kGroupsPerPackTask);
      pool.run(tasks, [&](int task, int thread) {
        for (int index = task; index < group_count_; index += tasks)
          pack_hidden(groups_[index], shared_hidden(groups_[index]), thread);
      });
    }

    const int columns = std::min<int>(small_batch_ ? Experts::kMaxColumns : kLargeBatchColumns,
                                      round_up(ceil_div(op_.width(), 2 * pool.threads()), kPanel));
    pool.run(ceil_div(op_.width(), columns), [&](int task, int thread) {
      project_down(task * columns, std::min(columns, op_.width() - task * columns), thread);
    });
  }

 private:
  // A counting sort.
  void group_by_expert() {
    auto* ends = (int32_t*)(op_.shared + layout_.ends);
    std::fill_n(ends, op_.count, 0);
    for (int row = 0; row < op_.x.count; ++row) {
      for (int slot = 0; slot < op_.top_k; ++slot) ++ends[op_.expert_of(row, slot)];
    }
    for (int expert = 0, first = 0; expert < op_.count; ++expert) {
      int remaining = std::exchange(ends[expert], first);
      for (int pieces = ceil_div(remaining, Experts::kGroupRows); pieces > 0; --pieces) {
        const int size = remaining / pieces;
        groups_[group_count_++] = {expert, first, size};
        first += size, remaining -= size;
      }
    }
    for (int row = 0; row < op_.x.count; ++row) {
      for (int slot = 0; slot < op_.top_k; ++slot)
        assignments_[ends[op_.expert_of(row, slot)]++] = {row, op_.routes[row][op_.top_k + slot]};
    }
  }

  uint8_t* scratch(int thread) const { return workspace_.scratch<uint8_t>(thread); }

  Rows scratch_rows(const Group& group, int width, int thread) const {
    return {(float*)(scratch(thread) + scratch_.floats), group.size, width, width};
  }

  Rows shared_hidden(const Group& group) const {
    const Rows all{(float*)(op_.shared + layout_.hidden), 0, op_.hidden(), op_.hidden()};
    return all.slice(group.first, group.size);
  }

  // One expert's part of a matrix, starting at its panel `first`.
  Matrix expert_matrix(const Matrix& all, int expert, int first = 0) const {
    const int panels = all.panels() / op_.count;
    return all.slice(expert * panels + first, panels - first);
  }

  static const float* bias_of(const float* all, const Matrix& part) {
    return all ? all + int64_t{part.first_panel} * kPanel : nullptr;
  }

  Projection down_projection(const Group& group, int first_panel) const {
    const Matrix matrix = expert_matrix(op_.down, group.expert, first_panel);
    return {.matrix = matrix,
            .bias = bias_of(op_.down_bias, matrix),
            .x = {nullptr, group.size, op_.hidden(), 0},
            .packed_x = op_.shared + layout_.packed_x + group.first * packed_row_bytes(op_.down)};
  }

  // `hidden` may alias the gathered rows, because they are packed before `hidden` is written.
  void project_up(const Group& group, int first, int end, const Rows& hidden, int thread) const {
    const Matrix matrix = expert_matrix(op_.gate_up, group.expert);
    const Projection up{.matrix = matrix,
                        .bias = bias_of(op_.gate_up_bias, matrix),
                        .activation = op_.activation,
                        .gated = !op_.ungated,
                        .x = scratch_rows(group, op_.width(), thread),
                        .out = hidden,
                        .packed_x = scratch(thread) + scratch_.packed_x,
                        .clamp = op_.clamp};
    prefetch_start(up.matrix, first);
    for (int i = 0; i < group.size; ++i)
      std::memcpy(up.x[i], op_.x[assignments_[group.first + i].row], op_.width() * sizeof(float));
    pack_activations<kIsa>(up, workspace_, thread);
    for (int panel = first; panel < end; ++panel)
      multiply_panel<kIsa>(up, panel, workspace_, thread);
  }

  void pack_hidden(const Group& group, const Rows& hidden, int thread) const {
    Projection down = down_projection(group, 0);
    down.x = hidden;
    pack_activations<kIsa>(down, workspace_, thread);
  }

  void project_down(int start, int columns, int thread) const {
    for (int row = 0; row < op_.out.count; ++row) std::fill_n(op_.out[row] + start, columns, 0.0f);
    for (int index = 0; index < group_count_; ++index) {
      const Group& group = groups_[index];
      Projection down = down_projection(group, start / kPanel);
      down.out = scratch_rows(group, columns, thread);
      for (int panel = 0; panel * kPanel < columns; ++panel)
        multiply_panel<kIsa>(down, panel, workspace_, thread);
      if (index + 1 < group_count_)
        prefetch_start(expert_matrix(op_.down, groups_[index + 1].expert, start / kPanel), 0);
      for (int i = 0; i < group.size; ++i) {
        const Assignment assignment = assignments_[group.first + i];
        float* sum = op_.out[assignment.row] + start;
        for (int at = 0; at < columns; at += kLanes) {
          const F32 y = load_partial(down.out[i] + at, columns - at);
          store_partial(sum + at,
                        fma(y, splat(assignment.weight), load_partial(sum + at, columns - at)),
                        columns - at);
        }
      }
    }
  }

  const Experts& op_;
  const Workspace& workspace_;
  const ExpertsLayout layout_;
  const ExpertsScratch scratch_;
  Assignment* const assignments_;
  Group* const groups_;
  const bool small_batch_;
  int group_count_ = 0;
};

}  // namespace

template <>
void run_experts<kIsa>(const Experts& op, const Workspace& workspace) {
  if (op.x.count) ExpertPass(op, workspace).run();
}

}  // namespace unpad
