// Threads that race, end, are cancelled, or are still at work when the process exits.

#include <pthread.h>

#include <array>
#include <deque>
#include <mutex>
#include <random>
#include <utility>

#include "tests/process/programs/borrower.h"
#include "tests/process/programs/process.h"

namespace scenarios {
namespace {

// One of several that do all that a program can, at random, and free each other's blocks.
class Worker {
 public:
  Worker(int number, const Borrower& borrower)
      : device_(number % 2), random_(number), borrower_(number == 0 ? &borrower : nullptr) {
    UsePrimaryContext(device_);
    stream_ = NewStream();
  }

  void Act() {
    CUdeviceptr block = 0;
    switch (random_() % 24) {
      case 0:
        OK(cuStreamDestroy(std::exchange(stream_, NewStream())));
        break;
      case 1:
        OK(cuMemPoolTrimTo(DefaultPool(device_), 0));
        break;
      case 2:
        GIVES(CUDA_ERROR_OUT_OF_MEMORY, cuMemAllocAsync(&block, 4096 * kMiB, stream_));
        break;
      case 3:
        gpumem_step();
        break;
      case 4:
        CHECK(gpumem_explain(nullptr, 0) > 0 && FreeBytes() > 0);
        break;
      case 5:
        Capture();
        break;
      case 6:
      case 7:
        UsePlainBlock();
        break;
      case 8:
        UsePinnedBlock();
        break;
      default:
        PassABlockOn();
    }
  }

 private:
  struct Written {
    CUdeviceptr block;
    unsigned char byte;
  };

  size_t Size() { return 64 + random_() % (random_() % 4 == 0 ? 24 * kMiB : 65536); }

  void Capture() {
    CUgraph graph = nullptr;
    OK(cuStreamBeginCapture(stream_, CU_STREAM_CAPTURE_MODE_RELAXED));
    OK(cuStreamEndCapture(stream_, &graph));
    OK(cuGraphDestroy(graph));
  }

  void UsePlainBlock() {
    const size_t size = Size();
    const CUdeviceptr block = Allocate(size);
    CUdeviceptr base = 0;
    OK(cuMemGetAddressRange(&base, nullptr, block + size - 1));
    CHECK(base == block);
    ExpectUsable(block, stream_);
    if (borrower_ != nullptr) {
      borrower_->Visit(block);
      borrower_->Borrow();
    }
    OK(cuMemFree(block));
  }

  static void UsePinnedBlock() {
    void* bytes = nullptr;
    OK(cuMemAllocHost(&bytes, 4096));
    OK(cuMemFreeHost(bytes));
  }

  void PassABlockOn() {
    static std::mutex mutex;
    static std::array<std::deque<Written>, 2> queues;
    Written written{AllocateOn(stream_, Size()), static_cast<unsigned char>(random_())};
    OK(cuMemsetD8Async(written.block, written.byte, 64, stream_));
    OK(cuStreamSynchronize(stream_));
    {
      const std::scoped_lock lock(mutex);
      std::deque<Written>& queue = queues[device_];
      queue.push_back(written);
      if (queue.size() < 16) return;
      written = queue.front();
      queue.pop_front();
    }
    CHECK(Read(written.block, 64, stream_) == std::vector<char>(64, written.byte));
    OK(cuMemsetD8Async(written.block, 0, 64, stream_));
    OK(cuMemFreeAsync(written.block, stream_));
  }

  const int device_;
  std::minstd_rand random_;
  const Borrower* const borrower_;
  CUstream stream_ = nullptr;
};

// They race for CUDA's first use too.
void ThreadsDoEverythingAtOnce() {
  const Borrower borrower;
  std::vector<std::jthread> threads;
  threads.reserve(4);
  for (int number = 0; number < 4; ++number) {
    threads.emplace_back([&, number] {
      Worker worker(number, borrower);
      for (int i = 0; i < 500; ++i) worker.Act();
    });
  }
}

// The driver may have shut down, so they take any answer.
void ThreadsAllocateThroughTheExit() {
  CHECK(std::atexit([] { usleep(20'000); }) == 0);
  const Borrower borrower;
  UsePrimaryContext();
  borrower.Visit(Allocate(kMiB));
  static const auto* const busy = new BusyThreads(3, [](CUstream stream) {
    CUdeviceptr block = 0;
    if (cuMemAllocAsync(&block, 3 * kMiB, stream) == CUDA_SUCCESS) cuMemFreeAsync(block, stream);
    if (cuMemAlloc(&block, kMiB) == CUDA_SUCCESS) cuMemFree(block);
    gpumem_step();
  });
  CHECK(busy != nullptr);
}

// Keys are destroyed after thread-local objects, and this one after the library's own.
void EndingThreadsAllocateAndFree() {
  struct Workspace {
    CUstream stream = NewStream();
    CUdeviceptr block = AllocateOn(stream, kMiB);
    ~Workspace() {
      OK(cuMemFreeAsync(AllocateOn(stream, kMiB), stream));
      OK(cuMemFreeAsync(block, stream));
    }
  };
  UsePrimaryContext();
  TakeAStep(nullptr);
  pthread_key_t key = 0;
  CHECK(pthread_key_create(&key, [](void* late) { delete static_cast<Workspace*>(late); }) == 0);
  for (int i = 0; i < 20; ++i) {
    std::thread([&] {
      UsePrimaryContext();
      static const thread_local Workspace early;
      pthread_setspecific(key, new Workspace);
    }).join();
  }
  CHECK(LiveBytes() == 0);
}

// The library writes its files under a lock, and a write is a point of cancellation.
void ACancelledThreadLeavesNoLockBehind() {
  const auto run = [](void*) -> void* {
    UsePrimaryContext();
    TakeAStep(nullptr);
    pthread_cancel(pthread_self());
    TakeAStep(nullptr);
    pthread_testcancel();
    return nullptr;
  };
  pthread_t thread{};
  void* result = nullptr;
  CHECK(pthread_create(&thread, nullptr, run, nullptr) == 0);
  CHECK(pthread_join(thread, &result) == 0 && result == PTHREAD_CANCELED);
  CHECK(gpumem_steps() == 2);
}

const Group kThreads = {
    {"threads_do_everything_at_once", ThreadsDoEverythingAtOnce},
    {"threads_allocate_through_the_exit", ThreadsAllocateThroughTheExit},
    {"ending_threads_allocate_and_free", EndingThreadsAllocateAndFree},
    {"a_cancelled_thread_leaves_no_lock_behind", ACancelledThreadLeavesNoLockBehind}};

}  // namespace
}  // namespace scenarios
