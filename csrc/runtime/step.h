// The indices of one step's batch, copied from Python and validated once so kernels can trust them.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace unpad {

using Indices = std::vector<int32_t>;

// Equal-sized blocks: a cache group's KV pages, recurrent state slots, or replay buffer rows.
struct BlockPool {
  uint8_t* data = nullptr;
  int64_t stride = 0;
  int count = 0;
  int window = 0;
  // How the program's instructions index a cache group: by their rows' positions, or by lengths.
  bool by_position = false, by_length = false;
};

struct PageTable {
  Indices pages, offsets, copies, lengths;  // ragged.py describes them
};

struct AdapterRows {
  int adapter;
  Indices rows;  // ascending, and never empty
};

// One entry per token row, or per output row.
struct RowIndices {
  Indices tokens, positions, sequences;
  Indices last_positions;         // of each row's sequence; filled in only for full attention
  Indices last_source_positions;  // likewise, for cross-attention
  // These three are empty if the batch does not have them.
  Indices rotary;   // three M-RoPE positions for each row
  Indices images;   // each row's number among the image rows, or -1
  Indices visible;  // the last position that each row sees, where pictures have full attention
  std::vector<AdapterRows> by_adapter;  // the rows that have one
};

// What a program requires of its steps.
struct StepLimits {
  int rows;
  int tokens = INT32_MAX;
  int positions = 1 << 30;
  int sequences = INT32_MAX;
  int adapters = INT32_MAX;
  int64_t feature_width = 0;  // the least that image rows have
  std::vector<BlockPool> page_pools;
  BlockPool slots, replay_buffer;
  bool recurrent = false;       // each sequence needs a source and a target slot
  bool full_attention = false;  // each sequence must start at position 0
};

struct Step {
  RowIndices all, outputs;
  Indices offsets, output_rows;
  Indices adapters;  // each sequence's, or -1; empty if none has one
  std::vector<PageTable> tables;
  Indices source_slots, target_slots;
  Indices replay_rows;  // rows whose recurrent-op inputs are saved to the replay buffer, in order
  Indices image_rows, image_visible;  // ragged.ImageRows describes them
  std::vector<float> image_features;
  int64_t feature_width = 0;
  // In the order of the program's named inputs and outputs; row-major, without padding.
  std::vector<std::vector<float>> named_inputs;  // a row per token
  std::vector<float*> named_outputs;             // a row per output row

  int sequences() const { return offsets.size() - 1; }

  // Fills in the rest of `all`, and `outputs`. Throws std::invalid_argument for any invalid index.
  void check_and_index(const StepLimits& limits);
};

}  // namespace unpad
