// Stateless instructions, in which each row is independent.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <cmath>
#include <cstring>

#include "bindings/instructions.h"
#include "bindings/lora.h"
#include "kernels/head_linear.h"
#include "kernels/projection.h"
#include "kernels/soft_cap.h"

namespace unpad {

using namespace nb::literals;

namespace {

struct NormSpec {
  int group;
  float eps;
  bool subtract_mean;
  Floats weight, bias;
};

Norm copy_norm(Program& program, const NormSpec* norm, int width) {
  if (!norm) return {};
  require(norm->group >= 1 && width % norm->group == 0, "a norm's groups do not fit the row");
  return {norm->group, norm->eps, norm->subtract_mean, copy_weight(program, norm->weight, width),
          copy_weight(program, norm->bias, width, true)};
}

void add_input(Program& program, const std::string& name, View out) {
  program.check_view(out, out.width);
  const size_t index = program.inputs.size();
  program.inputs.push_back({name, out.width});
  program.add("input", [=](const StepContext& ctx) {
    const Rows to = ctx.rows(out);
    const float* from = ctx.step.named_inputs[index].data();
    for_each_row(ctx.workspace.pool, to.count, to.width, [&](int row, int) {
      const int64_t token_row = out.per_output ? ctx.step.output_rows[row] : row;
      std::copy_n(from + token_row * to.width, to.width, to[row]);
    });
  });
}

void add_output(Program& program, const std::string& name, View x) {
  program.check_view(x, x.width);
  require(x.per_output, "a named output has the output rows");
  const size_t index = program.outputs.size();
  program.outputs.push_back({name, x.width});
  program.add("output", [=](const StepContext& ctx) {
    const Rows from = ctx.rows(x);
    float* to = ctx.step.named_outputs[index];
    for_each_row(ctx.workspace.pool, from.count, from.width, [&](int row, int) {
      std::copy_n(from[row], from.width, to + int64_t{row} * from.width);
    });
  });
}

void add_embed(Program& program, const Matrix& table, bool by_position, View out, int offset) {
  program.check_view(out, table.inputs);
  require(offset >= 0 && offset < table.channels, "an embedding's offset is outside its table");
  int& limit = by_position ? program.limits.positions : program.limits.tokens;
  limit = std::min(limit, table.channels - offset);
  program.add("embed", [=](const StepContext& ctx) {
    const Rows rows = ctx.rows(out);
    const Indices& ids = by_position ? ctx.indices(out).positions : ctx.indices(out).tokens;
    for_each_row(ctx.workspace.pool, rows.count, rows.width, [&](int row, int) {
      UNPAD_DISPATCH(ctx.isa, unpack_channel, table, ids[row] + offset, rows[row]);
    });
  });
}

void add_image_features(Program& program, int slot, bool adds, View x, View out) {
  program.check_view(out, out.width);
  check_input(program, x, out.width, out);
  require(slot >= 0, "a slot of image features is negative");
  const int64_t column = int64_t{slot} * out.width;
  program.limits.feature_width = std::max(program.limits.feature_width, column + out.width);
  program.add("image features", [=](const StepContext& ctx) {
    const Rows from = ctx.rows(x), to = ctx.rows(out);
    const Indices& images = ctx.indices(out).images;
    if (images.empty() && from.data == to.data) return;
    for_each_row(ctx.workspace.pool, to.count, to.width, [&](int row, int) {
      std::memmove(to[row], from[row], to.width * sizeof(float));
      if (images.empty() || images[row] < 0) return;
      const float* features = &ctx.step.image_features[images[row] * ctx.step.feature_width];
      for (int i = 0; i < to.width; ++i)
        to[row][i] = adds ? to[row][i] + features[column + i] : features[column + i];
    });
  });
}

void add_clamp(Program& program, float low, float high, View x, View out) {
  program.check_view(out, out.width);
  check_input(program, x, out.width, out);
  program.add("clamp", [=](const StepContext& ctx) {
    const Rows from = ctx.rows(x), to = ctx.rows(out);
    for_each_row(ctx.workspace.pool, to.count, to.width, [&](int row, int) {
      std::transform(from[row], from[row] + to.width, to[row],
                     [=](float value) { return std::min(std::max(value, low), high); });
    });
  });
}

void add_norm(Program& program, const NormSpec& spec, View x, View out) {
  program.check_view(out, out.width);
  check_input(program, x, out.width, out);
  const Norm norm = copy_norm(program, &spec, out.width);
  program.add("norm", [=](const StepContext& ctx) {
    const Rows from = ctx.rows(x), to = ctx.rows(out);
    for_each_row(ctx.workspace.pool, to.count, to.width, [&](int row, int) {
      UNPAD_DISPATCH(ctx.isa, norm_row, norm, from[row], to.width, to[row]);
    });
  });
}

void add_elementwise(Program& program, View x, View out, Activation activation, float factor,
                     View times, View plus) {
  program.check_view(out, out.width);
  check_input(program, x, x.width == 1 ? 1 : out.width, out);
  check_input(program, times, out.width, out, true);
  check_input(program, plus, out.width, out, true);
  program.add("elementwise", [=](const StepContext& ctx) {
    const Elementwise op{ctx.rows(x),   ctx.rows(times), ctx.rows(plus),
                         ctx.rows(out), factor,          activation};
    UNPAD_DISPATCH(ctx.isa, elementwise, op, ctx.workspace.pool);
  });
}

void add_select_rows(Program& program, View x, View out) {
  program.check_view(x, out.width);
  program.check_view(out, out.width);
  require(!x.per_output && out.per_output, "selection goes from token rows to output rows");
  program.add("select rows", [=](const StepContext& ctx) {
    const Rows from = ctx.rows(x), to = ctx.rows(out);
    for_each_row(ctx.workspace.pool, to.count, to.width, [&](int row, int) {
      std::memmove(to[row], from[ctx.step.output_rows[row]], to.width * sizeof(float));
    });
  });
}

void add_slice_heads(Program& program, int start, int size, int head_size, View x, View out) {
  program.check_view(out, out.width);
  check_input(program, x, x.width, out);
  require(start >= 0 && size >= 1 && head_size >= size && start <= head_size - size &&
              x.width % head_size == 0 && out.width == x.width / head_size * size,
          "the columns do not fit the heads");
  program.add("slice heads", [=](const StepContext& ctx) {
    const Rows from = ctx.rows(x), to = ctx.rows(out);
    for_each_row(ctx.workspace.pool, to.count, to.width, [&](int row, int) {
      for (int head = 0; head * size < to.width; ++head)
        std::memmove(to[row] + head * size, from[row] + head * head_size + start,
                     size * sizeof(float));
    });
  });
}

void add_rotary_angles(Program& program, Floats frequency_array, float scale, View out, float beta,
                       int period, const std::vector<int>& axes) {
  const int count = out.width / 2;
  program.check_view(out, 2 * count);
  require(period >= 1, "the period of the attention temperature must be positive");
  require(axes.empty() || int(axes.size()) == count, "each frequency needs an axis");
  for (int axis : axes) require(axis >= 0 && axis < 3, "a rotary axis is out of range");
  const float* frequencies = copy_weight(program, frequency_array, count);
  program.add("rotary angles", [=](const StepContext& ctx) {
    const Rows rows = ctx.rows(out);
    const Indices& rotary = ctx.indices(out).rotary;
    const bool by_axis = !axes.empty() && !rotary.empty();
    for_each_row(ctx.workspace.pool, rows.count, 16 * count, [&](int row, int) {
      const int position = ctx.indices(out).positions[row];
      const float factor = scale * (1 + beta * std::log(1.0f + position / period));
      for (int i = 0; i < count; ++i) {
        const float angle = (by_axis ? rotary[3 * row + axes[i]] : position) * frequencies[i];
        rows[row][i] = std::cos(angle) * factor;
        rows[row][count + i] = std::sin(angle) * factor;
      }
    });
  });
}

void add_rope(Program& program, int head_size, int start, bool interleaved, View x, View angles,
              View out) {
  program.check_view(out, out.width);
  check_input(program, x, out.width, out);
  check_input(program, angles, angles.width / 2 * 2, out);
  require(head_size >= 1 && out.width % head_size == 0 && start >= 0 &&
              start <= head_size - angles.width,
          "the rotary angles do not fit the head size");
  program.add("rope", [=](const StepContext& ctx) {
    const Rope op{ctx.rows(x), ctx.rows(angles), ctx.rows(out), head_size, start, interleaved};
    UNPAD_DISPATCH(ctx.isa, rotate_heads, op, ctx.workspace.pool);
  });
}

void add_head_linear(Program& program, const Matrix& matrix, int heads, View x, View out,
                     const std::vector<std::vector<const PackedLora*>>& adapters) {
  program.check_view(out, out.width);
  check_input(program, x, x.width, out);
  require(heads >= 1 && x.width % heads == 0 && out.width % heads == 0,
          "the columns do not fit the heads");
  const int copied = x.width / heads - matrix.inputs;
  require(copied >= 0 && out.width / heads > copied &&
              matrix.channels == heads * round_up(out.width / heads - copied, kPanel),
          "the heads' matrices have the wrong shape");
  HeadLinear prototype{matrix, heads, out.width / heads - copied};
  const auto loras = std::make_shared<const HeadLoras>(adapters, matrix, heads);
  if ((prototype.max_rank = loras->max_rank))
    program.limits.adapters = std::min<int64_t>(program.limits.adapters, adapters.size());
  program.require_scratch(prototype.scratch_bytes());
  program.add("head linear", [=](const StepContext& ctx) {
    HeadLinear op = prototype;
    op.x = ctx.rows(x), op.out = ctx.rows(out);
    if (op.max_rank) op.adapted = ctx.indices(out).by_adapter, op.loras = loras->by_head.data();
    UNPAD_DISPATCH(ctx.isa, project_heads, op, ctx.workspace);
  });
}

void add_projection(Program& program, const Matrix& matrix, const NormSpec* norm, Floats bias,
                    Activation activation, bool gated, View x, View residual, View out,
                    int64_t packed_x, const std::vector<const PackedLora*>& adapters,
                    int64_t lora_hidden) {
  require(
      gated ? round_up(out.width, kPanel / 2) * 2 == matrix.channels : out.width == matrix.channels,
      "a projection's output has the wrong width");
  program.check_view(out, out.width);
  check_input(program, x, matrix.inputs, out);
  check_input(program, residual, out.width, out, true);
  program.require_scratch(projection_scratch_bytes(matrix));
  const Projection prototype{
      .matrix = matrix,
      .norm = copy_norm(program, norm, matrix.inputs),
      .bias = copy_weight(program, bias, matrix.panels() * kPanel, true),
      .activation = activation,
      .gated = gated,
      .packed_x = program.arena_range(packed_x, packed_row_bytes(matrix) * program.limits.rows)};
  const auto loras = std::make_shared<const ProjectionLoras>(adapters, matrix);
  Rows hidden{.width = loras->max_rank, .stride = loras->max_rank};
  if (hidden.width) {
    program.require_scratch(lora_scratch_bytes(matrix.inputs));
    hidden.data = (float*)program.arena_range(lora_hidden, hidden.stride * program.limits.rows * 4);
    program.limits.adapters = std::min<int64_t>(program.limits.adapters, adapters.size());
  }
  const PrefetchHint* next = &program.register_weights(prefetch_hint_for(matrix, program.isa()));
  program.add("projection", [=](const StepContext& ctx) {
    Projection op = prototype;
    if (hidden.width) op.lora = {ctx.indices(out).by_adapter, loras->by_adapter.data(), hidden};
    op.next = *next;
    op.x = ctx.rows(x), op.residual = ctx.rows(residual), op.out = ctx.rows(out);
    UNPAD_DISPATCH(ctx.isa, project, op, ctx.workspace);
  });
}

// Logits are computed and sampled `tile_rows` rows at a time, which bounds their memory.
void add_lm_head(Program& program, const Matrix& matrix, View x, int tile_rows, int64_t logits,
                 int64_t packed_x, int64_t outliers, float cap, std::optional<Floats> bias) {
  const int vocabulary = matrix.channels;
  const int64_t stride = logits_row_floats(vocabulary);
  program.check_view(x, matrix.inputs);
  require(x.per_output && !program.vocabulary, "a program has one LM head, over its output rows");
  require(tile_rows >= 1 && tile_rows <= program.limits.rows, "the LM head's tile is out of range");
  program.require_scratch(
      std::max(projection_scratch_bytes(matrix), sampler_scratch_bytes(vocabulary)));
  const Projection prototype{
      .matrix = matrix,
      .bias = bias ? copy_weight(program, *bias, matrix.panels() * kPanel) : nullptr,
      .out = {(float*)program.arena_range(logits, tile_rows * stride * 4), 0, vocabulary, stride},
      .packed_x = program.arena_range(packed_x, packed_row_bytes(matrix) * tile_rows),
      .outliers = program.arena_range(outliers, kOutlierRowBytes * tile_rows)};
  program.vocabulary = vocabulary;
  const PrefetchHint* next = &program.register_weights(prefetch_hint_for(matrix, program.isa()));
  program.add("lm head", [=](const StepContext& ctx) {
    if (ctx.params.empty()) return;
    const Rows rows = ctx.rows(x);
    for (int first = 0; first < rows.count && !ctx.interrupted; first += tile_rows) {
      Projection op = prototype;
      op.next = *next;
      op.out.count = std::min(tile_rows, rows.count - first);
      op.x = rows.slice(first, op.out.count);
      UNPAD_DISPATCH(ctx.isa, project, op, ctx.workspace);
      ctx.workspace.pool.run(op.out.count, [&](int row, int thread) {
        if (cap > 0) UNPAD_DISPATCH(ctx.isa, soft_cap, op.out[row], vocabulary, cap);
        UNPAD_DISPATCH(ctx.isa, sample, op.out[row], vocabulary, ctx.params[first + row],
                       ctx.workspace.scratch<uint8_t>(thread));
      });
    }
  });
}

}  // namespace

void bind_row_instructions(nb::module_& module, nb::class_<Program>& program) {
  nb::enum_<Activation>(module, "Function")
      .value("identity", Activation::kIdentity)
      .value("silu", Activation::kSilu)
      .value("gelu", Activation::kGelu)
      .value("gelu_tanh", Activation::kGeluTanh)
      .value("relu", Activation::kRelu)
      .value("relu2", Activation::kRelu2)
      .value("sigmoid", Activation::kSigmoid);
  nb::class_<NormSpec>(module, "Norm").def(nb::init<int, float, bool, Floats, Floats>());

  nb::class_<PackedLora>(module, "Lora")
      .def(nb::init<int, bool, Array<const uint8_t>, Floats, Array<const int32_t, 2>, int64_t>(),
           "inputs"_a, "half"_a, "weights"_a.noconvert(), "scales"_a, "ranges"_a,
           "following_bytes"_a = 0);
  module.def("lora_scratch_bytes", &lora_scratch_bytes);

  module.attr("OUTLIER_ROW_BYTES") = kOutlierRowBytes;

  // Returns (bytes of one row of logits, bytes of scratch per thread).
  module.def("sampler_sizes", [](int vocabulary) {
    return nb::make_tuple(logits_row_floats(vocabulary) * 4, sampler_scratch_bytes(vocabulary));
  });

  module.def(
      "head_linear_scratch_bytes",
      [](Format format, int inputs, int max_rank) {
        require(inputs >= 1 && inputs <= 1 << 24, "the heads' shape is out of range");
        const Matrix matrix{format, 0, inputs};
        return HeadLinear{.matrix = matrix, .max_rank = max_rank}.scratch_bytes();
      },
      "format"_a, "inputs"_a, "max_rank"_a = 0);

  program.def("add_input", &add_input)
      .def("add_output", &add_output)
      .def("add_embed", &add_embed, "table"_a, "by_position"_a, "out"_a, "offset"_a = 0,
           nb::keep_alive<1, 2>())
      .def("add_image_features", &add_image_features)
      .def("add_clamp", &add_clamp)
      .def("add_norm", &add_norm)
      .def("add_elementwise", &add_elementwise, "x"_a, "out"_a,
           "function"_a = Activation::kIdentity, "factor"_a = 1.0f, "times"_a = View{},
           "plus"_a = View{})
      .def("add_select_rows", &add_select_rows)
      .def("add_slice_heads", &add_slice_heads)
      .def("add_rotary_angles", &add_rotary_angles, "frequencies"_a, "scale"_a, "out"_a,
           "beta"_a = 0.0f, "period"_a = 1, "axes"_a = std::vector<int>{})
      .def("add_rope", &add_rope)
      .def("add_head_linear", &add_head_linear, "matrix"_a, "heads"_a, "x"_a, "out"_a,
           "adapters"_a = std::vector<std::vector<const PackedLora*>>{}, nb::keep_alive<1, 2>())
      .def("add_projection", &add_projection, "matrix"_a, "norm"_a.none(), "bias"_a, "function"_a,
           "gated"_a, "x"_a, "residual"_a, "out"_a, "packed_x"_a,
           "adapters"_a = std::vector<const PackedLora*>{}, "lora_hidden"_a = 0,
           nb::keep_alive<1, 2>())
      .def("add_lm_head", &add_lm_head, "matrix"_a, "x"_a, "tile_rows"_a, "logits"_a, "packed_x"_a,
           "outliers"_a, "cap"_a = 0.0f, "bias"_a = nb::none(), nb::keep_alive<1, 2>());
}

}  // namespace unpad
