// How Mamba-2 and Gated DeltaNet pass their states from chunk to chunk, and from parent to child.
//
// Chunks never cross a segment's end. A state that is known to be zero, or that nothing reads, is
// absent, and the worker skips its terms. Backward first runs a path forward, saving the state at
// the start of each chunk, then visits the chunks in reverse.
#pragma once

#include "kernels/train_common.h"

namespace unpad::UNPAD_SIMD::training {

// The base of a Worker for `scan_group`. The Worker has the arithmetic of the rows [row_, row_ +
// count_), for a task's heads:
//
//   head_at(i)                     the number of the task's head i
//   read_state, write_state        convert between a slot and the caller's initial or final states
//   load_chunk(outputs)            what the heads share; less if only the state is wanted
//   load_head(head, before)        what the next three need, given the state before the chunk
//   write_outputs, update_state, backward_chunk
//   clear_shared_gradients, write_shared_gradients
template <class Worker, class Tensors, int64_t Chunk>
class ChunkedScan {
 public:
  void forward(const Segment& segment) {
    read_states(segment.depth, in_.initial, segment);
    for (int64_t chunk = 0; chunk < chunks(segment); ++chunk) {
      select_chunk(segment, chunk, true);
      for (int64_t i = 0; i < heads_; ++i) {
        const Matrix before = running(segment, chunk, i);
        worker().load_head(worker().head_at(i), before);
        worker().write_outputs(worker().head_at(i), before);
        if (continues(segment, chunk) || in_.final)
          worker().update_state(slot(segment.depth, i), before);
      }
    }
    write_states(in_.final, segment);
  }

  // A parent also saves its final state, where each child finds it as the state before chunk 0.
  void save_states(const Segment& segment) {
    if (chunks(segment)) read_states(saved_slot(0), in_.initial, segment);
    for (int64_t chunk = 0; chunk < chunks(segment) && continues(segment, chunk); ++chunk) {
      select_chunk(segment, chunk, false);
      for (int64_t i = 0; i < heads_; ++i) {
        const Matrix before = saved(segment, chunk, i);
        worker().load_head(worker().head_at(i), before);
        worker().update_state(slot(saved_slot(chunk + 1), i), before);
      }
    }
    saved_chunks_ += chunks(segment);
  }

  template <class Sums>
  void backward(const Segment& segment, const Sums& sums) {
    saved_chunks_ -= chunks(segment);
    read_states(segment.depth, grads_.final, segment);
    for (int64_t chunk = chunks(segment) - 1; chunk >= 0; --chunk) {
      select_chunk(segment, chunk, true);
      worker().clear_shared_gradients();
      for (int64_t i = 0; i < heads_; ++i) {
        const Matrix before = saved(segment, chunk, i), dbefore = slot(segment.depth, i);
        const Matrix dafter = continues(segment, chunk) || grads_.final ? dbefore : Matrix{};
        worker().load_head(worker().head_at(i), before);
        worker().backward_chunk(worker().head_at(i), before, dafter, dbefore, sums);
      }
      worker().write_shared_gradients(sums);
    }
    write_states(grads_.initial, segment);
    if (segment.parent >= 0)
      pass_to_parent(segment, slot(segment.depth - 1, 0)[0], slot(segment.depth, 0)[0],
                     heads_ * state_rows_ * slots_.stride);
  }

 protected:
  // A state is [rows, columns], and a task has up to `max_heads`.
  ChunkedScan(ScratchAllocator& allocator, int64_t max_heads, int64_t rows, int64_t columns,
              int64_t depths, int64_t saved_chunks)
      : max_heads_(max_heads),
        state_rows_(rows),
        depths_(depths),
        slots_(allocator.allocate((depths + saved_chunks) * max_heads * rows, columns)) {}

  void select_heads(const Tensors& in, const Tensors* grads, int64_t heads) {
    in_ = in, heads_ = heads;
    if (grads) grads_ = *grads;
  }

  Tensors in_, grads_;
  int64_t row_ = 0, count_ = 0;

 private:
  Worker& worker() { return static_cast<Worker&>(*this); }

  static int64_t chunks(const Segment& segment) { return ceil_div(segment.length(), Chunk); }

  static bool continues(const Segment& segment, int64_t chunk) {
    return chunk + 1 < chunks(segment) || segment.has_children;
  }

  void select_chunk(const Segment& segment, int64_t chunk, bool outputs) {
    row_ = segment.start + chunk * Chunk, count_ = std::min(Chunk, segment.end - row_);
    worker().load_chunk(outputs);
  }

  // Slot d holds the running state of the path's segment at depth d, or in backward that state's
  // gradient. The later slots hold the states before the path's chunks.
  Matrix slot(int64_t index, int64_t i) const {
    return slots_.at((index * max_heads_ + i) * state_rows_, 0);
  }

  int64_t saved_slot(int64_t chunk) const { return depths_ + saved_chunks_ + chunk; }

  // The state before a chunk, in backward and in forward.
  Matrix saved(const Segment& segment, int64_t chunk, int64_t i) const {
    return chunk || segment.parent >= 0 || in_.initial ? slot(saved_slot(chunk), i) : Matrix{};
  }
  Matrix running(const Segment& segment, int64_t chunk, int64_t i) const {
    if (chunk || in_.initial) return slot(segment.depth, i);
    return segment.parent >= 0 ? slot(segment.depth - 1, i) : Matrix{};
  }

  // An absent state is normally skipped. An empty sequence computes nothing, so zero its slot.
  void read_states(int64_t index, Matrix states, const Segment& segment) {
    for (int64_t i = 0; i < heads_; ++i) {
      if (states)
        worker().read_state(slot(index, i), states[segment.index], worker().head_at(i));
      else if (!segment.length())
        std::fill_n(slot(index, i)[0], state_rows_ * slots_.stride, 0.0f);
    }
  }

  void write_states(Matrix states, const Segment& segment) {
    for (int64_t i = 0; states && i < heads_; ++i)
      worker().write_state(states[segment.index], worker().head_at(i), slot(segment.depth, i));
  }

  const int64_t max_heads_, state_rows_, depths_;
  const Matrix slots_;  // [slot, head, row, column]
  int64_t heads_ = 0, saved_chunks_ = 0;
};

}  // namespace unpad::UNPAD_SIMD::training
