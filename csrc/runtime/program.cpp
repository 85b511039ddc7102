#include "runtime/program.h"

#include <chrono>
#include <cstring>

#include "kernels/matmul.h"

namespace unpad {

Program::Program(CpuContext& cpu, int rows, int64_t arena_bytes, int64_t scratch_bytes_per_thread)
    : limits{.rows = rows},
      cpu_(cpu),
      arena_(std::make_shared<Memory>(arena_bytes)),
      scratch_(std::make_shared<Memory>(
          std::clamp<int64_t>(scratch_bytes_per_thread, 0, int64_t{1} << 40) * cpu.pool.threads())),
      scratch_bytes_per_thread_(scratch_bytes_per_thread) {
  require(rows >= 1 && rows <= 1 << 20, "the number of rows is out of range");
  require(scratch_bytes_per_thread >= 0 && scratch_bytes_per_thread % 64 == 0,
          "scratch is not aligned");
}

Program::Program(const Program& parent, int rows)
    : limits{.rows = rows, .page_pools = parent.limits.page_pools, .slots = parent.limits.slots},
      cpu_(parent.cpu_),
      arena_(parent.arena_),
      scratch_(parent.scratch_),
      paused_(parent.paused_),
      scratch_bytes_per_thread_(parent.scratch_bytes_per_thread_) {
  require(rows >= 1 && rows <= 1 << 20, "the number of rows is out of range");
  for (BlockPool& pool : limits.page_pools) pool.by_position = pool.by_length = false;
}

void Program::check_view(const View& view, int width) const {
  require(view.width == width && width > 0 && view.stride >= width, "a value has the wrong width");
  require(width <= 1 << 24, "a value is too wide");
  const int64_t bytes = (int64_t{view.stride} * (limits.rows - 1) + width) * sizeof(float);
  require(
      view.offset >= 0 && view.offset % sizeof(float) == 0 && view.offset <= arena_->size() - bytes,
      "a value lies outside the arena");
}

void Program::require_scratch(int64_t bytes) const {
  require(bytes <= scratch_bytes_per_thread_, "too little scratch memory");
}

const float* Program::copy_constant(std::span<const float> values) {
  return values.empty() ? nullptr : constants_.emplace_back(values.begin(), values.end()).data();
}

void Program::add(const char* name, Instruction instruction) {
  const auto held = lock();
  instructions_.push_back({name, std::move(instruction)});
}

const PrefetchHint& Program::register_weights(const PrefetchHint& weights) {
  const auto held = lock();
  prefetch_hints_.back() = weights;
  return prefetch_hints_.emplace_back(prefetch_hints_.front());
}

bool Program::run(Step& step, std::span<SampleParams> params) {
  using Clock = std::chrono::steady_clock;
  auto held = lock();
  step.check_and_index(limits);
  const bool samples = vocabulary && (outputs.empty() || !params.empty());
  require(params.size() == (samples ? step.output_rows.size() : 0),
          "each output row needs one SampleParams");
  copy_pages(step);
  const auto matmul = dispatch(cpu_.isa, []<Isa I>() -> MatmulTable { return matmul_table<I>; });
  const Workspace workspace{cpu_.pool, scratch_->data(), scratch_bytes_per_thread_, matmul};
  const StepContext ctx{cpu_.isa, step, params, arena_->data(), workspace, interrupted_};
  for (Entry& entry : instructions_) {
    const auto start = profiling_ ? Clock::now() : Clock::time_point{};
    entry.run(ctx);
    if (profiling_) entry.seconds += std::chrono::duration<double>(Clock::now() - start).count();
    if (cpu_.pause_wanted.load(std::memory_order_relaxed)) pause(held);
    if (interrupted_.load(std::memory_order_relaxed)) return false;
  }
  return true;
}

void Program::replay(int first, int rows, int source, int target) {
  const auto held = lock();
  require(first >= 0 && rows >= 1 && rows <= limits.replay_buffer.count - first,
          "the rows are outside the replay buffer");
  require(source >= -1 && source < limits.slots.count && target >= 0 && target < limits.slots.count,
          "a slot is outside the pool");
  const Step step{
      .offsets = {first, first + rows}, .source_slots = {source}, .target_slots = {target}};
  const Workspace workspace{cpu_.pool, nullptr, 0, nullptr};
  const StepContext ctx{cpu_.isa, step, {}, limits.replay_buffer.data, workspace, interrupted_};
  for (const Instruction& instruction : replays) instruction(ctx);
}

std::unique_lock<std::mutex> Program::lock() const {
  auto held = cpu_.pool.lock();
  require(!*paused_, "the program is in the middle of a paused step");
  return held;
}

void Program::pause(std::unique_lock<std::mutex>& held) {
  cpu_.pause_wanted = false;
  if (!cpu_.on_pause) return;
  struct Resume {  // even if on_pause throws
    std::atomic<bool>& paused;
    ~Resume() { paused = false; }
  } resume{*paused_};
  *paused_ = true;
  held.unlock();
  cpu_.on_pause();
  held.lock();
}

// Each task copies the same byte range of every page, so dependent copies still happen in order.
void Program::copy_pages(const Step& step) {
  constexpr int64_t kSlice = 32 << 10;
  for (size_t group = 0; group < step.tables.size(); ++group) {
    const Indices& copies = step.tables[group].copies;
    const BlockPool& pool = limits.page_pools[group];
    cpu_.pool.run(copies.empty() ? 0 : ceil_div(pool.stride, kSlice), [&](int task, int) {
      uint8_t* slice = pool.data + task * kSlice;
      for (size_t i = 0; i < copies.size(); i += 2)
        std::memmove(slice + copies[i + 1] * pool.stride, slice + copies[i] * pool.stride,
                     std::min(kSlice, pool.stride - task * kSlice));
    });
  }
}

void Program::start_profile() {
  profiling_ = true;
  for (Entry& entry : instructions_) entry.seconds = 0;
}

std::vector<std::pair<std::string, double>> Program::profile() const {
  std::vector<std::pair<std::string, double>> times;
  for (const Entry& entry : instructions_) times.emplace_back(entry.name, entry.seconds);
  return times;
}

}  // namespace unpad
