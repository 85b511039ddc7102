#pragma once

#include <cstddef>
#include <cstdint>

namespace unpad {

class ThreadPool;

// An anonymous mmap: zero-filled, committed on first touch, in huge pages where available.
class Memory {
 public:
  explicit Memory(int64_t bytes, bool huge_pages = true);
  ~Memory();
  Memory(const Memory&) = delete;
  Memory& operator=(const Memory&) = delete;

  uint8_t* data() const { return data_; }
  int64_t size() const { return size_; }

  // A pointer to `offset`. Throws unless the range is in bounds and 64-byte aligned.
  uint8_t* range(int64_t offset, int64_t bytes) const;

  // Prefaults every page in parallel, where the OS supports that.
  void populate(ThreadPool& pool);

 private:
  void* mapping_;
  size_t mapped_;
  uint8_t* data_;
  int64_t size_;
};

// Gives the whole pages within a part of a Memory back to the OS. Their contents become undefined.
void release_pages(uint8_t* start, uint8_t* end);

}  // namespace unpad
