// Measures the roofline (peak memory bandwidth and arithmetic rate) for benchmarks to compare with.
#pragma once

#include <cstdint>

#include "runtime/isa.h"
#include "runtime/thread_pool.h"

namespace unpad {

// Reads every cache line of a buffer once, as `streams` interleaved streams per thread.
template <Isa>
void read_memory(const uint8_t* data, int64_t bytes, int streams, ThreadPool& pool);

// Runs multiply-adds with no memory access, and returns the number of operations. Floats are bf16
// in a set that has a bf16 dot product.
template <Isa>
double peak_multiply_adds(bool int8, int64_t rounds, ThreadPool& pool);

}  // namespace unpad
