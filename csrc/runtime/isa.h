// Instruction set (ISA) dispatch. A kernel is a function template over Isa. Its header declares it;
// its source is compiled once per ISA and defines the specialisation for simd::kIsa.
//
// A base ISA compiles every kernel. An extension, such as VNNI, compiles those that use its
// instruction, and takes all others from the ISAs that its row in kIsas names.
#pragma once

#include <iterator>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

namespace unpad {

enum class Isa {
  kPortable,
  kAvx2,
  kAvxVnni,
  kAvx512,
  kAvx512Vnni,
  kAvx512Bf16,
  kNeon,
  kNeonDot,
  kNeonI8mm,
  kNeonBf16,
};

struct IsaRow {
  std::string_view name;
  Isa isa;
  // Whose build it uses: for most kernels, for quantised matmuls, and for bf16 matmuls.
  Isa base, quantised, bf16;
};

// Fastest first.
constexpr IsaRow kIsas[] = {
#if defined(__x86_64__)
    {"avx512_bf16", Isa::kAvx512Bf16, Isa::kAvx512, Isa::kAvx512Vnni, Isa::kAvx512Bf16},
    {"avx512_vnni", Isa::kAvx512Vnni, Isa::kAvx512, Isa::kAvx512Vnni, Isa::kAvx512},
    {"avx512", Isa::kAvx512, Isa::kAvx512, Isa::kAvx512, Isa::kAvx512},
    {"avx_vnni", Isa::kAvxVnni, Isa::kAvx2, Isa::kAvxVnni, Isa::kAvx2},
    {"avx2", Isa::kAvx2, Isa::kAvx2, Isa::kAvx2, Isa::kAvx2},
#elif defined(__aarch64__)
    {"neon_bf16", Isa::kNeonBf16, Isa::kNeon, Isa::kNeonI8mm, Isa::kNeonBf16},
    {"neon_i8mm", Isa::kNeonI8mm, Isa::kNeon, Isa::kNeonI8mm, Isa::kNeon},
    {"neon_dot", Isa::kNeonDot, Isa::kNeon, Isa::kNeonDot, Isa::kNeon},
    {"neon", Isa::kNeon, Isa::kNeon, Isa::kNeon, Isa::kNeon},
#endif
    {"portable", Isa::kPortable, Isa::kPortable, Isa::kPortable, Isa::kPortable},
};

constexpr IsaRow isa_row(Isa isa) {
  for (const IsaRow& row : kIsas) {
    if (row.isa == isa) return row;
  }
  throw std::invalid_argument("the instruction set is of another architecture");
}

constexpr Isa isa_named(std::string_view name) {
  for (const IsaRow& row : kIsas) {
    if (row.name == name) return row.isa;
  }
  throw std::invalid_argument("this CPU does not support the instruction set");
}

constexpr Isa base_isa(Isa isa) { return isa_row(isa).base; }

// The ISAs that this CPU supports, fastest first.
std::vector<std::string> supported_isa_names();

// Throws std::invalid_argument unless this CPU supports the ISA.
Isa parse_isa(const std::string& name);

// Calls body.operator()<I>() with `isa` as the compile-time constant I.
template <size_t kRow = 0, class Body>
decltype(auto) dispatch([[maybe_unused]] Isa isa, Body&& body) {
  if constexpr (kRow + 1 < std::size(kIsas)) {
    if (isa != kIsas[kRow].isa) return dispatch<kRow + 1>(isa, body);
  }
  return body.template operator()<kIsas[kRow].isa>();
}

}  // namespace unpad

// UNPAD_DISPATCH(isa, kernel, arguments...) calls kernel<base_isa(isa)>(arguments...).
#define UNPAD_DISPATCH(isa, kernel, ...) \
  ::unpad::dispatch(isa,                 \
                    [&]<::unpad::Isa I>() { return kernel<::unpad::base_isa(I)>(__VA_ARGS__); })
