// A step's indices, copied in and checked once, so that kernels can trust them.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace unpad {

using Indices = std::vector<int32_t>;

// Equal pieces of memory: a cache group's pages, the slots, or the ring's rows.
struct Pool {
  uint8_t* data = nullptr;
  int64_t stride = 0;
  int count = 0;
  int window = 0;
};

struct PageTable {
  Indices pages, offsets, copies;
};

// For each token row, or each output row.
struct RowIndices {
  Indices tokens, positions, sequences;
};

struct StepLimits {
  int rows;
  int tokens = INT32_MAX;
  int positions = 1 << 30;
  std::vector<Pool> page_pools;
  Pool slots, ring;
};

struct Step {
  RowIndices all, outputs;
  Indices offsets, output_rows;
  std::vector<PageTable> tables;
  Indices source_slots, target_slots;
  Indices replay_rows;  // recurrent ops keep their inputs of these rows, in this order

  int sequences() const { return offsets.size() - 1; }

  // Throws std::invalid_argument, or fills in all.sequences and outputs.
  void check_and_index(const StepLimits& limits);
};

}  // namespace unpad
