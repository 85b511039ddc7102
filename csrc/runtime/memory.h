#pragma once

#include <cstddef>
#include <cstdint>

namespace unpad {

class ThreadPool;

// Zeroed address space that takes memory only as it is touched, in huge pages where it can.
class Memory {
 public:
  explicit Memory(int64_t bytes);
  ~Memory();
  Memory(const Memory&) = delete;
  Memory& operator=(const Memory&) = delete;

  uint8_t* data() const { return data_; }
  int64_t size() const { return size_; }

  // The start of a range, after checking that it lies inside and is aligned for vectors.
  uint8_t* range(int64_t offset, int64_t bytes) const;

  // Has the system supply all of it now, where it can.
  void populate(ThreadPool& pool);

 private:
  void* mapping_;
  size_t mapped_;
  uint8_t* data_;
  int64_t size_;
};

}  // namespace unpad
