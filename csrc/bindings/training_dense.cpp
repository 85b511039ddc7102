// Bindings of the training kernels that need no sequence boundaries. Tensors come through DLPack.
#include <nanobind/stl/string.h>

#include <algorithm>

#include "bindings/bindings.h"
#include "kernels/train_dense.h"
#include "runtime/check.h"

namespace unpad {
namespace {

using namespace nb::literals;
using namespace train;
using Tensor = nb::ndarray<nb::ndim<2>, nb::device::cpu>;

struct DenseContext {
  DenseContext(const std::string& isa_name, int threads)
      : isa(parse_isa(isa_name)), pool(threads) {}
  const Isa isa;
  const OmpPool pool;
};

RowShape shape_of(const Tensor& x) {
  require(x.is_valid(), "a matrix is missing");
  return {int64_t(x.shape(0)), int64_t(x.shape(1))};
}

// Gives an absent view for None.
Activations optional_rows(const Tensor& x, RowShape shape, bool transposed = false) {
  if (!x.is_valid()) return {};
  const bool bf16 = x.dtype() == nb::dlpack::dtype{uint8_t(nb::dlpack::dtype_code::Bfloat), 16, 1};
  require(bf16 || x.dtype() == nb::dtype<float>(), "a matrix is neither float32 nor bfloat16");
  require(shape_of(x).rows == shape.rows && shape_of(x).columns == shape.columns,
          "the matrices' shapes do not agree");
  require(!x.size() || x.shape(!transposed) == 1 || x.stride(!transposed) == 1,
          "a matrix's elements are not adjacent");
  require(uintptr_t(x.data()) % x.itemsize() == 0, "a matrix is not aligned");
  return {x.data(), x.stride(transposed), bf16};
}

Activations rows(const Tensor& x, RowShape shape) {
  shape_of(x);
  return optional_rows(x, shape);
}

Matrix floats(Activations x) {
  require(!x.bf16, "this matrix must be float32");
  return {static_cast<float*>(x.data), x.stride};
}

Operand operand(const Tensor& x, RowShape shape) {
  const bool transposed = x.shape(1) > 1 && x.stride(1) != 1;
  return {floats(optional_rows(x, shape, transposed)), transposed};
}

template <class Element>
Element* elements(const Array<Element>& x, int64_t size, bool required = true) {
  if (!required && !x.is_valid()) return nullptr;
  require(x.is_valid() && int64_t(x.size()) == size, "a vector has the wrong length");
  return x.data();
}

void run_multiply(const DenseContext& ctx, Tensor to, Tensor lhs, Tensor rhs, Tensor addend,
                  float scale) {
  const RowShape shape = shape_of(to);
  const int64_t depth = shape_of(lhs).columns;
  shape_of(rhs);
  const Product op{floats(rows(to, shape)),
                   floats(optional_rows(addend, shape)),
                   operand(lhs, {shape.rows, depth}),
                   operand(rhs, {depth, shape.columns}),
                   shape.rows,
                   shape.columns,
                   depth,
                   scale};
  nb::gil_scoped_release release;
  UNPAD_DISPATCH(ctx.isa, multiply, op, ctx.pool);
}

// Backward, given `dy`, writes the gradient of x to `out`.
void run_rms_norm(const DenseContext& ctx, Tensor out, Tensor x, Array<const float> weight,
                  int64_t group, float eps, Tensor dy, Array<float> dweight) {
  const RowShape shape = shape_of(x);
  require(group > 0 && shape.columns % group == 0, "group must divide the columns");
  const RmsNormTensors all{rows(x, shape),
                           rows(out, shape),
                           optional_rows(dy, shape),
                           rows(out, shape),
                           elements(weight, shape.columns),
                           elements(dweight, shape.columns, false)};
  nb::gil_scoped_release release;
  UNPAD_DISPATCH(ctx.isa, rms_norm, shape, group, eps, all, ctx.pool);
}

// Backward, given `dy`, writes the gradient of x to `out`.
void run_gate(const DenseContext& ctx, Tensor out, Tensor gates, Tensor x,
              const std::string& function, Tensor dy, Tensor dgate) {
  require(function == "silu" || function == "gelu_tanh", "the function is silu or gelu_tanh");
  require(dy.is_valid() == dgate.is_valid(), "dy and dgate come together");
  const RowShape shape = shape_of(x);
  const GateTensors all{
      rows(gates, shape),          rows(x, shape),  rows(out, shape), optional_rows(dy, shape),
      optional_rows(dgate, shape), rows(out, shape)};
  const Activation activation = function == "silu" ? Activation::kSilu : Activation::kGeluTanh;
  nb::gil_scoped_release release;
  UNPAD_DISPATCH(ctx.isa, gate, shape, activation, all, ctx.pool);
}

void run_rope(const DenseContext& ctx, Tensor out, Tensor x, Tensor angles, int64_t head_size,
              int64_t start, bool inverse) {
  const RowShape shape = shape_of(x);
  const int64_t pairs = shape_of(angles).columns / 2;
  require(head_size > 0 && shape.columns % head_size == 0, "head_size must divide the columns");
  require(start >= 0 && start <= head_size - 2 * pairs, "the rotated columns lie outside a head");
  const RopeTensors all{rows(x, shape),
                        rows(out, shape),
                        floats(rows(angles, {shape.rows, 2 * pairs})),
                        head_size,
                        start,
                        pairs,
                        inverse};
  nb::gil_scoped_release release;
  UNPAD_DISPATCH(ctx.isa, rope, shape, all, ctx.pool);
}

void run_cross_entropy(const DenseContext& ctx, Array<float> losses, Tensor logits,
                       Array<const int64_t> given, float cap, Array<const float> dlosses) {
  const RowShape shape = shape_of(logits);
  // A copy, so that no other thread can change the targets once they are checked.
  const int64_t* first = elements(given, shape.rows);
  const std::vector<int64_t> targets(first, first + shape.rows);
  for (int64_t target : targets)
    require(target >= 0 && target < shape.columns, "a target lies outside the vocabulary");
  require(cap >= 0, "the cap is negative");
  const CrossEntropyTensors all{rows(logits, shape), targets.data(), elements(losses, shape.rows),
                                elements(dlosses, shape.rows, false), cap};
  nb::gil_scoped_release release;
  UNPAD_DISPATCH(ctx.isa, cross_entropy, shape, all, ctx.pool);
}

double run_sum_of_squares(const DenseContext& ctx, Array<const float> x) {
  nb::gil_scoped_release release;
  return UNPAD_DISPATCH(ctx.isa, sum_of_squares, x.data(), x.size(), ctx.pool);
}

}  // namespace

void bind_training_dense(nb::module_& module) {
  const auto exact = [](const char* name) { return nb::arg(name).noconvert(); };
  const auto optional = [](const char* name) {
    return nb::arg(name).noconvert().none() = nb::none();
  };
  nb::module_ training = module.attr("training");
  nb::class_<DenseContext>(training, "DenseKernels")
      .def(nb::init<const std::string&, int>(), "instruction_set"_a, "threads"_a)
      .def("multiply", &run_multiply, exact("out"), exact("lhs"), exact("rhs"), optional("addend"),
           "scale"_a = 1.0f)
      .def("rms_norm", &run_rms_norm, exact("out"), exact("x"), exact("weight"), "group"_a, "eps"_a,
           optional("dy"), optional("dweight"))
      .def("gate", &run_gate, exact("out"), exact("gate"), exact("x"), "function"_a, optional("dy"),
           optional("dgate"))
      .def("rope", &run_rope, exact("out"), exact("x"), exact("angles"), "head_size"_a, "start"_a,
           "inverse"_a)
      .def("cross_entropy", &run_cross_entropy, exact("losses"), exact("logits"), exact("targets"),
           "cap"_a, optional("dlosses"))
      .def("sum_of_squares", &run_sum_of_squares, exact("x"));
}

}  // namespace unpad
