// Preloaded, it prints each grant of access: "grant", the address, and the devices.

#include <cuda.h>
#include <dlfcn.h>

#include <cstdio>
#include <span>

// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name)
[[gnu::visibility("default")]] CUresult cuMemSetAccess(CUdeviceptr address, size_t size,
                                                       const CUmemAccessDesc* grants,
                                                       size_t count) {
  std::printf("grant %llu", address);
  for (const CUmemAccessDesc& grant : std::span(grants, count)) {
    std::printf(" %d", grant.location.id);
  }
  std::printf("\n");
  std::fflush(stdout);
  const auto real = reinterpret_cast<decltype(cuMemSetAccess)*>(dlsym(RTLD_NEXT, "cuMemSetAccess"));
  return real(address, size, grants, count);
}
