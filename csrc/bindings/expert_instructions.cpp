// Mixture-of-experts instructions: the router and the experts.
#include <cmath>

#include "bindings/instructions.h"
#include "kernels/experts.h"

namespace unpad {
namespace {

constexpr int kMaxExperts = 1 << 14;

// Writes the `top_k` expert ids (the lower id wins a tie), followed by their softmax weights.
void route_row(const float* scores, int count, int top_k, bool normalise, const float* scale,
               float* ids) {
  float* const best = ids + top_k;
  for (int expert = 0; expert < count; ++expert) {
    const float score = scores[expert];
    int at = std::min(expert, top_k);
    // NaN ranks highest, so that it propagates to the output instead of being dropped.
    for (; at > 0 && (score > best[at - 1] || std::isnan(score)); --at) {
      if (at < top_k) best[at] = best[at - 1], ids[at] = ids[at - 1];
    }
    if (at < top_k) best[at] = score, ids[at] = expert;
  }
  const float max_score = best[0], *softmax_inputs = normalise ? best : scores;
  float total = 0;
  for (int i = 0; i < (normalise ? top_k : count); ++i)
    total += std::exp(softmax_inputs[i] - max_score);
  for (int i = 0; i < top_k; ++i)
    best[i] = std::exp(best[i] - max_score) / total * (scale ? scale[int(ids[i])] : 1.0f);
}

void add_route(Program& program, bool normalise, Floats scale_array, View scores, View out) {
  const int count = scores.width, top_k = out.width / 2;
  program.check_view(out, 2 * top_k);
  check_input(program, scores, count, out);
  require(top_k >= 1 && top_k <= count && count <= kMaxExperts, "too many experts are active");
  const float* scale = copy_weight(program, scale_array, count, true);
  program.add("route", [=](const StepContext& ctx) {
    const Rows from = ctx.rows(scores), to = ctx.rows(out);
    for_each_row(ctx.workspace.pool, to.count, 8 * count, [&](int row, int) {
      route_row(from[row], count, top_k, normalise, scale, to[row]);
    });
  });
}

Experts checked_experts(const Matrix& gate_up, const Matrix& down, int count, int top_k,
                        int64_t rows) {
  require(
      top_k >= 1 && top_k <= count && count <= kMaxExperts && rows >= 1 && rows * top_k <= 1 << 30,
      "the number of experts is out of range");
  require(gate_up.channels == count * 2 * round_up(down.inputs, kPanel / 2) &&
              down.channels == count * round_up(gate_up.inputs, kPanel),
          "the experts' gate_up and down shapes do not match");
  return {.gate_up = gate_up, .down = down, .count = count, .top_k = top_k};
}

void add_experts(Program& program, const Matrix& gate_up, const Matrix& down, int count,
                 Activation activation, int64_t shared, View x, View routes, View out) {
  Experts prototype = checked_experts(gate_up, down, count, routes.width / 2, program.limits.rows);
  program.check_view(out, prototype.width());
  check_input(program, x, out.width, out);
  check_input(program, routes, 2 * prototype.top_k, out);
  program.require_scratch(ExpertsScratch(prototype).bytes);
  prototype.activation = activation;
  prototype.shared = private_range(
      program, shared, ExpertsLayout(prototype, program.limits.rows).bytes, {x, routes, out});
  program.add("experts", [=](const StepContext& ctx) {
    Experts op = prototype;
    op.x = ctx.rows(x), op.routes = ctx.rows(routes), op.out = ctx.rows(out);
    UNPAD_DISPATCH(ctx.isa, run_experts, op, ctx.workspace);
  });
}

}  // namespace

void bind_expert_instructions(nb::module_& module, nb::class_<Program>& program) {
  // Returns (bytes of the shared buffer, bytes of scratch per thread).
  module.def("experts_sizes", [](Format up, Format down, int width, int hidden, int count,
                                 int top_k, int rows) {
    require(width >= 1 && hidden >= 1 && width <= 1 << 24 && hidden <= 1 << 24 && top_k >= 1 &&
                count >= 1 && rows >= 1 && int64_t{rows} * top_k <= 1 << 30,
            "the experts' shape is out of range");
    const Experts op{
        .gate_up = {up, 0, width}, .down = {down, 0, hidden}, .count = count, .top_k = top_k};
    return nb::make_tuple(ExpertsLayout(op, rows).bytes, ExpertsScratch(op).bytes);
  });

  program.def("add_route", &add_route)
      .def("add_experts", &add_experts, nb::keep_alive<1, 2>(), nb::keep_alive<1, 3>());
}

}  // namespace unpad
