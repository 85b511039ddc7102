#include "runtime/memory.h"

#include <sys/mman.h>
#include <unistd.h>

#if __has_include(<sanitizer/asan_interface.h>)
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(start, bytes)
#define ASAN_UNPOISON_MEMORY_REGION(start, bytes)
#endif

#include <algorithm>
#include <new>

#include "runtime/check.h"
#include "runtime/thread_pool.h"

namespace unpad {
namespace {
constexpr int64_t kHugePage = 2 << 20, kGuardBytes = 4096;
}

Memory::Memory(int64_t bytes, [[maybe_unused]] bool huge_pages) : size_(bytes) {
  require(bytes >= 0 && bytes < int64_t{1} << 46, "memory size is out of range");
  mapped_ = bytes + kHugePage + kGuardBytes;
  mapping_ = mmap(nullptr, mapped_, PROT_READ | PROT_WRITE,
                  MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (mapping_ == MAP_FAILED) throw std::bad_alloc();
  data_ = reinterpret_cast<uint8_t*>(round_up(reinterpret_cast<intptr_t>(mapping_), kHugePage));
  // AddressSanitizer does not track mmap, so poison the bytes past the end to catch overruns.
  ASAN_POISON_MEMORY_REGION(data_ + bytes, kGuardBytes);
#ifdef MADV_HUGEPAGE
  madvise(data_, bytes / kHugePage * kHugePage, huge_pages ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
#endif
}

Memory::~Memory() {
  ASAN_UNPOISON_MEMORY_REGION(data_ + size_, kGuardBytes);
  munmap(mapping_, mapped_);
}

uint8_t* Memory::range(int64_t offset, int64_t bytes) const {
  require(offset >= 0 && bytes >= 0 && offset <= size_ && bytes <= size_ - offset,
          "range lies outside its memory");
  require(offset % 64 == 0, "range is not aligned");
  return data_ + offset;
}

void Memory::populate([[maybe_unused]] ThreadPool& pool) {
#ifdef MADV_POPULATE_WRITE
  const auto lock = pool.lock();
  pool.run(ceil_div(size_, kHugePage), [&](int64_t page, int) {
    madvise(data_ + page * kHugePage, std::min(kHugePage, size_ - page * kHugePage),
            MADV_POPULATE_WRITE);
  });
#endif
}

void release_pages(uint8_t* start, uint8_t* end) {
#ifdef __APPLE__
  constexpr int kAdvice = MADV_FREE;
#else
  constexpr int kAdvice = MADV_DONTNEED;
#endif
  const intptr_t page = sysconf(_SC_PAGESIZE);
  const intptr_t first = round_up(intptr_t(start), page), last = intptr_t(end) / page * page;
  if (first < last) madvise(reinterpret_cast<void*>(first), last - first, kAdvice);
}

}  // namespace unpad
