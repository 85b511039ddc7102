// Mixture-of-experts instructions: the router and the experts.
#include <bitset>

#include "bindings/instructions.h"
#include "kernels/experts.h"
#include "kernels/routing.h"

namespace unpad {
namespace {

constexpr int kMaxExperts = 1 << 14;

void add_route(Program& program, bool normalise, Floats scale, View scores, View out, bool sigmoid,
               Floats bias, int groups, int top_groups, float factor, float eps) {
  const int count = scores.width, top_k = out.width / 2;
  program.check_view(out, 2 * top_k);
  check_input(program, scores, count, out);
  require(top_groups >= 1 && top_groups <= groups && count % groups == 0 &&
              (groups == 1 || (sigmoid && count / groups >= 2)),
          "the experts do not fit their groups");
  require(top_k >= 1 && top_k <= count / groups * top_groups && count <= kMaxExperts,
          "too many experts are active");
  require(sigmoid || !bias.size(), "only sigmoid routing has a bias");
  const Routing routing{count,
                        top_k,
                        normalise,
                        sigmoid,
                        groups,
                        top_groups,
                        factor,
                        eps,
                        copy_weight(program, scale, count, true),
                        copy_weight(program, bias, count, true)};
  program.require_scratch(4 * routing.scratch_floats());
  program.add("route", [=](const StepContext& ctx) {
    const Rows from = ctx.rows(scores), to = ctx.rows(out);
    for_each_row(ctx.workspace.pool, to.count, 8 * count, [&](int row, int thread) {
      routing.route(from[row], to[row], ctx.workspace.scratch<float>(thread));
    });
  });
}

Experts checked_experts(const Matrix& gate_up, const Matrix& down, int count, int top_k,
                        int64_t rows, bool gated) {
  require(
      top_k >= 1 && top_k <= count && count <= kMaxExperts && rows >= 1 && rows * top_k <= 1 << 30,
      "the number of experts is out of range");
  require(gate_up.channels == count * round_up(int64_t{down.inputs} << gated, kPanel) &&
              down.channels == count * round_up(gate_up.inputs, kPanel),
          "the experts' gate_up and down shapes do not match");
  return {.gate_up = gate_up, .down = down, .count = count, .top_k = top_k, .ungated = !gated};
}

void add_experts(Program& program, const Matrix& gate_up, const Matrix& down, int count,
                 Activation activation, int64_t shared, View x, View routes, View out, bool gated,
                 Floats gate_up_bias, Floats down_bias, float alpha, float limit) {
  Experts prototype =
      checked_experts(gate_up, down, count, routes.width / 2, program.limits.rows, gated);
  require(limit == 0 || (limit > 0 && gated), "a clamp needs a gate and a positive limit");
  program.check_view(out, prototype.width());
  check_input(program, x, out.width, out);
  check_input(program, routes, 2 * prototype.top_k, out);
  program.require_scratch(ExpertsScratch(prototype).bytes);
  prototype.activation = activation, prototype.clamp = {alpha, limit};
  prototype.gate_up_bias = copy_weight(program, gate_up_bias, gate_up.channels, true);
  prototype.down_bias = copy_weight(program, down_bias, down.channels, true);
  prototype.shared = private_range(
      program, shared, ExpertsLayout(prototype, program.limits.rows).bytes, {x, routes, out});
  program.add("experts", [=](const StepContext& ctx) {
    Experts op = prototype;
    op.x = ctx.rows(x), op.routes = ctx.rows(routes), op.out = ctx.rows(out);
    UNPAD_DISPATCH(ctx.isa, run_experts, op, ctx.workspace);
  });
}

// Calls `fetch` with the ids of the experts that the step's rows are routed to.
void add_expert_fetch(Program& program, int count, nb::callable fetch, View routes) {
  program.check_view(routes, routes.width);
  require(count >= 1 && count <= kMaxExperts, "the number of experts is out of range");
  program.add("fetch_experts", [=](const StepContext& ctx) {
    const Experts op{.count = count, .routes = ctx.rows(routes)};
    if (!op.routes.count) return;
    std::bitset<kMaxExperts> used;
    for (int row = 0; row < op.routes.count; ++row) {
      for (int slot = 0; slot < routes.width / 2; ++slot) used[op.expert_of(row, slot)] = true;
    }
    const nb::gil_scoped_acquire locked;
    nb::list ids;
    for (int expert = 0; expert < count; ++expert) {
      if (used[expert]) ids.append(expert);
    }
    fetch(ids);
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

  module.def("route_scratch_bytes", [](int count, int groups) {
    require(groups >= 1 && groups <= count && count <= kMaxExperts,
            "the number of experts is out of range");
    const Routing routing{.count = count, .sigmoid = true, .groups = groups};
    return 4 * routing.scratch_floats();
  });

  program.def("add_route", &add_route)
      .def("add_expert_fetch", &add_expert_fetch)
      .def("add_experts", &add_experts, nb::keep_alive<1, 2>(), nb::keep_alive<1, 3>());
}

}  // namespace unpad
