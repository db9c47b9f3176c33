// Usage: soak STEPS varying|repeating. A long training job under the library with a metered heap,
// on the simulator. It prints what the process holds, as a line of JSON, 100 times.

#include <dlfcn.h>

#include <array>
#include <cinttypes>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <random>
#include <string>
#include <utility>

#include "tests/process/programs/borrower.h"
#include "tests/process/programs/process.h"

extern "C" CUresult gpusimHoldings(uint64_t* reserved_bytes, uint64_t* mappings, uint64_t* handles,
                                   uint64_t* events);

namespace scenarios {
namespace {

class Job {
 public:
  explicit Job(bool varying) : varying_(varying) {
    UsePrimaryContext();
    compute_ = NewStream();
    loader_ = NewStream();
    weights_ = Allocate(64 * kMiB);
    batch_ = AllocateOn(loader_, kMiB);
  }

  void Step(int64_t step) {
    const size_t length = varying_ ? 128 + random_() % 897 : 1024;
    const CUdeviceptr batch = std::exchange(batch_, AllocateOn(loader_, length * 4096));
    Order(loader_, compute_);
    std::array<CUdeviceptr, 6> activations{};
    for (size_t layer = 0; layer < activations.size(); ++layer) {
      activations[layer] = AllocateOn(compute_, length * (size_t{24} << (2 * layer + 2)) / 2);
    }
    OK(cuMemsetD8Async(activations[0], 1, 64, compute_));
    for (size_t layer = activations.size(); layer-- > 0;) {
      OK(cuMemFreeAsync(activations[layer], compute_));
    }
    OK(cuMemFreeAsync(batch, compute_));
    OK(cuStreamSynchronize(compute_));
    DoChores(step);
    gpumem_step();
  }

 private:
  static void Order(CUstream first, CUstream second) {
    CUevent event = nullptr;
    OK(cuEventCreate(&event, CU_EVENT_DISABLE_TIMING));
    OK(cuEventRecord(event, first));
    OK(cuStreamWaitEvent(second, event, 0));
    OK(cuEventDestroy(event));
  }

  // Their periods are primes, so that they meet in every combination.
  void DoChores(int64_t step) {
    CUdeviceptr block = 0;
    if (step % 7 == 0) {
      CUstream passing = NewStream();
      OK(cuMemFreeAsync(AllocateOn(passing, 512 + random_() % (2 * kMiB)), passing));
      OK(cuStreamDestroy(passing));
    }
    if (step % 53 == 0) OK(cuMemFree(Allocate(1 + random_() % (8 * kMiB))));
    if (step % 101 == 0) {
      std::thread([&] { OK(cuMemFreeAsync(AllocateOn(loader_, kMiB), loader_)); }).join();
    }
    if (step % 151 == 0) {
      borrower_.Visit(block = Allocate(3 * kMiB));
      OK(cuMemFree(block));
      borrower_.Borrow();
    }
    if (step % 199 == 0) OK(cuMemPoolTrimTo(DefaultPool(), 0));
    if (step % 251 == 0) {
      GIVES(CUDA_ERROR_OUT_OF_MEMORY, cuMemAllocAsync(&block, FreeBytes() + 512 * kMiB, compute_));
    }
    if (step % 307 == 0) VisitANewContext();
  }

  static void VisitANewContext() {
    CUcontext context = nullptr;
    OK(cuCtxCreate(&context, nullptr, 0, 0));
    Allocate(kMiB);
    OK(cuMemFreeAsync(AllocateOn(nullptr, 3 * kMiB), nullptr));
    OK(cuCtxDestroy(context));
  }

  const Borrower borrower_;
  const bool varying_;
  std::minstd_rand random_{1};  // NOLINT(bugprone-random-generator-seed): runs are to repeat.
  CUstream compute_ = nullptr;
  CUstream loader_ = nullptr;
  CUdeviceptr weights_ = 0;
  CUdeviceptr batch_ = 0;
};

uint64_t Entries(const char* folder) {
  return std::distance(std::filesystem::directory_iterator(folder), {});
}

uint64_t Lines(const char* path) {
  std::ifstream file(path);
  uint64_t count = 0;
  for (std::string line; std::getline(file, line);) ++count;
  return count;
}

void Sample(int64_t step) {
  uint64_t addresses = 0;
  uint64_t mappings = 0;
  uint64_t handles = 0;
  uint64_t events = 0;
  OK(gpusimHoldings(&addresses, &mappings, &handles, &events));
  auto* const heap =
      reinterpret_cast<uint64_t (*)()>(dlsym(RTLD_DEFAULT, "gpumem_live_heap_bytes"));
  CHECK(heap != nullptr);
  uint64_t pages = 0;
  std::ifstream("/proc/self/statm") >> pages >> pages;
  const std::initializer_list<std::pair<const char*, uint64_t>> figures = {
      {"heap", heap()},
      {"resident", pages * getpagesize()},
      {"addresses", addresses},
      {"mappings", mappings},
      {"handles", handles},
      {"events", events},
      {"host mappings", Lines("/proc/self/maps")},
      {"descriptors", Entries("/proc/self/fd")},
      {"threads", Entries("/proc/self/task")}};
  std::printf("{");
  for (const auto& [name, value] : figures) std::printf("\"%s\":%" PRIu64 ",", name, value);
  std::printf("\"step\":%" PRId64 "}\n", step);
}

}  // namespace
}  // namespace scenarios

int main(int argc, char** argv) {
  if (argc != 3) return 64;
  const int64_t steps = std::strtoll(argv[1], nullptr, 10);
  scenarios::Job job(std::string_view(argv[2]) == "varying");
  for (int64_t step = 1; step <= steps; ++step) {
    job.Step(step);
    if (step * 100 / steps != (step - 1) * 100 / steps) scenarios::Sample(step);
  }
}
