#include "runtime/isa.h"

#include <stdexcept>

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__APPLE__)
#include <sys/sysctl.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace unpad {
namespace {

struct IsaInfo {
  const char* name;
  Isa isa;
  bool supported;
};

#if defined(__x86_64__)

// __builtin_cpu_supports also checks that the OS saves the vector registers. Some compilers'
// builtin lacks F16C and AVX-VNNI, so those come from CPUID; they use the same registers as AVX2.
std::vector<IsaInfo> detect_simd_isas() {
  unsigned a, b, c, d;
  const bool f16c = __get_cpuid(1, &a, &b, &c, &d) && c >> 29 & 1;
  const bool vex_vnni = __get_cpuid_count(7, 0, &a, &b, &c, &d) && a >= 1 &&
                        __get_cpuid_count(7, 1, &a, &b, &c, &d) && a >> 4 & 1;
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && f16c;
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") &&
                      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                      __builtin_cpu_supports("avx512vl");
  return {{"avx512_vnni", Isa::kAvx512Vnni, avx512 && __builtin_cpu_supports("avx512vnni")},
          {"avx512", Isa::kAvx512, avx512},
          {"avx_vnni", Isa::kAvxVnni, avx2 && vex_vnni},
          {"avx2", Isa::kAvx2, avx2}};
}

#elif defined(__aarch64__)

bool has_dot_product() {
#if defined(__APPLE__)
  // All Apple silicon has the dot product, but macOS 11 lacks this sysctl, so failure means yes.
  int present = 0;
  size_t size = sizeof present;
  return sysctlbyname("hw.optional.arm.FEAT_DotProd", &present, &size, nullptr, 0) != 0 || present;
#elif defined(__linux__)
  constexpr unsigned long kAsimdDotProduct = 1 << 20;  // HWCAP_ASIMDDP, which old headers lack
  return getauxval(AT_HWCAP) & kAsimdDotProduct;
#else
  return false;
#endif
}

std::vector<IsaInfo> detect_simd_isas() {
  return {{"neon_dot", Isa::kNeonDot, has_dot_product()}, {"neon", Isa::kNeon, true}};
}

#else

std::vector<IsaInfo> detect_simd_isas() { return {}; }

#endif

// Cached: CPUID takes microseconds in a virtual machine.
const std::vector<IsaInfo>& supported_isas() {
  static const auto supported = [] {
    auto isas = detect_simd_isas();
    std::erase_if(isas, [](const IsaInfo& info) { return !info.supported; });
    isas.push_back({"portable", Isa::kPortable, true});
    return isas;
  }();
  return supported;
}

}  // namespace

std::vector<std::string> supported_isa_names() {
  std::vector<std::string> names;
  for (const IsaInfo& info : supported_isas()) names.push_back(info.name);
  return names;
}

Isa parse_isa(const std::string& name) {
  for (const IsaInfo& info : supported_isas()) {
    if (name == info.name) return info.isa;
  }
  throw std::invalid_argument("this CPU does not support the instruction set");
}

}  // namespace unpad
