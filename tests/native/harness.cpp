// Runs the tests whose "name isa" contains the argument, or all of them. --sets instead prints the
// ISAs that the CPU supports.
#include "harness.h"

#include <cstdarg>
#include <cstdio>
#include <stdexcept>

namespace unpad::test {
namespace {

struct Test {
  const char* name;
  Kind kind;
  void (*body)(Isa);
};

std::vector<Test>& tests() {
  static std::vector<Test> all;
  return all;
}

char current_note[200];
uint64_t random_state;

[[noreturn]] void fail(int line, const char* what) {
  throw std::runtime_error("line " + std::to_string(line) + ": " + what);
}

std::vector<Isa> isas_for(Kind kind) {
  if (kind == Kind::kRuntime) return {Isa::kPortable};
  if (kind == Kind::kTraining) return {TRAINING_SETS};
  std::vector<Isa> isas{INFERENCE_SETS};
  if (kind == Kind::kBase) std::erase_if(isas, [](Isa isa) { return isa != base_isa(isa); });
  return isas;
}

bool passes(const Test& test, Isa isa, const std::string& title) {
  current_note[0] = 0, random_state = 0;
  try {
    test.body(isa);
    return true;
  } catch (const std::exception& error) {
    std::printf("FAILED %s [%s] %s\n", title.c_str(), current_note, error.what());
    std::fflush(stdout);
    return false;
  }
}

}  // namespace

bool add_test(const char* name, Kind kind, void (*body)(Isa)) {
  tests().push_back({name, kind, body});
  return true;
}

void note(const char* format, ...) {
  va_list values;
  va_start(values, format);
  std::vsnprintf(current_note, sizeof current_note, format, values);
  va_end(values);
}

void check(bool holds, const char* what, int line) {
  if (!holds) fail(line, what);
}

void check_near(double got, double expected, double tolerance, int line) {
  if (std::abs(got - expected) <= tolerance) return;
  char what[100];
  std::snprintf(what, sizeof what, "%.9g is not within %.3g of %.9g", got, tolerance, expected);
  fail(line, what);
}

void check_same_bits(const Rows& got, const Rows& expected, int line) {
  check(got.count == expected.count && got.width == expected.width, "shapes differ", line);
  for (int row = 0; row < got.count; ++row) {
    if (std::memcmp(got[row], expected[row], got.width * sizeof(float)))
      fail(line, ("bits differ in row " + std::to_string(row)).c_str());
  }
}

uint32_t random_bits() {
  random_state = random_state * 6364136223846793005u + 1442695040888963407u;
  return random_state >> 32;
}

double uniform(double low, double high) { return low + (high - low) * random_bits() * 0x1p-32; }

Buffer::Buffer(int64_t bytes, uint8_t fill)
    : data((uint8_t*)operator new(bytes, std::align_val_t(64))) {
  std::memset(data, fill, bytes);
}

Buffer::~Buffer() { operator delete(data, std::align_val_t(64)); }

// The stride is width + 3, so that no kernel can rely on aligned or contiguous rows.
Values::Values(int count, int width)
    : Buffer(std::max<int64_t>(0, int64_t{count} * (width + 3) - 3) * sizeof(float)),
      Rows{(float*)Buffer::data, count, width, width + 3} {}

Values::Values(int count, int width, double low, double high) : Values(count, width) {
  for (int row = 0; row < count; ++row) {
    for (int i = 0; i < width; ++i) (*this)[row][i] = uniform(low, high);
  }
}

Threads::Threads(int count, int64_t scratch_bytes, MatmulTable matmul)
    : pool(count),
      scratch(count * round_up(scratch_bytes, 64)),
      workspace{pool, scratch.data, round_up(scratch_bytes, 64), matmul} {}

}  // namespace unpad::test

int main(int count, char** arguments) {
  using namespace unpad::test;
  const std::string wanted = count > 1 ? arguments[1] : "";
  if (wanted == "--sets") {
    for (const std::string& name : unpad::supported_isa_names()) std::puts(name.c_str());
    return 0;
  }
  int passed = 0, failed = 0;
  for (const Test& test : tests()) {
    for (unpad::Isa isa : isas_for(test.kind)) {
      const std::string title =
          std::string(test.name) + " " + std::string(unpad::isa_row(isa).name);
      if (title.find(wanted) != title.npos) ++(passes(test, isa, title) ? passed : failed);
    }
  }
  std::printf("%d passed, %d failed\n", passed, failed);
  return failed || !passed;
}
