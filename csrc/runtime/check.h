#pragma once

#include <cstdint>
#include <stdexcept>

namespace unpad {

// Checks an argument from Python; a failure becomes a ValueError. Kernels trust their arguments.
inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

constexpr int64_t ceil_div(int64_t value, int64_t multiple) {
  return (value + multiple - 1) / multiple;
}
constexpr int64_t round_up(int64_t value, int64_t multiple) {
  return ceil_div(value, multiple) * multiple;
}

}  // namespace unpad
