#include "kernels/experts.h"

#include "simd/simd.h"

namespace unpad {
using namespace simd;

namespace {

using Choice = Experts::Choice;
using Group = Experts::Group;

// With many rows, a task's columns of the output must stay in the second-level cache.
constexpr int kColumnsOfManyRows = 128;
constexpr int kGroupsToStageAlone = 16;

class Pass {
 public:
  Pass(const Experts& op, const Workspace& workspace)
      : op_(op),
        workspace_(workspace),
        layout_(op, op.x.count),
        scratch_(op),
        choices_((Choice*)(op.shared + layout_.choices)),
        groups_((Group*)(op.shared + layout_.groups)),
        few_(int64_t{op.x.count} * op.active <= Experts::kFewChoices) {}

  void run() {
    group_by_expert();
    ThreadPool& pool = workspace_.pool;
    const int strips = op_.gate_up.strips() / op_.count;
    const bool share = few_ && pool.threads() > 1;
    const int parts = share ? std::min<int>(strips, ceil_div(4 * pool.threads(), group_count_)) : 1;
    pool.run(group_count_ * parts, [&](int task, int thread) {
      const Group& group = groups_[task / parts];
      const int part = task % parts;
      const Rows hidden = parts > 1 ? shared_hidden(group) : own_rows(group, op_.hidden(), thread);
      project_up(group, strips * part / parts, strips * (part + 1) / parts, hidden, thread);
      if (parts == 1) stage_hidden(group, hidden, thread);
    });
    if (parts > 1) {
      const int tasks = ceil_div(group_count_, kGroupsToStageAlone);
      pool.run(tasks, [&](int task, int thread) {
        for (int index = task; index < group_count_; index += tasks)
          stage_hidden(groups_[index], shared_hidden(groups_[index]), thread);
      });
    }

    const int columns = std::min<int>(few_ ? Experts::kMostColumns : kColumnsOfManyRows,
                                      round_up(ceil_div(op_.width(), 2 * pool.threads()), kStrip));
    pool.run(ceil_div(op_.width(), columns), [&](int task, int thread) {
      project_down(task * columns, std::min(columns, op_.width() - task * columns), thread);
    });
  }

 private:
  // Whatever the routes hold, NaN included, names an expert.
  int expert_of(int row, int slot) const {
    const float id = op_.routes[row][slot];
    return id >= 0 && id < op_.count ? int(id) : 0;
  }

  // A counting sort.
  void group_by_expert() {
    auto* ends = (int32_t*)(op_.shared + layout_.ends);
    std::fill_n(ends, op_.count, 0);
    for (int row = 0; row < op_.x.count; ++row) {
      for (int slot = 0; slot < op_.active; ++slot) ++ends[expert_of(row, slot)];
    }
    for (int expert = 0, first = 0; expert < op_.count; ++expert) {
      int left = std::exchange(ends[expert], first);
      for (int pieces = ceil_div(left, Experts::kGroupRows); pieces > 0; --pieces) {
        const int size = left / pieces;
        groups_[group_count_++] = {expert, first, size};
        first += size, left -= size;
      }
    }
    for (int row = 0; row < op_.x.count; ++row) {
      for (int slot = 0; slot < op_.active; ++slot)
        choices_[ends[expert_of(row, slot)]++] = {row, op_.routes[row][op_.active + slot]};
    }
  }

  uint8_t* scratch(int thread) const { return workspace_.scratch<uint8_t>(thread); }

  Rows own_rows(const Group& group, int width, int thread) const {
    return {(float*)(scratch(thread) + scratch_.floats), group.size, width, width};
  }

  Rows shared_hidden(const Group& group) const {
    const Rows all{(float*)(op_.shared + layout_.hidden), 0, op_.hidden(), op_.hidden()};
    return all.slice(group.first, group.size);
  }

  // One expert's strips of a matrix, from the strip `first` on.
  Matrix part_of(const Matrix& all, int expert, int first = 0) const {
    const int strips = all.strips() / op_.count;
    return {all.format, (strips - first) * kStrip, all.inputs, all.strip(expert * strips + first)};
  }

  Projection down_projection(const Group& group, int first_strip) const {
    return {.matrix = part_of(op_.down, group.expert, first_strip),
            .x = {nullptr, group.size, op_.hidden(), 0},
            .staged = op_.shared + layout_.staged + group.first * staged_row_bytes(op_.down)};
  }

  // `hidden` may lie where the rows are gathered: they are staged before it is written.
  void project_up(const Group& group, int first, int end, const Rows& hidden, int thread) const {
    const Projection up{.matrix = part_of(op_.gate_up, group.expert),
                        .function = op_.function,
                        .gated = true,
                        .x = own_rows(group, op_.width(), thread),
                        .out = hidden,
                        .staged = scratch(thread) + scratch_.staged};
    prefetch_start(up.matrix.strip(first));
    for (int i = 0; i < group.size; ++i)
      std::memcpy(up.x[i], op_.x[choices_[group.first + i].row], op_.width() * sizeof(float));
    stage_rows<kIsa>(up, workspace_, thread);
    for (int strip = first; strip < end; ++strip)
      multiply_strip<kIsa>(up, strip, workspace_, thread);
  }

  void stage_hidden(const Group& group, const Rows& hidden, int thread) const {
    Projection down = down_projection(group, 0);
    down.x = hidden;
    stage_rows<kIsa>(down, workspace_, thread);
  }

  void project_down(int start, int columns, int thread) const {
    for (int row = 0; row < op_.out.count; ++row) std::fill_n(op_.out[row] + start, columns, 0.0f);
    for (int index = 0; index < group_count_; ++index) {
      const Group& group = groups_[index];
      Projection down = down_projection(group, start / kStrip);
      down.out = own_rows(group, columns, thread);
      for (int strip = 0; strip * kStrip < columns; ++strip)
        multiply_strip<kIsa>(down, strip, workspace_, thread);
      if (index + 1 < group_count_)
        prefetch_start(part_of(op_.down, groups_[index + 1].expert, start / kStrip).data);
      for (int i = 0; i < group.size; ++i) {
        const Choice choice = choices_[group.first + i];
        float* sum = op_.out[choice.row] + start;
        for (int at = 0; at < columns; at += kLanes) {
          const F32 y = load_first(down.out[i] + at, columns - at);
          store_first(sum + at, fma(y, splat(choice.share), load_first(sum + at, columns - at)),
                      columns - at);
        }
      }
    }
  }

  // A product fetches ahead of itself, but nothing has fetched where it starts.
  static void prefetch_start(const uint8_t* weights) {
    for (int at = 0; at < 2048; at += 64) __builtin_prefetch(weights + at);
  }

  const Experts& op_;
  const Workspace& workspace_;
  const ExpertsLayout layout_;
  const ExpertsScratch scratch_;
  Choice* const choices_;
  Group* const groups_;
  const bool few_;
  int group_count_ = 0;
};

}  // namespace

template <>
void run_experts<kIsa>(const Experts& op, const Workspace& workspace) {
  if (op.x.count) Pass(op, workspace).run();
}

}  // namespace unpad
