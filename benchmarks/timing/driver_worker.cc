// Allocates and frees in a loop through CUDA's driver API, on which cudaMalloc rests.
//
// Usage: driver_worker plain|stream-ordered THREADS. For each line of input, it takes a turn and
// prints the nanoseconds that a pair took: CPU time, plus the simulator's modelled driver time.

#include <cuda.h>
#include <dlfcn.h>

#include <ctime>
#include <iostream>
#include <stdexcept>
#include <string>
#include <string_view>
#include <thread>
#include <vector>

namespace {

constexpr int kPairsInTurn = 40'000;

void Require(CUresult result) {
  if (result != CUDA_SUCCESS) throw std::runtime_error("CUDA error " + std::to_string(result));
}

double CpuNanoseconds() {
  timespec now{};
  clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &now);
  return static_cast<double>(now.tv_sec) * 1e9 + static_cast<double>(now.tv_nsec);
}

double ModelledNanoseconds() {
  constexpr std::string_view kField = "\"driver_microseconds\":";
  const auto read = reinterpret_cast<int (*)(char*, size_t)>(dlsym(RTLD_DEFAULT, "gpusimStats"));
  std::string json(1 << 16, '\0');
  if (read != nullptr) read(json.data(), json.size());
  const size_t field = json.find(kField);
  if (field == std::string::npos) throw std::runtime_error("this runs only on the simulator");
  return 1e3 * std::stod(json.substr(field + kField.size()));
}

void Loop(CUcontext context, CUstream stream, int pairs) {
  Require(cuCtxSetCurrent(context));
  for (int pair = 0; pair < pairs; ++pair) {
    const size_t size = size_t{64} << (10 + pair % 8);  // From 64 KiB to 8 MiB.
    CUdeviceptr block = 0;
    Require(stream == nullptr ? cuMemAlloc(&block, size) : cuMemAllocAsync(&block, size, stream));
    Require(stream == nullptr ? cuMemFree(block) : cuMemFreeAsync(block, stream));
  }
}

void Serve(bool stream_ordered, int thread_count) {
  CUcontext context = nullptr;
  Require(cuInit(0));
  Require(cuDevicePrimaryCtxRetain(&context, 0));
  Require(cuCtxSetCurrent(context));
  std::vector<CUstream> streams(thread_count);
  for (CUstream& stream : streams) {
    if (stream_ordered) Require(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
  }
  const int pairs = kPairsInTurn / thread_count;
  for (std::string line; std::getline(std::cin, line);) {
    const double start = ModelledNanoseconds() + CpuNanoseconds();
    {
      std::vector<std::jthread> threads;
      threads.reserve(streams.size());
      for (CUstream stream : streams) threads.emplace_back(Loop, context, stream, pairs);
    }
    const double end = CpuNanoseconds() + ModelledNanoseconds();
    std::cout << (end - start) / (pairs * thread_count) << '\n' << std::flush;
  }
}

}  // namespace

int main(int argc, char** argv) {
  try {
    if (argc == 3) {
      Serve(std::string_view(argv[1]) == "stream-ordered", std::stoi(argv[2]));
      return 0;
    }
    std::cerr << "usage: driver_worker plain|stream-ordered THREADS\n";
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
  }
  return 2;
}
