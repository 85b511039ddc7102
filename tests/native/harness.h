// The test harness. The Makefile chooses which ISAs each test program links.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>
#include <new>
#include <string>
#include <vector>

#include "kernels/matmul.h"
#include "kernels/rows.h"

namespace unpad::test {

// The ISAs that a test runs on: none in particular (once), the base ISAs, all inference ISAs, or
// the training ISAs.
enum class Kind { kRuntime, kBase, kAnySet, kTraining };
bool add_test(const char* name, Kind kind, void (*body)(Isa));

#define TEST(kind, name)                                                               \
  static void name(Isa);                                                               \
  [[maybe_unused]] static const bool name##_added = add_test(#name, Kind::kind, name); \
  static void name([[maybe_unused]] Isa isa)

// A failed check ends the test. `note` describes the current case for the failure message.
void note(const char* format, ...) __attribute__((format(printf, 1, 2)));
void check(bool holds, const char* what, int line = __builtin_LINE());
void check_near(double got, double expected, double tolerance, int line = __builtin_LINE());
void check_same_bits(const Rows& got, const Rows& expected, int line = __builtin_LINE());

template <Isa... kIsas, class Body>
void dispatch_among(Isa isa, const Body& body) {
  check((... || (isa == kIsas && (body.template operator()<kIsas>(), true))),
        "the instruction set is not linked");
}

// The ISA whose other kernels are used with this ISA's matmul kernels. They work with any x86
// ISA's, so a program need not link all of an emulated base ISA, which is slow to compile.
constexpr Isa host_isa(Isa isa) {
  for (Isa linked : std::initializer_list<Isa>{INFERENCE_SETS}) {
    if (linked == base_isa(isa)) return linked;
  }
  return Isa::kAvx2;
}

// For kernels that must be of the ISA's real base: BF12's byte order depends on the vector width,
// and so do the bits of attention's softmax.
#define CALL_BASE(kernel, ...) \
  dispatch_among<INFERENCE_SETS>(isa, [&]<Isa I>() { kernel<base_isa(I)>(__VA_ARGS__); })

// UNPAD_DISPATCH, for the ISAs that this program links.
#define CALL(kernel, ...) \
  dispatch_among<INFERENCE_SETS>(isa, [&]<Isa I>() { kernel<host_isa(I)>(__VA_ARGS__); })

// Seeded afresh for each test.
uint32_t random_bits();
double uniform(double low, double high);

// Aligned and exactly this size, so that AddressSanitizer catches an overrun. The default fill
// reads as NaN.
class Buffer {
 public:
  explicit Buffer(int64_t bytes, uint8_t fill = 0xff);
  Buffer(const Buffer&) = delete;
  ~Buffer();

  uint8_t* const data;
};

// Rows that own their memory.
struct Values : private Buffer, Rows {
  Values(int count, int width);
  Values(int count, int width, double low, double high);

  using Rows::data;
};

// A pool and its scratch memory.
struct Threads {
  Threads(int count, int64_t scratch_bytes = 0, MatmulTable matmul = nullptr);

  ThreadPool pool;
  Buffer scratch;
  const Workspace workspace;
};

inline double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }
inline double silu(double x) { return x * sigmoid(x); }
inline double softplus(double x) { return std::log1p(std::exp(x)); }

}  // namespace unpad::test
