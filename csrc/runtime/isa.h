// Instruction sets. A kernel is a function template over Isa: its header declares it, and its
// source, compiled once per set, defines the specialisation for simd::kIsa.
#pragma once

#include <string>
#include <vector>

namespace unpad {

enum class Isa { kPortable, kAvx2, kAvx512 };

// Names of the sets that this processor runs, best first.
std::vector<std::string> usable_isas();

// Throws std::invalid_argument unless the set is usable.
Isa isa_named(const std::string& name);

// Calls body.operator()<I>() with the set as a constant.
template <class Body>
decltype(auto) dispatch([[maybe_unused]] Isa isa, Body&& body) {
#ifdef UNPAD_X86
  if (isa == Isa::kAvx512) return body.template operator()<Isa::kAvx512>();
  if (isa == Isa::kAvx2) return body.template operator()<Isa::kAvx2>();
#endif
  return body.template operator()<Isa::kPortable>();
}

}  // namespace unpad

// UNPAD_DISPATCH(isa, kernel, arguments...) calls kernel<isa>(arguments...).
#define UNPAD_DISPATCH(isa, kernel, ...) \
  ::unpad::dispatch(isa, [&]<::unpad::Isa I>() { return kernel<I>(__VA_ARGS__); })
