// Instructions that treat each row alone.
#include <cmath>
#include <cstring>

#include "bindings/instructions.h"
#include "kernels/projection.h"
#include "kernels/soft_cap.h"

namespace unpad {

using namespace nb::literals;

namespace {

struct NormSettings {
  int group;
  float eps;
  bool centred;
  Floats weight, bias;
};

Norm keep_norm(Program& program, const NormSettings* norm, int width) {
  if (!norm) return {};
  require(norm->group >= 1 && width % norm->group == 0, "a norm's groups do not fit the row");
  return {norm->group, norm->eps, norm->centred, keep(program, norm->weight, width),
          keep(program, norm->bias, width, true)};
}

void add_embed(Program& program, const Matrix& table, bool by_position, View out) {
  program.check(out, table.inputs);
  int& limit = by_position ? program.limits.positions : program.limits.tokens;
  limit = std::min(limit, table.channels);
  program.add("embed", [=](const Frame& frame) {
    const Rows rows = frame.rows(out);
    const Indices& ids = by_position ? frame.indices(out).positions : frame.indices(out).tokens;
    for_each_row(frame.workspace.pool, rows.count, rows.width, [&](int row, int) {
      UNPAD_DISPATCH(frame.isa, unpack_channel, table, ids[row], rows[row]);
    });
  });
}

void add_norm(Program& program, const NormSettings& settings, View x, View out) {
  program.check(out, out.width);
  check_beside(program, x, out.width, out);
  const Norm norm = keep_norm(program, &settings, out.width);
  program.add("norm", [=](const Frame& frame) {
    const Rows from = frame.rows(x), to = frame.rows(out);
    for_each_row(frame.workspace.pool, to.count, to.width, [&](int row, int) {
      UNPAD_DISPATCH(frame.isa, norm_row, norm, from[row], to.width, to[row]);
    });
  });
}

void add_elementwise(Program& program, View x, View out, Function function, float factor,
                     View times, View plus) {
  program.check(out, out.width);
  check_beside(program, x, x.width == 1 ? 1 : out.width, out);
  check_beside(program, times, out.width, out, true);
  check_beside(program, plus, out.width, out, true);
  program.add("elementwise", [=](const Frame& frame) {
    const Elementwise op{frame.rows(x), frame.rows(times), frame.rows(plus), frame.rows(out),
                         factor,        function};
    UNPAD_DISPATCH(frame.isa, elementwise, op, frame.workspace.pool);
  });
}

void add_select_rows(Program& program, View x, View out) {
  program.check(x, out.width);
  program.check(out, out.width);
  require(!x.outputs && out.outputs, "selection goes from token rows to output rows");
  program.add("select rows", [=](const Frame& frame) {
    const Rows from = frame.rows(x), to = frame.rows(out);
    for_each_row(frame.workspace.pool, to.count, to.width, [&](int row, int) {
      std::memmove(to[row], from[frame.step.output_rows[row]], to.width * sizeof(float));
    });
  });
}

void add_slice_heads(Program& program, int start, int size, int head_size, View x, View out) {
  program.check(out, out.width);
  check_beside(program, x, x.width, out);
  require(start >= 0 && size >= 1 && head_size >= size && start <= head_size - size &&
              x.width % head_size == 0 && out.width == x.width / head_size * size,
          "the columns do not fit the heads");
  program.add("head columns", [=](const Frame& frame) {
    const Rows from = frame.rows(x), to = frame.rows(out);
    for_each_row(frame.workspace.pool, to.count, to.width, [&](int row, int) {
      for (int head = 0; head * size < to.width; ++head)
        std::memmove(to[row] + head * size, from[row] + head * head_size + start,
                     size * sizeof(float));
    });
  });
}

void add_rotary_angles(Program& program, Floats frequency_array, float scale, View out) {
  const int count = out.width / 2;
  program.check(out, 2 * count);
  const float* frequencies = keep(program, frequency_array, count);
  program.add("rotary angles", [=](const Frame& frame) {
    const Rows rows = frame.rows(out);
    for_each_row(frame.workspace.pool, rows.count, 16 * count, [&](int row, int) {
      for (int i = 0; i < count; ++i) {
        const float angle = frame.indices(out).positions[row] * frequencies[i];
        rows[row][i] = std::cos(angle) * scale;
        rows[row][count + i] = std::sin(angle) * scale;
      }
    });
  });
}

void add_projection(Program& program, const Matrix& matrix, const NormSettings* norm, Floats bias,
                    Function function, bool gated, View x, View residual, View out,
                    int64_t staged) {
  require(
      gated ? round_up(out.width, kStrip / 2) * 2 == matrix.channels : out.width == matrix.channels,
      "a projection's output has the wrong width");
  program.check(out, out.width);
  check_beside(program, x, matrix.inputs, out);
  check_beside(program, residual, out.width, out, true);
  program.need_scratch(projection_scratch_bytes(matrix));
  const Projection fixed{
      .matrix = matrix,
      .norm = keep_norm(program, norm, matrix.inputs),
      .bias = keep(program, bias, matrix.strips() * kStrip, true),
      .function = function,
      .gated = gated,
      .staged = program.arena_range(staged, staged_row_bytes(matrix) * program.limits.rows)};
  const Upcoming* next = &program.reads(strips_of(matrix));
  program.add("projection", [=](const Frame& frame) {
    Projection op = fixed;
    op.next = *next;
    op.x = frame.rows(x), op.residual = frame.rows(residual), op.out = frame.rows(out);
    UNPAD_DISPATCH(frame.isa, project, op, frame.workspace);
  });
}

// Logits exist for `tile_rows` rows at a time, and are reduced before the next tile.
void add_lm_head(Program& program, const Matrix& matrix, View x, int tile_rows, int64_t logits,
                 int64_t staged, float cap) {
  const int vocabulary = matrix.channels;
  const int64_t stride = readout_row_floats(vocabulary);
  program.check(x, matrix.inputs);
  require(x.outputs && !program.vocabulary, "a program has one head, over its output rows");
  require(tile_rows >= 1 && tile_rows <= program.limits.rows, "the head's tile is out of range");
  program.need_scratch(
      std::max(projection_scratch_bytes(matrix), readout_scratch_bytes(vocabulary)));
  const Projection fixed{
      .matrix = matrix,
      .out = {(float*)program.arena_range(logits, tile_rows * stride * 4), 0, vocabulary, stride},
      .staged = program.arena_range(staged, staged_row_bytes(matrix) * tile_rows)};
  program.vocabulary = vocabulary;
  const Upcoming* next = &program.reads(strips_of(matrix));
  program.add("head", [=](const Frame& frame) {
    const Rows rows = frame.rows(x);
    for (int first = 0; first < rows.count && !frame.interrupted; first += tile_rows) {
      Projection op = fixed;
      op.next = *next;
      op.out.count = std::min(tile_rows, rows.count - first);
      op.x = rows.slice(first, op.out.count);
      UNPAD_DISPATCH(frame.isa, project, op, frame.workspace);
      frame.workspace.pool.run(op.out.count, [&](int row, int thread) {
        if (cap > 0) UNPAD_DISPATCH(frame.isa, soft_cap, op.out[row], vocabulary, cap);
        UNPAD_DISPATCH(frame.isa, read_out, op.out[row], vocabulary, frame.readouts[first + row],
                       frame.workspace.scratch<uint8_t>(thread));
      });
    }
  });
}

}  // namespace

void bind_row_instructions(nb::module_& module, nb::class_<Program>& program) {
  nb::enum_<Function>(module, "Function")
      .value("identity", Function::kIdentity)
      .value("silu", Function::kSilu)
      .value("gelu", Function::kGelu)
      .value("gelu_tanh", Function::kGeluTanh)
      .value("relu", Function::kRelu)
      .value("sigmoid", Function::kSigmoid);
  nb::class_<NormSettings>(module, "Norm").def(nb::init<int, float, bool, Floats, Floats>());

  // The bytes of one row of logits, and of each thread's scratch.
  module.def("sampler_sizes", [](int vocabulary) {
    return nb::make_tuple(readout_row_floats(vocabulary) * 4, readout_scratch_bytes(vocabulary));
  });

  program.def("add_embed", &add_embed, nb::keep_alive<1, 2>())
      .def("add_norm", &add_norm)
      .def("add_elementwise", &add_elementwise, "x"_a, "out"_a, "function"_a = Function::kIdentity,
           "factor"_a = 1.0f, "times"_a = View{}, "plus"_a = View{})
      .def("add_select_rows", &add_select_rows)
      .def("add_slice_heads", &add_slice_heads)
      .def("add_rotary_angles", &add_rotary_angles)
      .def("add_projection", &add_projection, "matrix"_a, "norm"_a.none(), "bias"_a, "function"_a,
           "gated"_a, "x"_a, "residual"_a, "out"_a, "staged"_a, nb::keep_alive<1, 2>())
      .def("add_lm_head", &add_lm_head, "matrix"_a, "x"_a, "tile_rows"_a, "logits"_a, "staged"_a,
           "cap"_a = 0.0f, nb::keep_alive<1, 2>());
}

}  // namespace unpad
