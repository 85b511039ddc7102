#include "runtime/program.h"

#include <chrono>
#include <cstring>

#include "kernels/integer_product.h"

namespace unpad {

Program::Program(Processor& processor, int rows, int64_t arena_bytes,
                 int64_t scratch_bytes_per_thread)
    : limits{.rows = rows},
      processor_(processor),
      arena_(std::make_shared<Memory>(arena_bytes)),
      scratch_(std::make_shared<Memory>(
          std::clamp<int64_t>(scratch_bytes_per_thread, 0, int64_t{1} << 40) *
          processor.pool.threads())),
      scratch_bytes_per_thread_(scratch_bytes_per_thread) {
  require(rows >= 1 && rows <= 1 << 20, "the number of rows is out of range");
  require(scratch_bytes_per_thread >= 0 && scratch_bytes_per_thread % 64 == 0,
          "scratch is not aligned");
}

Program::Program(const Program& beside, int rows)
    : limits{.rows = rows, .page_pools = beside.limits.page_pools},
      processor_(beside.processor_),
      arena_(beside.arena_),
      scratch_(beside.scratch_),
      scratch_bytes_per_thread_(beside.scratch_bytes_per_thread_) {
  require(rows >= 1 && rows <= beside.limits.rows, "the number of rows is out of range");
}

void Program::check(const View& view, int width) const {
  require(view.width == width && width > 0 && view.stride >= width, "a value has the wrong width");
  require(width <= 1 << 24, "a value is too wide");
  const int64_t bytes = (int64_t{view.stride} * (limits.rows - 1) + width) * sizeof(float);
  require(
      view.offset >= 0 && view.offset % sizeof(float) == 0 && view.offset <= arena_->size() - bytes,
      "a value lies outside the arena");
}

void Program::need_scratch(int64_t bytes) const {
  require(bytes <= scratch_bytes_per_thread_, "too little scratch memory");
}

const float* Program::keep(std::span<const float> values) {
  return values.empty() ? nullptr : kept_.emplace_back(values.begin(), values.end()).data();
}

void Program::add(const char* name, Instruction instruction) {
  const auto lock = processor_.pool.lock();
  instructions_.push_back({name, std::move(instruction)});
}

const Upcoming& Program::reads(const Upcoming& weights) {
  const auto lock = processor_.pool.lock();
  weights_.back() = weights;
  return weights_.emplace_back(weights_.front());
}

bool Program::run(Step& step, std::span<Readout> readouts) {
  using Clock = std::chrono::steady_clock;
  const auto lock = processor_.pool.lock();
  step.check_and_index(limits);
  require(readouts.size() == (vocabulary ? step.output_rows.size() : 0),
          "each output row needs one readout");
  copy_pages(step);
  const Workspace workspace{processor_.pool, scratch_->data(), scratch_bytes_per_thread_,
                            UNPAD_DISPATCH_INTEGER(processor_.isa, integer_kernels)};
  const Frame frame{processor_.isa, step, readouts, arena_->data(), workspace, interrupted_};
  for (Entry& entry : instructions_) {
    const auto start = profiling_ ? Clock::now() : Clock::time_point{};
    entry.run(frame);
    if (profiling_) entry.seconds += std::chrono::duration<double>(Clock::now() - start).count();
    if (interrupted_.load(std::memory_order_relaxed)) return false;
  }
  return true;
}

void Program::replay(int first, int rows, int source, int target) {
  const auto lock = processor_.pool.lock();
  require(first >= 0 && rows >= 1 && rows <= limits.ring.count - first,
          "the rows are outside the ring");
  require(source >= -1 && source < limits.slots.count && target >= 0 && target < limits.slots.count,
          "a slot is outside the pool");
  const Step step{
      .offsets = {first, first + rows}, .source_slots = {source}, .target_slots = {target}};
  const Workspace workspace{processor_.pool, nullptr, 0, nullptr};
  const Frame frame{processor_.isa, step, {}, limits.ring.data, workspace, interrupted_};
  for (const Instruction& instruction : replays) instruction(frame);
}

// Each task takes the same slice of every page, which keeps the copies in order.
void Program::copy_pages(const Step& step) {
  constexpr int64_t kSlice = 32 << 10;
  for (size_t group = 0; group < step.tables.size(); ++group) {
    const Indices& copies = step.tables[group].copies;
    const Pool& pool = limits.page_pools[group];
    processor_.pool.run(copies.empty() ? 0 : ceil_div(pool.stride, kSlice), [&](int task, int) {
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
