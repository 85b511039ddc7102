// Instructions that choose each row's experts, and run them.
#include <cmath>

#include "bindings/instructions.h"
#include "kernels/experts.h"

namespace unpad {
namespace {

constexpr int kMostExperts = 1 << 14;

// Writes the best `active` ids, the lowest of equals first, and then their shares.
void route_row(const float* scores, int count, int active, bool normalise, const float* scale,
               float* ids) {
  float* const best = ids + active;
  for (int expert = 0; expert < count; ++expert) {
    const float score = scores[expert];
    int at = std::min(expert, active);
    // NaN goes first, so that it spoils the row rather than being passed over.
    for (; at > 0 && (score > best[at - 1] || std::isnan(score)); --at) {
      if (at < active) best[at] = best[at - 1], ids[at] = ids[at - 1];
    }
    if (at < active) best[at] = score, ids[at] = expert;
  }
  const float top = best[0], *competing = normalise ? best : scores;
  float total = 0;
  for (int i = 0; i < (normalise ? active : count); ++i) total += std::exp(competing[i] - top);
  for (int i = 0; i < active; ++i)
    best[i] = std::exp(best[i] - top) / total * (scale ? scale[int(ids[i])] : 1.0f);
}

void add_route(Program& program, bool normalise, Floats scale_array, View scores, View out) {
  const int count = scores.width, active = out.width / 2;
  program.check(out, 2 * active);
  check_beside(program, scores, count, out);
  require(active >= 1 && active <= count && count <= kMostExperts, "too many experts are active");
  const float* scale = keep(program, scale_array, count, true);
  program.add("route", [=](const Frame& frame) {
    const Rows from = frame.rows(scores), to = frame.rows(out);
    for_each_row(frame.workspace.pool, to.count, 8 * count, [&](int row, int) {
      route_row(from[row], count, active, normalise, scale, to[row]);
    });
  });
}

Experts shaped(const Matrix& gate_up, const Matrix& down, int count, int active, int64_t rows) {
  require(active >= 1 && active <= count && count <= kMostExperts && rows >= 1 &&
              rows * active <= 1 << 30,
          "the number of experts is out of range");
  require(gate_up.channels == count * 2 * round_up(down.inputs, kStrip / 2) &&
              down.channels == count * round_up(gate_up.inputs, kStrip),
          "the experts' matrices do not fit each other");
  return {.gate_up = gate_up, .down = down, .count = count, .active = active};
}

void add_experts(Program& program, const Matrix& gate_up, const Matrix& down, int count,
                 Function function, int64_t shared, View x, View routes, View out) {
  Experts fixed = shaped(gate_up, down, count, routes.width / 2, program.limits.rows);
  program.check(out, fixed.width());
  check_beside(program, x, out.width, out);
  check_beside(program, routes, 2 * fixed.active, out);
  program.need_scratch(ExpertsScratch(fixed).bytes);
  fixed.function = function;
  fixed.shared =
      own_range(program, shared, ExpertsLayout(fixed, program.limits.rows).bytes, {x, routes, out});
  program.add("experts", [=](const Frame& frame) {
    Experts op = fixed;
    op.x = frame.rows(x), op.routes = frame.rows(routes), op.out = frame.rows(out);
    UNPAD_DISPATCH(frame.isa, run_experts, op, frame.workspace);
  });
}

}  // namespace

void bind_expert_instructions(nb::module_& module, nb::class_<Program>& program) {
  // The bytes of the buffer that threads share, and of each thread's scratch.
  module.def("experts_sizes", [](Format up, Format down, int width, int hidden, int count,
                                 int active, int rows) {
    require(width >= 1 && hidden >= 1 && width <= 1 << 24 && hidden <= 1 << 24 && active >= 1 &&
                count >= 1 && rows >= 1 && int64_t{rows} * active <= 1 << 30,
            "the experts' shape is out of range");
    const Experts op{
        .gate_up = {up, 0, width}, .down = {down, 0, hidden}, .count = count, .active = active};
    return nb::make_tuple(ExpertsLayout(op, rows).bytes, ExpertsScratch(op).bytes);
  });

  program.def("add_route", &add_route)
      .def("add_experts", &add_experts, nb::keep_alive<1, 2>(), nb::keep_alive<1, 3>());
}

}  // namespace unpad
