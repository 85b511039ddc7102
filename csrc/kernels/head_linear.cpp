#include "kernels/head_linear.h"

#include "kernels/prefetch.h"
#include "simd/simd.h"

namespace unpad {
using namespace simd;

namespace {

// The groups of each block, whose rows count from its start.
std::vector<std::vector<AdapterRows>> split_groups(std::span<const AdapterRows> groups,
                                                   const Tiling& blocks) {
  std::vector<std::vector<AdapterRows>> result(groups.empty() ? 0 : blocks.tiles);
  for (const AdapterRows& group : groups) {
    int block = 0;
    for (const int row : group.rows) {
      while (row >= blocks.start(block + 1)) ++block;
      std::vector<AdapterRows>& own = result[block];
      if (own.empty() || own.back().adapter != group.adapter) own.push_back({group.adapter});
      own.back().rows.push_back(row - blocks.start(block));
    }
  }
  return result;
}

}  // namespace

template <>
void project_heads<kIsa>(const HeadLinear& op, const Workspace& workspace) {
  const Tiling blocks(op.x.count, HeadLinear::kTaskRows);
  const int panels = op.matrix.panels() / op.heads, inputs = op.matrix.inputs;
  const int x_size = op.x.width / op.heads, out_size = op.out.width / op.heads;
  const auto groups = split_groups(op.adapted, blocks);
  workspace.pool.run(blocks.tiles * op.heads, [&](int task, int thread) {
    const int head = task % op.heads, block = task / op.heads;
    const int first = blocks.start(block), rows = blocks.size(block);
    uint8_t* const scratch = workspace.scratch<uint8_t>(thread);
    const Rows hidden{(float*)(scratch + op.hidden_offset()), rows, op.max_rank, op.max_rank};
    const LoraBatch lora =
        groups.empty() ? LoraBatch{} : LoraBatch{groups[block], op.loras[head], hidden};
    const Projection part{.matrix = op.matrix.slice(head * panels, panels),
                          .x = {op.x[first] + head * x_size, rows, inputs, op.x.stride},
                          .out = {op.out[first] + head * out_size, rows, op.outputs, op.out.stride},
                          .packed_x = scratch + op.packed_x_offset(),
                          .lora = lora};
    prefetch_start(part.matrix, 0);
    pack_activations<kIsa>(part, workspace, thread);
    for (int panel = 0; panel < panels; ++panel)
      multiply_panel<kIsa>(part, panel, workspace, thread);
    for (int row = 0; row < rows; ++row)
      std::memmove(part.out[row] + op.outputs, part.x[row] + inputs, (x_size - inputs) * 4);
  });
}

}  // namespace unpad
