// What the native tests share. The Makefile says which instruction sets a program holds.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>
#include <new>
#include <string>
#include <vector>

#include "kernels/integer_product.h"
#include "kernels/rows.h"

namespace unpad::test {

// A test runs once for each set of its kind; one of kind kRuntime runs once.
enum class Kind { kRuntime, kBase, kAnySet, kTraining };
bool add_test(const char* name, Kind kind, void (*body)(Isa));

#define TEST(kind, name)                                                               \
  static void name(Isa);                                                               \
  [[maybe_unused]] static const bool name##_added = add_test(#name, Kind::kind, name); \
  static void name([[maybe_unused]] Isa isa)

// Each ends the test if it fails. `note` describes the case in hand, for the report.
void note(const char* format, ...) __attribute__((format(printf, 1, 2)));
void check(bool holds, const char* what, int line = __builtin_LINE());
void check_near(double got, double expected, double tolerance, int line = __builtin_LINE());
void check_same_bits(const Rows& got, const Rows& expected, int line = __builtin_LINE());

template <Isa... kSets, class Body>
void dispatch_among(Isa isa, const Body& body) {
  check((... || (isa == kSets && (body.template operator()<kSets>(), true))), "set is not linked");
}

// The set whose kernels surround this one's quantised product. That product fits any x86 set's, so
// a program can do without an emulated base, which is slow to compile.
constexpr Isa host_of(Isa isa) {
  for (Isa held : std::initializer_list<Isa>{INFERENCE_SETS}) {
    if (held == base_of(isa)) return held;
  }
  return Isa::kAvx2;
}

// UNPAD_DISPATCH, for the sets that this program holds.
#define CALL(kernel, ...) \
  dispatch_among<INFERENCE_SETS>(isa, [&]<Isa I>() { kernel<host_of(I)>(__VA_ARGS__); })

// Seeded afresh for each test.
uint32_t random_bits();
double uniform(double low, double high);

// Aligned, and of exactly this size, so that AddressSanitizer sees a step past the end. Unless it
// is asked for zeros, it reads as NaN.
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
  Threads(int count, int64_t scratch_bytes = 0, const IntegerKernels* integers = nullptr);

  ThreadPool pool;
  Buffer scratch;
  const Workspace workspace;
};

inline double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }
inline double silu(double x) { return x * sigmoid(x); }
inline double softplus(double x) { return std::log1p(std::exp(x)); }

}  // namespace unpad::test
