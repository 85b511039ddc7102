// Instruction sets. A kernel is a function template over Isa: its header declares it, and its
// source, compiled once per set, defines the specialisation for simd::kIsa.
//
// Some sets only add a dot product of bytes to another, their base. They compile the kernels that
// multiply integers, and run their base's build of the rest.
#pragma once

#include <string>
#include <vector>

namespace unpad {

enum class Isa { kPortable, kAvx2, kAvxVnni, kAvx512, kAvx512Vnni, kNeon, kNeonDot };

constexpr Isa base_of(Isa isa) {
  return isa == Isa::kAvxVnni      ? Isa::kAvx2
         : isa == Isa::kAvx512Vnni ? Isa::kAvx512
         : isa == Isa::kNeonDot    ? Isa::kNeon
                                   : isa;
}

// Names of the sets that this processor runs, best first.
std::vector<std::string> usable_isas();

// Throws std::invalid_argument unless the set is usable.
Isa isa_named(const std::string& name);

// Calls body.operator()<I>() with the set as a constant.
template <class Body>
decltype(auto) dispatch([[maybe_unused]] Isa isa, Body&& body) {
#if defined(__x86_64__)
  if (isa == Isa::kAvx512Vnni) return body.template operator()<Isa::kAvx512Vnni>();
  if (isa == Isa::kAvx512) return body.template operator()<Isa::kAvx512>();
  if (isa == Isa::kAvxVnni) return body.template operator()<Isa::kAvxVnni>();
  if (isa == Isa::kAvx2) return body.template operator()<Isa::kAvx2>();
#elif defined(__aarch64__)
  if (isa == Isa::kNeonDot) return body.template operator()<Isa::kNeonDot>();
  if (isa == Isa::kNeon) return body.template operator()<Isa::kNeon>();
#endif
  return body.template operator()<Isa::kPortable>();
}

}  // namespace unpad

// UNPAD_DISPATCH(isa, kernel, arguments...) calls kernel<base_of(isa)>(arguments...).
#define UNPAD_DISPATCH(isa, kernel, ...) \
  ::unpad::dispatch(isa, [&]<::unpad::Isa I>() { return kernel<::unpad::base_of(I)>(__VA_ARGS__); })

// The same for a kernel that every set compiles: CMakeLists.txt lists their sources.
#define UNPAD_DISPATCH_INTEGER(isa, kernel, ...) \
  ::unpad::dispatch(isa, [&]<::unpad::Isa I>() { return kernel<I>(__VA_ARGS__); })
