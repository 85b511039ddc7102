#include "kernels/head_linear.h"

#include "kernels/prefetch.h"
#include "simd/simd.h"

namespace unpad {
using namespace simd;

template <>
void project_heads<kIsa>(const HeadLinear& op, const Workspace& workspace) {
  const Tiling blocks(op.x.count, HeadLinear::kTaskRows);
  const int panels = op.matrix.panels() / op.heads, inputs = op.matrix.inputs;
  const int x_size = op.x.width / op.heads, out_size = op.out.width / op.heads;
  workspace.pool.run(blocks.tiles * op.heads, [&](int task, int thread) {
    const int head = task % op.heads, block = task / op.heads;
    const int first = blocks.start(block), rows = blocks.size(block);
    const Projection part{.matrix = op.matrix.slice(head * panels, panels),
                          .x = {op.x[first] + head * x_size, rows, inputs, op.x.stride},
                          .out = {op.out[first] + head * out_size, rows, op.outputs, op.out.stride},
                          .packed_x = workspace.scratch<uint8_t>(thread) + op.packed_x_offset()};
    prefetch_start(part.matrix, 0);
    pack_activations<kIsa>(part, workspace, thread);
    for (int panel = 0; panel < panels; ++panel)
      multiply_panel<kIsa>(part, panel, workspace, thread);
    for (int row = 0; row < rows; ++row)
      std::memmove(part.out[row] + op.outputs, part.x[row] + inputs, (x_size - inputs) * 4);
  });
}

}  // namespace unpad
