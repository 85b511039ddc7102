#pragma once

#include <cstdint>
#include <stdexcept>

namespace unpad {

// Guards the boundary with Python, where it becomes a ValueError. Kernels trust their arguments.
inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

constexpr int64_t ceil_div(int64_t value, int64_t unit) { return (value + unit - 1) / unit; }
constexpr int64_t round_up(int64_t value, int64_t unit) { return ceil_div(value, unit) * unit; }

}  // namespace unpad
