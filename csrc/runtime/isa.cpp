#include "runtime/isa.h"

#include <algorithm>

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__APPLE__)
#include <sys/sysctl.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace unpad {
namespace {

#if defined(__x86_64__)

// __builtin_cpu_supports also checks that the OS saves the vector registers. Some compilers'
// builtin lacks F16C and the newer extensions, so those come from CPUID.
bool is_supported(Isa isa) {
  unsigned a, b, c, d;
  const auto extension = [&](int bit) {
    return __get_cpuid_count(7, 0, &a, &b, &c, &d) && a >= 1 &&
           __get_cpuid_count(7, 1, &a, &b, &c, &d) && a >> bit & 1;
  };
  switch (isa) {
    case Isa::kAvx2:
      return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
             __get_cpuid(1, &a, &b, &c, &d) && c & bit_F16C;
    case Isa::kAvxVnni:
      return is_supported(Isa::kAvx2) && extension(4);
    case Isa::kAvx512:
      return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
             __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") &&
             is_supported(Isa::kAvx2);
    case Isa::kAvx512Vnni:
      return is_supported(Isa::kAvx512) && __builtin_cpu_supports("avx512vnni");
    case Isa::kAvx512Bf16:
      // AMD's bf16 dot product has twice the rate of its FMA. Intel's has half.
      return is_supported(Isa::kAvx512Vnni) && extension(5) && __builtin_cpu_is("amd");
    default:
      return isa == Isa::kPortable;
  }
}

#elif defined(__aarch64__) && defined(__APPLE__)

// Apple's bf16 dot product is slower than its FMA, so kNeonBf16 is left out. So is kNeonI8mm, until
// it has been timed against the dot product there.
bool is_supported(Isa isa) {
  if (isa != Isa::kNeonDot) return isa == Isa::kNeon || isa == Isa::kPortable;
  // All Apple silicon has the dot product, but macOS 11 lacks this sysctl, so failure means yes.
  int present = 0;
  size_t size = sizeof present;
  return sysctlbyname("hw.optional.arm.FEAT_DotProd", &present, &size, nullptr, 0) != 0 || present;
}

#elif defined(__aarch64__) && defined(__linux__)

bool is_supported(Isa isa) {
  // HWCAP_ASIMDDP, HWCAP2_I8MM and HWCAP2_BF16, which old headers lack.
  switch (isa) {
    case Isa::kNeonDot:
      return getauxval(AT_HWCAP) >> 20 & 1;
    case Isa::kNeonI8mm:
      return is_supported(Isa::kNeonDot) && getauxval(AT_HWCAP2) >> 13 & 1;
    case Isa::kNeonBf16:
      return is_supported(Isa::kNeonI8mm) && getauxval(AT_HWCAP2) >> 14 & 1;
    default:
      return true;
  }
}

#else

bool is_supported(Isa isa) { return isa == base_isa(isa); }

#endif

}  // namespace

std::vector<std::string> supported_isa_names() {
  // Cached: CPUID takes microseconds in a virtual machine.
  static const auto supported = [] {
    std::vector<std::string> names;
    for (const IsaRow& row : kIsas) {
      if (is_supported(row.isa)) names.emplace_back(row.name);
    }
    return names;
  }();
  return supported;
}

Isa parse_isa(const std::string& name) {
  const auto names = supported_isa_names();
  if (std::find(names.begin(), names.end(), name) == names.end())
    throw std::invalid_argument("this CPU does not support the instruction set");
  return isa_named(name);
}

}  // namespace unpad
