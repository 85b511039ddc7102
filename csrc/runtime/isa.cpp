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

struct Candidate {
  const char* name;
  Isa isa;
  bool usable;
};

#if defined(__x86_64__)

// The builtin also checks that the system saves the registers. Not every compiler's knows F16C or
// AVX-VNNI, which need the same registers as AVX2, so those come from CPUID.
std::vector<Candidate> tuned_sets() {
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
  // Every Mac with Apple silicon has it, but macOS 11 does not know the name.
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

std::vector<Candidate> tuned_sets() {
  return {{"neon_dot", Isa::kNeonDot, has_dot_product()}, {"neon", Isa::kNeon, true}};
}

#else

std::vector<Candidate> tuned_sets() { return {}; }

#endif

// Asked once: CPUID takes microseconds in a virtual machine.
const std::vector<Candidate>& usable_sets() {
  static const auto usable = [] {
    auto sets = tuned_sets();
    std::erase_if(sets, [](const Candidate& set) { return !set.usable; });
    sets.push_back({"portable", Isa::kPortable, true});
    return sets;
  }();
  return usable;
}

}  // namespace

std::vector<std::string> usable_isas() {
  std::vector<std::string> names;
  for (const Candidate& set : usable_sets()) names.push_back(set.name);
  return names;
}

Isa isa_named(const std::string& name) {
  for (const Candidate& set : usable_sets()) {
    if (name == set.name) return set.isa;
  }
  throw std::invalid_argument("instruction set is not usable here");
}

}  // namespace unpad
