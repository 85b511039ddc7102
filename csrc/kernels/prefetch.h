#pragma once

#include <cstdint>

namespace unpad {

// Asks for memory a few lines at a time from inside a product, so that waiting and work overlap.
struct Prefetch {
  const uint8_t* next = nullptr;
  int lines = 0;  // per block

  __attribute__((always_inline)) void advance() {
    for (int line = 0; line < lines; ++line, next += 64) __builtin_prefetch(next, 0, 2);
  }
};

}  // namespace unpad
