// Another preloaded library that stands between a program and the driver, as a cluster's GPU quota
// does. It counts the lookups that it sees. QUOTA_ROUTE names the route by which it also refuses
// any cuMemAlloc of more than 64 MiB:
//   dlsym     its dlsym hands out the wrapper
//   resolver  its dlsym hands out a cuGetProcAddress, which hands out the wrapper
//   export    its dlsym hands out the address of an export; only with EXPORTS_WRAPPER
// With EXPORTS_WRAPPER, a program that links to the driver reaches the wrapper in any case.

#include <cuda.h>
#include <dlfcn.h>

#include <cstdlib>
#include <string_view>

#define EXPORT extern "C" __attribute__((visibility("default")))

namespace {

using Dlsym = void* (*)(void*, const char*);

constexpr size_t kQuota = size_t{64} << 20;
int probes_seen = 0;
int driver_lookups_seen = 0;

Dlsym GlibcsDlsym() { return reinterpret_cast<Dlsym>(dlvsym(RTLD_NEXT, "dlsym", "GLIBC_2.2.5")); }

template <typename Function>
Function* InDriver(const char* symbol) {
  return reinterpret_cast<Function*>(GlibcsDlsym()(dlopen("libcuda.so.1", RTLD_LAZY), symbol));
}

bool RouteIs(std::string_view route) {
  const char* chosen = std::getenv("QUOTA_ROUTE");
  return chosen != nullptr && route == chosen;
}

CUresult AllocateWithinQuota(CUdeviceptr* address, size_t size) {
  if (size > kQuota) return CUDA_ERROR_OUT_OF_MEMORY;
  return InDriver<decltype(cuMemAlloc)>("cuMemAlloc_v2")(address, size);
}

void* AllocationWrapper() {
#ifdef EXPORTS_WRAPPER
  if (RouteIs("export")) return reinterpret_cast<void*>(cuMemAlloc);
#endif
  return reinterpret_cast<void*>(AllocateWithinQuota);
}

CUresult Resolve(const char* name, void** function, int version, cuuint64_t flags,
                 CUdriverProcAddressQueryResult* status) {
  const CUresult result = InDriver<decltype(cuGetProcAddress)>("cuGetProcAddress_v2")(
      name, function, version, flags, status);
  const std::string_view wanted = name;
  if (wanted == "cuGetProcAddress" && version >= 12000)
    *function = reinterpret_cast<void*>(Resolve);
  if (wanted == "cuMemAlloc") *function = AllocationWrapper();
  return result;
}

}  // namespace

// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name)
EXPORT void* dlsym(void* handle, const char* symbol) noexcept {
  const std::string_view wanted = symbol;
  if (wanted == "getpagesize") ++probes_seen;
  if (wanted == "cuMemAlloc_v2") ++driver_lookups_seen;
  const bool wraps_by_name = RouteIs("dlsym") || RouteIs("export");
  if (wanted == "cuMemAlloc_v2" && wraps_by_name) return AllocationWrapper();
  if (wanted == "cuGetProcAddress_v2" && (wraps_by_name || RouteIs("resolver"))) {
    return reinterpret_cast<void*>(Resolve);
  }
  return GlibcsDlsym()(handle, symbol);
}

EXPORT int ProbesSeen() { return probes_seen; }
EXPORT int DriverLookupsSeen() { return driver_lookups_seen; }

#ifdef EXPORTS_WRAPPER
// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name)
EXPORT CUresult cuMemAlloc(CUdeviceptr* address, size_t size) {
  return AllocateWithinQuota(address, size);
}
#endif
