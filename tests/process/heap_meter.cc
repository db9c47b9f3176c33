// Counts the bytes that are live in the library's private heap. The linker puts it between
// base/heap.cc and jemalloc.

#include <jemalloc/jemalloc.h>

#include <atomic>
#include <cstdint>

// NOLINTBEGIN(misc-use-internal-linkage): found under these names.
void* RealAllocate(size_t size, int flags) __asm__("__real_gpumem_heap_mallocx");
void* MeteredAllocate(size_t size, int flags) __asm__("__wrap_gpumem_heap_mallocx");
void RealFree(void* memory) __asm__("__real_gpumem_heap_free");
void MeteredFree(void* memory) __asm__("__wrap_gpumem_heap_free");
[[gnu::visibility("default")]] uint64_t LiveHeapBytes() __asm__("gpumem_live_heap_bytes");
// NOLINTEND(misc-use-internal-linkage)

namespace {

constinit std::atomic<uint64_t> live_bytes = 0;

}  // namespace

void* MeteredAllocate(size_t size, int flags) {
  void* memory = RealAllocate(size, flags);
  live_bytes += gpumem_heap_malloc_usable_size(memory);
  return memory;
}

void MeteredFree(void* memory) {
  live_bytes -= gpumem_heap_malloc_usable_size(memory);
  RealFree(memory);
}

uint64_t LiveHeapBytes() { return live_bytes; }
