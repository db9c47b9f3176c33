// Measures what the driver's memory calls cost on device 0, and whether they wait for unrelated
// work or hold it up. It is meant for real hardware; on the simulator its figures describe only the
// simulator.

#include <cuda.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <functional>
#include <vector>

#include "tests/simulator/spinner.h"

namespace {

using Handle = CUmemGenericAllocationHandle;

constexpr size_t kMiB = size_t{1} << 20;
constexpr size_t kSmallestPage = 2 * kMiB;
constexpr size_t kRounds = 32;
constexpr std::chrono::milliseconds kBusy{100};
constexpr double kBusyMicroseconds = std::chrono::duration<double, std::micro>(kBusy).count();

constexpr CUmemLocation kDevice = {CU_MEM_LOCATION_TYPE_DEVICE, {0}};
constexpr CUmemAllocationProp kPlain = {.type = CU_MEM_ALLOCATION_TYPE_PINNED, .location = kDevice};
constexpr CUmemAccessDesc kAccess = {kDevice, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};

void Check(CUresult result, const char* call) {
  if (result == CUDA_SUCCESS) return;
  const char* name = nullptr;
  cuGetErrorName(result, &name);
  std::fprintf(stderr, "driver_costs: %s failed with %s\n", call, name != nullptr ? name : "?");
  std::exit(1);
}
#define CHECK(call) Check(call, #call)

double Microseconds(const std::function<void()>& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start)
      .count();
}

// The median time of `work(0)` to `work(count - 1)`. `prepare` runs before each, and is not timed.
double Median(size_t count, const std::function<void(size_t)>& work,
              const std::function<void()>& prepare = {}) {
  std::vector<double> times(count);
  for (size_t i = 0; i < count; ++i) {
    if (prepare) prepare();
    times[i] = Microseconds([&] { work(i); });
  }
  std::ranges::sort(times);
  return times[count / 2];
}

size_t FreeBytes() {
  size_t free = 0;
  size_t total = 0;
  CHECK(cuMemGetInfo(&free, &total));
  return free;
}

// So many of that size leave most of the card alone.
size_t CountFor(size_t size, size_t wanted = kRounds) {
  return std::min(wanted, FreeBytes() / 2 / size);
}

CUstream NewStream() {
  CUstream stream = nullptr;
  CHECK(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
  return stream;
}

// As the arena makes them: reachable by network cards and by other processes, where offered.
CUmemAllocationProp ArenaProperties() {
  int rdma = 0;
  int descriptors = 0;
  CHECK(
      cuDeviceGetAttribute(&rdma, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED, 0));
  CHECK(cuDeviceGetAttribute(&descriptors,
                             CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED, 0));
  CUmemAllocationProp properties = kPlain;
  properties.allocFlags.gpuDirectRDMACapable = rdma;
  if (descriptors != 0) properties.requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
  return properties;
}

// Addresses for a row of equal pages, and the calls on each of them.
struct Row {
  Row(size_t size, size_t count, const CUmemAllocationProp& properties)
      : size(size), properties(properties), handles(count) {
    CHECK(cuMemAddressReserve(&base, count * size, 0, 0, 0));
  }
  Row(const Row&) = delete;
  Row& operator=(const Row&) = delete;
  ~Row() { cuMemAddressFree(base, handles.size() * size); }

  void Create(size_t i) { CHECK(cuMemCreate(&handles[i], size, &properties, 0)); }
  void Map(size_t i) const { CHECK(cuMemMap(base + i * size, size, 0, handles[i], 0)); }
  void Grant(size_t i, size_t count = 1) const {
    CHECK(cuMemSetAccess(base + i * size, count * size, &kAccess, 1));
  }
  void Unmap(size_t i, size_t count = 1) const { CHECK(cuMemUnmap(base + i * size, count * size)); }
  void Release(size_t i) const { CHECK(cuMemRelease(handles[i])); }

  const size_t size;
  const CUmemAllocationProp properties;
  std::vector<Handle> handles;
  CUdeviceptr base = 0;
};

void PrintMappingRow(size_t size, size_t count, const CUmemAllocationProp& properties) {
  if (count == 0) return;
  Row row(size, count, properties);
  const auto each = static_cast<double>(count);
  const double create = Median(count, [&](size_t i) { row.Create(i); });
  const double map = Median(count, [&](size_t i) { row.Map(i); });
  const double grant = Median(count, [&](size_t i) { row.Grant(i); });
  const double unmap = Median(count, [&](size_t i) { row.Unmap(i); });
  for (size_t i = 0; i < count; ++i) row.Map(i);
  const double batched_grant = Microseconds([&] { row.Grant(0, count); }) / each;
  const double batched_unmap = Microseconds([&] { row.Unmap(0, count); }) / each;
  const double release = Median(count, [&](size_t i) { row.Release(i); });
  std::printf("%4zu MiB %6zu %8.1f %8.1f %10.1f %8.1f %8.1f %18.1f %13.1f\n", size / kMiB, count,
              create, map, grant, unmap, release, batched_grant, batched_unmap);
}

void PrintMappingCosts(const char* title, const CUmemAllocationProp& properties) {
  std::printf("\n%s, microseconds a handle (median; batched: the mean of one call for all):\n",
              title);
  std::puts(
      "  handle  count   create      map set access    unmap  release batched set access batched "
      "unmap");
  for (const size_t mib : {2, 8, 20, 32, 64, 128, 256, 1024}) {
    PrintMappingRow(mib * kMiB, CountFor(mib * kMiB), properties);
  }
  PrintMappingRow(kSmallestPage, CountFor(kSmallestPage, 4096), properties);
}

void PrintAllocationCosts() {
  std::puts("\nMicroseconds a block (median):\n       block cuMemAlloc cuMemFree  in turn");
  for (const size_t kib : {4, 1 << 10, 2 << 10, 20 << 10, 64 << 10, 256 << 10, 1 << 20, 4 << 20}) {
    const size_t size = kib << 10;
    std::vector<CUdeviceptr> blocks(CountFor(size));
    if (blocks.empty()) continue;
    const auto allocate = [&](size_t i) { CHECK(cuMemAlloc(&blocks[i], size)); };
    const auto free = [&](size_t i) { CHECK(cuMemFree(blocks[i])); };
    const double allocating = Median(blocks.size(), allocate);
    const double freeing = Median(blocks.size(), free);
    const double in_turn = Median(blocks.size(), [&](size_t i) {
      allocate(i);
      free(i);
    });
    std::printf("%8zu KiB %10.1f %9.1f %8.1f\n", kib, allocating, freeing, in_turn);
  }
}

void PrintSharingCosts(const CUmemAllocationProp& properties) {
  if (properties.requestedHandleTypes == CU_MEM_HANDLE_TYPE_NONE) return;
  Row row(kSmallestPage, kRounds, properties);
  std::array<int, kRounds> files{};
  std::array<Handle, kRounds> imported{};
  for (size_t i = 0; i < kRounds; ++i) row.Create(i);
  const double exporting = Median(kRounds, [&](size_t i) {
    CHECK(cuMemExportToShareableHandle(&files[i], row.handles[i], properties.requestedHandleTypes,
                                       0));
  });
  const double importing = Median(kRounds, [&](size_t i) {
    CHECK(cuMemImportFromShareableHandle(&imported[i], reinterpret_cast<void*>(intptr_t{files[i]}),
                                         properties.requestedHandleTypes));
  });
  for (size_t i = 0; i < kRounds; ++i) {
    close(files[i]);
    CHECK(cuMemRelease(imported[i]));
    row.Release(i);
  }
  std::printf("\nA page's descriptor: %.1f us to export, %.1f us to import\n", exporting,
              importing);
}

void PrintQueryCosts(CUcontext context, CUevent event) {
  CUstream stream = NewStream();
  const auto print = [](const char* name, const std::function<void()>& call) {
    constexpr int kCalls = 100;
    const double all = Median(kRounds, [&](size_t) {
      for (int i = 0; i < kCalls; ++i) call();
    });
    std::printf("%-34s %8.3f us\n", name, all / kCalls);
  };
  CUcontext current = nullptr;
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
  unsigned long long id = 0;
  CUdeviceptr block = 0;
  std::puts("\nOn an idle device:");
  print("cuCtxGetCurrent", [&] { CHECK(cuCtxGetCurrent(&current)); });
  print("cuStreamGetId", [&] { CHECK(cuStreamGetId(stream, &id)); });
  print("cuStreamIsCapturing", [&] { CHECK(cuStreamIsCapturing(stream, &status)); });
  print("cuThreadExchangeStreamCaptureMode",
        [&] { CHECK(cuThreadExchangeStreamCaptureMode(&mode)); });
  print("cuMemGetInfo", [] { FreeBytes(); });
  print("cuEventRecord", [&] { CHECK(cuEventRecord(event, stream)); });
  CHECK(cuCtxSynchronize());
  print("cuEventQuery", [&] { CHECK(cuEventQuery(event)); });
  print("cuCtxSynchronize", [] { CHECK(cuCtxSynchronize()); });
  print("cuCtxRecordEvent and its wait", [&] {
    CHECK(cuCtxRecordEvent(context, event));
    CHECK(cuEventSynchronize(event));
  });
  print("cuMemAllocAsync and its free", [&] {
    CHECK(cuMemAllocAsync(&block, kMiB, stream));
    CHECK(cuMemFreeAsync(block, stream));
  });
  CHECK(cuStreamSynchronize(stream));
  CHECK(cuStreamDestroy(stream));
}

// PyTorch creates 128 streams at its first use of a side stream.
void PrintFenceCosts(contract::Spinner& spinner, CUcontext context, CUevent fence) {
  std::puts("\ncuCtxRecordEvent, microseconds:\nstreams     idle one has work all have work");
  std::vector<CUstream> streams;
  for (const size_t count : {1, 8, 128}) {
    while (streams.size() < count) streams.push_back(NewStream());
    const auto after_work_on = [&](size_t busy) {
      return Median(
          kRounds, [&](size_t) { CHECK(cuCtxRecordEvent(context, fence)); },
          [&] {
            CHECK(cuCtxSynchronize());
            for (size_t i = 0; i < busy; ++i) {
              CHECK(spinner.Start(streams[i], std::chrono::microseconds(500)));
            }
          });
    };
    std::printf("%7zu %8.1f", count, after_work_on(0));
    std::printf(" %12.1f", after_work_on(1));
    std::printf(" %13.1f\n", after_work_on(count));
  }
  CHECK(cuCtxSynchronize());
  for (CUstream stream : streams) CHECK(cuStreamDestroy(stream));
}

// Each call is made while one stream is busy. Then a short kernel on another stream shows whether
// the call has tied that stream to the busy one.
void PrintStalls(contract::Spinner& spinner, CUcontext context, CUevent fence,
                 const CUmemAllocationProp& properties) {
  CUstream busy = NewStream();
  CUstream other = NewStream();
  const auto print = [&](const char* name, const std::function<void()>& work) {
    CHECK(spinner.Start(busy, kBusy));
    const double call = Microseconds(work);
    const double beside = Microseconds([&] {
      CHECK(spinner.Start(other, {}));
      CHECK(cuStreamSynchronize(other));
    });
    const double rest = Microseconds([&] { CHECK(cuStreamSynchronize(busy)); });
    const char* verdict = "neither waits nor delays";
    if (beside > kBusyMicroseconds / 2) verdict = "the other stream is delayed";
    if (call > kBusyMicroseconds / 2) verdict = "waits";
    if (call + beside + rest < kBusyMicroseconds / 2) verdict = "cannot tell: no kernel ran";
    std::printf("%-17s %10.1f us %10.1f us  %s\n", name, call, beside, verdict);
  };

  Row row(32 * kMiB, 1, properties);
  CUdeviceptr block = 0;
  std::printf("\nWhile an unrelated kernel runs for %.0f ms (the call; another stream's kernel):\n",
              kBusyMicroseconds / 1000);
  print("no call", [] {});
  print("cuMemCreate", [&] { row.Create(0); });
  print("cuMemMap", [&] { row.Map(0); });
  print("cuMemSetAccess", [&] { row.Grant(0); });
  print("cuMemUnmap", [&] { row.Unmap(0); });
  print("cuMemRelease", [&] { row.Release(0); });
  print("cuMemAlloc", [&] { CHECK(cuMemAlloc(&block, row.size)); });
  print("cuMemFree", [&] { CHECK(cuMemFree(block)); });
  print("cuMemGetInfo", [] { FreeBytes(); });
  print("cuCtxRecordEvent", [&] { CHECK(cuCtxRecordEvent(context, fence)); });
}

}  // namespace

int main() {
  CUcontext context = nullptr;
  CUevent fence = nullptr;
  std::array<char, 256> name = {};
  int version = 0;
  contract::Spinner spinner;
  CHECK(cuInit(0));
  CHECK(cuDevicePrimaryCtxRetain(&context, 0));
  CHECK(cuCtxSetCurrent(context));
  CHECK(cuEventCreate(&fence, CU_EVENT_DISABLE_TIMING));
  CHECK(cuDeviceGetName(name.data(), name.size(), 0));
  CHECK(cuDriverGetVersion(&version));
  CHECK(spinner.Load());
  CHECK(spinner.Start(nullptr, {}));  // The first launch loads the kernel.
  CHECK(cuCtxSynchronize());

  const CUmemAllocationProp arenas = ArenaProperties();
  std::printf("%s, driver for CUDA %d.%d. The arena's pages: RDMA %d, exportable %d\n", name.data(),
              version / 1000, version % 1000 / 10, arenas.allocFlags.gpuDirectRDMACapable,
              arenas.requestedHandleTypes);
  PrintMappingCosts("The arena's pages", arenas);
  PrintMappingCosts("Plain pages", kPlain);
  PrintAllocationCosts();
  PrintSharingCosts(arenas);
  PrintQueryCosts(context, fence);
  PrintStalls(spinner, context, fence, arenas);
  PrintFenceCosts(spinner, context, fence);
  return 0;
}
