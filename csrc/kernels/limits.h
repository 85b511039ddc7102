// The machine's limits, for benchmarks to compare against.
#pragma once

#include <cstdint>

#include "runtime/isa.h"
#include "runtime/thread_pool.h"

namespace unpad {

// Reads every cache line of a buffer once, as `streams` interleaved streams per thread.
template <Isa>
void read_memory(const uint8_t* data, int64_t bytes, int streams, ThreadPool& pool);

// Runs multiply-adds on registers alone, and returns how many operations that was.
template <Isa>
double multiply_registers(bool int8, int64_t rounds, ThreadPool& pool);

}  // namespace unpad
