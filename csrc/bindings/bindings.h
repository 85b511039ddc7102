// Each file here checks the shapes and indices that Python passes, then calls kernels without the
// GIL. No argument may reach memory that it should not.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

namespace unpad {

namespace nb = nanobind;

template <class Element, int Dimensions = 1>
using Array = nb::ndarray<Element, nb::ndim<Dimensions>, nb::c_contig, nb::device::cpu>;

void bind_runtime(nb::module_& module);
void bind_training(nb::module_& module);
void bind_limits(nb::module_& module);
void bind_matrix(nb::module_& module);
void bind_program(nb::module_& module);

}  // namespace unpad
