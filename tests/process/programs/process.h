// What the scenarios of a process's life share. A hang is a failure, which the test's time limit
// reports.

#pragma once

#include <sys/wait.h>

#include <cstdint>
#include <functional>
#include <thread>
#include <vector>

#include "include/gpumem.h"
#include "tests/shim/cuda/programs/driver/support.h"

namespace scenarios {

// Both kinds of block, and the end of a step.
inline void TakeAStep(CUstream stream, size_t size = kMiB) {
  const CUdeviceptr plain = Allocate(size);
  OK(cuMemFreeAsync(AllocateOn(stream, 3 * size), stream));
  OK(cuMemFree(plain));
  gpumem_step();
}

inline int64_t LiveBytes() {
  gpumem_device_stats stats{};
  CHECK(gpumem_stats(&stats, 1) > 0);
  return stats.live_bytes;
}

inline void ExpectCleanExit(pid_t child) {
  int status = -1;
  CHECK(TEMP_FAILURE_RETRY(waitpid(child, &status, 0)) == child && status == 0);
}

// Threads that each repeat `work`, on a stream of their own, for as long as the object lives.
class BusyThreads {
 public:
  BusyThreads(int count, const std::function<void(CUstream)>& work) {
    for (int i = 0; i < count; ++i) {
      threads_.emplace_back([this, work](const std::stop_token& token) {
        UsePrimaryContext();
        CUstream stream = NewStream();
        work(stream);
        ++started_;
        while (!token.stop_requested()) work(stream);
      });
    }
    while (started_ < count) usleep(1000);
  }

 private:
  std::atomic<int> started_ = 0;
  std::vector<std::jthread> threads_;
};

}  // namespace scenarios
