// Every route to the driver's functions.

#include <cuda.h>
#include <cudaTypedefs.h>
#include <dlfcn.h>

#include <functional>
#include <string>

#include "tests/shim/cuda/programs/driver/support.h"

namespace scenarios {
namespace {

// A route to the driver's functions.
using Find = std::function<void*(const char* name, const char* exported_suffix, int version)>;

template <typename Function>
Function Get(const Find& find, const char* name, const char* suffix, int version) {
  void* function = find(name, suffix, version);
  CHECK(function != nullptr);
  return reinterpret_cast<Function>(function);
}

void AllocateEveryWay(CUstream default_stream, const Find& find) {
  UsePrimaryContext();
  CUdeviceptr block = 0;
  size_t pitch = 0;
  const auto free = Get<PFN_cuMemFree_v3020>(find, "cuMemFree", "_v2", 3020);
  OK(Get<PFN_cuMemAlloc_v3020>(find, "cuMemAlloc", "_v2", 3020)(&block, kMiB));
  ExpectUsable(block);
  OK(free(block));
  OK(Get<PFN_cuMemAllocPitch_v3020>(find, "cuMemAllocPitch", "_v2", 3020)(&block, &pitch, 100, 100,
                                                                          4));
  OK(free(block));

  const char* suffix = default_stream == CU_STREAM_PER_THREAD ? "_ptsz" : "";
  const auto free_async = Get<PFN_cuMemFreeAsync_v11020>(find, "cuMemFreeAsync", suffix, 11020);
  OK(Get<PFN_cuMemAllocAsync_v11020>(find, "cuMemAllocAsync", suffix, 11020)(&block, kMiB,
                                                                             nullptr));
  ExpectUsable(block, default_stream);
  OK(free_async(block, nullptr));
  CUmemoryPool pool = nullptr;
  OK(cuDeviceGetDefaultMemPool(&pool, 0));
  OK(Get<PFN_cuMemAllocFromPoolAsync_v11020>(find, "cuMemAllocFromPoolAsync", suffix, 11020)(
      &block, kMiB, pool, nullptr));
  OK(free_async(block, nullptr));
}

void* FindInDriver(const std::string& symbol) {
  return dlsym(dlopen("libcuda.so.1", RTLD_NOW), symbol.c_str());
}

void ByDirectLinking() {
  AllocateEveryWay(CU_STREAM_LEGACY, [](std::string_view name, const char*, int) {
    if (name == "cuMemAlloc") return reinterpret_cast<void*>(cuMemAlloc);
    if (name == "cuMemAllocPitch") return reinterpret_cast<void*>(cuMemAllocPitch);
    if (name == "cuMemFree") return reinterpret_cast<void*>(cuMemFree);
    if (name == "cuMemAllocAsync") return reinterpret_cast<void*>(cuMemAllocAsync);
    if (name == "cuMemFreeAsync") return reinterpret_cast<void*>(cuMemFreeAsync);
    return reinterpret_cast<void*>(cuMemAllocFromPoolAsync);
  });
}

template <bool kPerThread>
void ByDlsym() {
  AllocateEveryWay(kPerThread ? CU_STREAM_PER_THREAD : CU_STREAM_LEGACY,
                   [](const char* name, const char* suffix, int) {
                     return FindInDriver(std::string(name) + suffix);
                   });
}

// A `kVersion` of 0 asks for each function's own version, as NVIDIA's runtime does.
template <int kVersion, cuuint64_t kFlags>
void ByGetProcAddress() {
  auto resolve = reinterpret_cast<PFN_cuGetProcAddress_v12000>(FindInDriver("cuGetProcAddress_v2"));
  void* again = nullptr;
  OK(resolve("cuGetProcAddress", &again, 12000, 0, nullptr));
  resolve = reinterpret_cast<PFN_cuGetProcAddress_v12000>(again);
  const bool per_thread = kFlags == CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM;
  AllocateEveryWay(
      per_thread ? CU_STREAM_PER_THREAD : CU_STREAM_LEGACY,
      [&](const char* name, const char*, int version) {
        void* function = nullptr;
        OK(resolve(name, &function, kVersion == 0 ? version : kVersion, kFlags, nullptr));
        return function;
      });
}

void ByTheOldGetProcAddress() {
  void* old = nullptr;
  OK(cuGetProcAddress("cuGetProcAddress", &old, 11030, 0, nullptr));
  AllocateEveryWay(CU_STREAM_LEGACY, [&](const char* name, const char*, int version) {
    void* function = nullptr;
    OK(reinterpret_cast<PFN_cuGetProcAddress_v11030>(old)(name, &function, version, 0));
    return function;
  });
}

bool IsTheDrivers(void* function) {
  Dl_info info{};
  return dladdr(function, &info) != 0 &&
         std::string_view(info.dli_fname).find("libcuda.so") != std::string_view::npos;
}

void OtherLookupsAreLeftAlone() {
  UsePrimaryContext();
  void* function = nullptr;
  OK(cuGetProcAddress("cuMemAlloc", &function, 2000, 0, nullptr));  // The 32-bit one.
  CHECK(IsTheDrivers(function));
  CHECK(IsTheDrivers(FindInDriver("cuMemAlloc")));
  CHECK(IsTheDrivers(FindInDriver("cuGetExportTable")));
  OK(cuGetProcAddress("cuMemAllocNothing", &function, 12000, 0, nullptr));
  CHECK(function == nullptr);
  GIVES(CUDA_ERROR_INVALID_VALUE, cuGetProcAddress("cuMemAlloc", &function, 99000, 0, nullptr));
  CUdeviceptr block = 0;
  OK(cuMemAlloc(&block, 1));
}

constexpr cuuint64_t kLegacy = CU_GET_PROC_ADDRESS_LEGACY_STREAM;
constexpr cuuint64_t kPerThread = CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM;

const Group kRoutes = {
    {"by_direct_linking", ByDirectLinking},
    {"by_dlsym", ByDlsym<false>},
    {"by_dlsym_per_thread", ByDlsym<true>},
    {"by_get_proc_address", ByGetProcAddress<0, 0>},
    {"by_get_proc_address_with_the_toolkits_version", ByGetProcAddress<13000, kLegacy>},
    {"by_get_proc_address_per_thread", ByGetProcAddress<0, kPerThread>},
    {"by_the_old_get_proc_address", ByTheOldGetProcAddress},
    {"other_lookups_are_left_alone", OtherLookupsAreLeftAlone}};

}  // namespace
}  // namespace scenarios
