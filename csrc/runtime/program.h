// The executor: a list of instructions over a planned arena. A step walks it once.
#pragma once

#include <atomic>
#include <deque>
#include <functional>
#include <memory>
#include <string>

#include "kernels/readout.h"
#include "runtime/memory.h"
#include "runtime/processor.h"
#include "runtime/step.h"

namespace unpad {

// A value's place in the arena. A width of 0 means that an optional value is absent.
struct View {
  int64_t offset = 0;  // bytes
  int width = 0;
  int stride = 0;        // floats
  bool outputs = false;  // has a row per output, not per token
};

// What an instruction sees while it runs.
struct Frame {
  Isa isa;
  const Step& step;
  std::span<Readout> readouts;
  uint8_t* arena;
  Workspace workspace;
  const std::atomic<bool>& interrupted;

  const RowIndices& indices(const View& view) const {
    return view.outputs ? step.outputs : step.all;
  }
  Rows rows(const View& view) const {
    if (!view.width) return {};
    return {(float*)(arena + view.offset), int(indices(view).tokens.size()), view.width,
            view.stride};
  }
};

class Program {
 public:
  using Instruction = std::function<void(const Frame&)>;

  Program(Processor& processor, int rows, int64_t arena_bytes, int64_t scratch_bytes_per_thread);
  // An empty program over another's threads, arena, scratch and pages. Their steps take turns.
  Program(const Program& beside, int rows);

  StepLimits limits;
  int vocabulary = 0;                // once there is a head
  int64_t ring_bytes_taken = 0;      // of each of the ring's rows
  std::vector<Instruction> replays;  // each recurrent op again, with the ring as its arena

  // For those who add instructions. Each throws unless the memory is there.
  void check(const View& view, int width) const;
  uint8_t* arena_range(int64_t offset, int64_t bytes) const { return arena_->range(offset, bytes); }
  void need_scratch(int64_t bytes) const;
  // A copy that lives as long as the program; null for no values.
  const float* keep(std::span<const float> values);
  void add(const char* name, Instruction instruction);
  // Says which weights the next instruction reads. The result will name the ones after them.
  const Upcoming& reads(const Upcoming& weights);

  // False if it was interrupted, in which case the state that the step writes is undefined.
  bool run(Step& step, std::span<Readout> readouts);
  // Leaves in the target slot what becomes of the source after some of the ring's rows.
  void replay(int first, int rows, int source, int target);
  void interrupt(bool wanted) { interrupted_ = wanted; }

  // Seconds by instruction name since profiling was switched on. Call either between steps.
  void start_profile();
  std::vector<std::pair<std::string, double>> profile() const;

 private:
  struct Entry {
    const char* name;
    Instruction run;
    double seconds = 0;
  };

  void copy_pages(const Step& step);

  Processor& processor_;
  std::shared_ptr<Memory> arena_, scratch_;
  const int64_t scratch_bytes_per_thread_;
  std::vector<Entry> instructions_;
  std::vector<std::vector<float>> kept_;
  std::deque<Upcoming> weights_{Upcoming{}};  // in order, then the first again, for the next step
  std::atomic<bool> interrupted_{false};
  bool profiling_ = false;
};

}  // namespace unpad
