// Instruction set (ISA) dispatch. A kernel is a function template over Isa. Its header declares it;
// its source is compiled once per ISA and defines the specialisation for simd::kIsa.
//
// The VNNI and NEON dot ISAs only add an int8 dot product to a base ISA. They compile just the
// integer kernels, and use their base's build of every other kernel.
#pragma once

#include <string>
#include <vector>

namespace unpad {

enum class Isa { kPortable, kAvx2, kAvxVnni, kAvx512, kAvx512Vnni, kNeon, kNeonDot };

constexpr Isa base_isa(Isa isa) {
  return isa == Isa::kAvxVnni      ? Isa::kAvx2
         : isa == Isa::kAvx512Vnni ? Isa::kAvx512
         : isa == Isa::kNeonDot    ? Isa::kNeon
                                   : isa;
}

// The ISAs that this CPU supports, fastest first.
std::vector<std::string> supported_isa_names();

// Throws std::invalid_argument unless this CPU supports the ISA.
Isa parse_isa(const std::string& name);

// Calls body.operator()<I>() with `isa` as the compile-time constant I.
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

// UNPAD_DISPATCH(isa, kernel, arguments...) calls kernel<base_isa(isa)>(arguments...).
#define UNPAD_DISPATCH(isa, kernel, ...) \
  ::unpad::dispatch(isa,                 \
                    [&]<::unpad::Isa I>() { return kernel<::unpad::base_isa(I)>(__VA_ARGS__); })

// Calls kernel<isa>, for the kernels that every ISA compiles (integer_sources in CMakeLists.txt).
#define UNPAD_DISPATCH_INTEGER(isa, kernel, ...) \
  ::unpad::dispatch(isa, [&]<::unpad::Isa I>() { return kernel<I>(__VA_ARGS__); })
