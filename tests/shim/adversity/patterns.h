// Writes patterns over blocks and reads them back, through stream work that nothing waits for.

#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

#include "tests/shim/cuda/programs/driver/support.h"

namespace scenarios {

struct Block {
  CUdeviceptr address = 0;
  size_t size = 0;
  uint8_t pattern = 0;
};

// A block's first and last bytes, and some of each of its pages, stand for all of it.
struct Stripes {
  static constexpr size_t kPitch = kMiB;

  explicit Stripes(const Block& block)
      : width(std::min<size_t>(block.size, 256)),
        rows((block.size - width) / kPitch + 1),
        last(block.address + block.size - width) {}

  size_t width;
  size_t rows;
  CUdeviceptr last;
};

inline void WritePattern(const Block& block, CUstream stream) {
  const Stripes stripes(block);
  OK(cuMemsetD2D8Async(block.address, Stripes::kPitch, block.pattern, stripes.width, stripes.rows,
                       stream));
  OK(cuMemsetD8Async(stripes.last, block.pattern, stripes.width, stream));
}

// Orders `waiter`'s later work behind all that `awaited` has now.
inline void WaitFor(CUstream waiter, CUstream awaited) {
  if (waiter == awaited) return;
  CUcontext context = nullptr;
  CUevent event = nullptr;
  OK(cuStreamGetCtx(awaited, &context));
  OK(cuCtxPushCurrent(context));
  OK(cuEventCreate(&event, CU_EVENT_DISABLE_TIMING));
  OK(cuEventRecord(event, awaited));
  OK(cuCtxPopCurrent(&context));
  OK(cuStreamWaitEvent(waiter, event, 0));
  OK(cuEventDestroy(event));
}

// Collects what streams read, in pinned memory. For one thread.
class Inbox {
 public:
  Inbox() {
    OK(cuMemHostAlloc(reinterpret_cast<void**>(&bytes_), kSize, CU_MEMHOSTALLOC_PORTABLE));
  }

  bool nearly_full() const { return expected_.size() > kSize / 2; }

  void Read(const Block& block, CUstream stream) {
    const Stripes stripes(block);
    CUDA_MEMCPY2D copy{.srcMemoryType = CU_MEMORYTYPE_DEVICE, .dstMemoryType = CU_MEMORYTYPE_HOST};
    copy.srcDevice = block.address;
    copy.srcPitch = Stripes::kPitch;
    copy.dstHost = Expect(stripes.width * stripes.rows, block.pattern);
    copy.dstPitch = copy.WidthInBytes = stripes.width;
    copy.Height = stripes.rows;
    OK(cuMemcpy2DAsync(&copy, stream));
    OK(cuMemcpyDtoHAsync(Expect(stripes.width, block.pattern), stripes.last, stripes.width,
                         stream));
  }

  // Call it once the streams that read have finished.
  void Verify() {
    CHECK(std::ranges::equal(expected_, std::span(bytes_, expected_.size())));
    expected_.clear();
  }

 private:
  static constexpr size_t kSize = 2 * kMiB;

  uint8_t* Expect(size_t count, uint8_t pattern) {
    uint8_t* place = bytes_ + expected_.size();
    CHECK(expected_.size() + count <= kSize);
    expected_.insert(expected_.end(), count, pattern);
    std::fill_n(place, count, ~pattern);
    return place;
  }

  uint8_t* bytes_ = nullptr;
  std::vector<uint8_t> expected_;
};

}  // namespace scenarios
