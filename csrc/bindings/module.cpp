#include "bindings/bindings.h"

NB_MODULE(_native, module) {
  // A daemon thread may still hold an engine when the interpreter exits.
  nanobind::set_leak_warnings(false);
  unpad::bind_runtime(module);
  unpad::bind_training(module);
  unpad::bind_training_dense(module);
  unpad::bind_roofline(module);
  unpad::bind_matrix(module);
  unpad::bind_program(module);
}
