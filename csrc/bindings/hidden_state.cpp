// Rows that are kept in pages, as plain floats, for the next position to read.
#include <algorithm>
#include <cstring>

#include "bindings/instructions.h"
#include "kernels/attention.h"

namespace unpad {
namespace {

// Checks where the rows lie within a group's pages. Returns how to find one in a step.
auto kept_row(const Program& program, int group, int64_t offset, const View& view) {
  program.check(view, view.width);
  require(size_t(group) < program.limits.page_pools.size(), "no such cache group");
  const Pool pool = program.limits.page_pools[group];
  const int64_t row_bytes = int64_t{view.width} * sizeof(float);
  require(offset >= 0 && offset % 64 == 0 && offset <= pool.stride - kPageTokens * row_bytes,
          "kept rows lie outside their page");
  require(pool.window != 1, "the window does not reach the previous row");
  return [=](const Step& step, int sequence, int position) {
    const PageTable& table = step.tables[group];
    const int page = table.pages[table.offsets[sequence] + position / kPageTokens];
    return pool.data + page * pool.stride + offset + position % kPageTokens * row_bytes;
  };
}

void add_store_hidden(Program& program, int group, int64_t offset, View x) {
  const auto kept = kept_row(program, group, offset, x);
  program.add("keep rows", [=](const Frame& frame) {
    const Rows rows = frame.rows(x);
    const RowIndices& at = frame.indices(x);
    for_each_row(frame.workspace.pool, rows.count, rows.width, [&](int row, int) {
      std::memcpy(kept(frame.step, at.sequences[row], at.positions[row]), rows[row],
                  rows.width * sizeof(float));
    });
  });
}

void add_load_hidden(Program& program, int group, int64_t offset, View out) {
  const auto kept = kept_row(program, group, offset, out);
  program.add("previous rows", [=](const Frame& frame) {
    const Rows rows = frame.rows(out);
    const RowIndices& at = frame.indices(out);
    for_each_row(frame.workspace.pool, rows.count, rows.width, [&](int row, int) {
      if (at.positions[row] == 0)
        std::fill_n(rows[row], rows.width, 0.0f);
      else
        std::memcpy(rows[row], kept(frame.step, at.sequences[row], at.positions[row] - 1),
                    rows.width * sizeof(float));
    });
  });
}

}  // namespace

void bind_hidden_state(nb::class_<Program>& program) {
  program.def("add_store_hidden", &add_store_hidden).def("add_load_hidden", &add_load_hidden);
}

}  // namespace unpad
