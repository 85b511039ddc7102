// The executor: a list of instructions whose activations live at planned offsets in one arena. Each
// step runs the list once.
#pragma once

#include <atomic>
#include <deque>
#include <functional>
#include <memory>
#include <string>

#include "kernels/sampler.h"
#include "runtime/cpu_context.h"
#include "runtime/memory.h"
#include "runtime/step.h"

namespace unpad {

// A 2-D float tensor in the arena. Width 0 marks an absent optional input.
struct View {
  int64_t offset = 0;  // bytes
  int width = 0;
  int stride = 0;           // floats
  bool per_output = false;  // one row per output row, instead of one per token
};

// An input or output of a program, which Python passes or receives by name.
struct NamedValue {
  std::string name;
  int width;
};

// The arguments of every instruction during one step.
struct StepContext {
  Isa isa;
  const Step& step;
  std::span<SampleParams> params;
  uint8_t* arena;
  Workspace workspace;
  const std::atomic<bool>& interrupted;

  const RowIndices& indices(const View& view) const {
    return view.per_output ? step.outputs : step.all;
  }
  Rows rows(const View& view) const {
    if (!view.width) return {};
    return {(float*)(arena + view.offset), int(indices(view).tokens.size()), view.width,
            view.stride};
  }
};

class Program {
 public:
  using Instruction = std::function<void(const StepContext&)>;

  Program(CpuContext& cpu, int rows, int64_t arena_bytes, int64_t scratch_bytes_per_thread);
  // An empty program that shares the parent's threads, arena, scratch, KV pages and state slots,
  // but not its replay buffer. The two never run at the same time.
  Program(const Program& parent, int rows);

  StepLimits limits;
  std::vector<NamedValue> inputs, outputs;
  int vocabulary = 0;                 // 0 without an LM head
  int64_t replay_row_bytes_used = 0;  // allocated so far in each replay buffer row
  std::vector<Instruction> replays;   // the recurrent ops, with the replay buffer as their arena

  // Used while building the program. Each throws if the memory is out of bounds.
  void check_view(const View& view, int width) const;
  uint8_t* arena_range(int64_t offset, int64_t bytes) const { return arena_->range(offset, bytes); }
  void require_scratch(int64_t bytes) const;
  Isa isa() const { return cpu_.isa; }
  // Returns a copy that lives as long as the program, or null if `values` is empty.
  const float* copy_constant(std::span<const float> values);
  void add(const char* name, Instruction instruction);
  // Registers the weights of the instruction being added. The returned hint is updated later to
  // describe the next weights in the program, which that instruction can prefetch.
  const PrefetchHint& register_weights(const PrefetchHint& weights);

  // Returns false if interrupted; the KV cache rows and state that the step writes are then
  // undefined.
  bool run(Step& step, std::span<SampleParams> params);
  // Advances the recurrent state in slot `source` over replay buffer rows [first, first + rows),
  // into slot `target`. Speculative decoding uses this to keep only the accepted draft tokens.
  void replay(int first, int rows, int source, int target);
  void interrupt(bool wanted) { interrupted_ = wanted; }

  // Seconds per instruction since start_profile(). Call both only between steps.
  void start_profile();
  std::vector<std::pair<std::string, double>> profile() const;

 private:
  struct Entry {
    const char* name;
    Instruction run;
    double seconds = 0;
  };

  // Locks the pool. Throws if a paused step still needs this program or its arena.
  std::unique_lock<std::mutex> lock() const;
  void pause(std::unique_lock<std::mutex>& held);
  void copy_pages(const Step& step);

  CpuContext& cpu_;
  std::shared_ptr<Memory> arena_, scratch_;
  std::shared_ptr<std::atomic<bool>> paused_ = std::make_shared<std::atomic<bool>>(false);
  const int64_t scratch_bytes_per_thread_;
  std::vector<Entry> instructions_;
  std::vector<std::vector<float>> constants_;
  // In program order. The last entry repeats the first, to prefetch for the next step.
  std::deque<PrefetchHint> prefetch_hints_{PrefetchHint{}};
  std::atomic<bool> interrupted_{false};
  bool profiling_ = false;
};

}  // namespace unpad
