// The Python bindings. Each validates the shapes and indices from Python, then calls kernels with
// the GIL released. No argument may cause an out-of-bounds access.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

namespace unpad {

namespace nb = nanobind;

template <class Element, int Dimensions = 1>
using Array = nb::ndarray<Element, nb::ndim<Dimensions>, nb::c_contig, nb::device::cpu>;

void bind_runtime(nb::module_& module);
void bind_training(nb::module_& module);
void bind_training_dense(nb::module_& module);
void bind_roofline(nb::module_& module);
void bind_matrix(nb::module_& module);
void bind_program(nb::module_& module);

}  // namespace unpad
