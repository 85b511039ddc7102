// Stores each position's hidden state in the KV pages, as F32, and loads the previous position's.
// A multi-token-prediction head takes that as its input.
#include <algorithm>
#include <cstring>

#include "bindings/instructions.h"
#include "kernels/attention.h"

namespace unpad {
namespace {

// Checks that the hidden state fits its pages. Returns a function that finds a position's row.
auto hidden_state_locator(Program& program, int group, int64_t offset, const View& view) {
  program.check_view(view, view.width);
  require(size_t(group) < program.limits.page_pools.size(), "no such cache group");
  program.limits.page_pools[group].by_position = true;
  const BlockPool pool = program.limits.page_pools[group];
  const int64_t row_bytes = int64_t{view.width} * sizeof(float);
  require(offset >= 0 && offset % 64 == 0 && offset <= pool.stride - kPageTokens * row_bytes,
          "the hidden state lies outside its page");
  require(pool.window != 1, "the window does not reach the previous position");
  return [=](const Step& step, int sequence, int position) {
    const PageTable& table = step.tables[group];
    const int page = table.pages[table.offsets[sequence] + position / kPageTokens];
    return pool.data + page * pool.stride + offset + position % kPageTokens * row_bytes;
  };
}

void add_store_hidden(Program& program, int group, int64_t offset, View x) {
  const auto locate = hidden_state_locator(program, group, offset, x);
  program.add("store hidden", [=](const StepContext& ctx) {
    const Rows rows = ctx.rows(x);
    const RowIndices& indices = ctx.indices(x);
    for_each_row(ctx.workspace.pool, rows.count, rows.width, [&](int row, int) {
      std::memcpy(locate(ctx.step, indices.sequences[row], indices.positions[row]), rows[row],
                  rows.width * sizeof(float));
    });
  });
}

void add_load_hidden(Program& program, int group, int64_t offset, View out) {
  const auto locate = hidden_state_locator(program, group, offset, out);
  program.add("load hidden", [=](const StepContext& ctx) {
    const Rows rows = ctx.rows(out);
    const RowIndices& indices = ctx.indices(out);
    for_each_row(ctx.workspace.pool, rows.count, rows.width, [&](int row, int) {
      if (indices.positions[row] == 0)
        std::fill_n(rows[row], rows.width, 0.0f);
      else
        std::memcpy(rows[row], locate(ctx.step, indices.sequences[row], indices.positions[row] - 1),
                    rows.width * sizeof(float));
    });
  });
}

}  // namespace

void bind_hidden_state(nb::class_<Program>& program) {
  program.def("add_store_hidden", &add_store_hidden).def("add_load_hidden", &add_load_hidden);
}

}  // namespace unpad
