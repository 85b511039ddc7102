#include "runtime/isa.h"

#include <algorithm>

#include "runtime/check.h"

namespace unpad {

std::vector<std::string> usable_isas() {
  std::vector<std::string> names;
#ifdef UNPAD_X86
  // Every processor with AVX2 and FMA has F16C, which not every compiler can ask about.
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  if (avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl"))
    names.push_back("avx512");
  if (avx2) names.push_back("avx2");
#endif
  names.push_back("portable");
  return names;
}

Isa isa_named(const std::string& name) {
  const auto usable = usable_isas();
  require(std::count(usable.begin(), usable.end(), name), "instruction set is not usable here");
  return name == "avx512" ? Isa::kAvx512 : name == "avx2" ? Isa::kAvx2 : Isa::kPortable;
}

}  // namespace unpad
