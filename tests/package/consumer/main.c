/* Allocates 3 MiB through a driver that it finds at run time, as CUDA's runtime does. Prints its
 * glibc's version and the live bytes that gpumem counts, or -1 without the library. */

#include <dlfcn.h>
#include <gnu/libc-version.h>
#include <gpumem.h>
#include <stdio.h>

int main(void) {
  void* driver = dlopen("libcuda.so.1", RTLD_NOW);
  if (driver == NULL) return 1;
  int (*init)(unsigned) = dlsym(driver, "cuInit");
  int (*retain)(void**, int) = dlsym(driver, "cuDevicePrimaryCtxRetain");
  int (*set_current)(void*) = dlsym(driver, "cuCtxSetCurrent");
  int (*allocate)(uint64_t*, size_t) = dlsym(driver, "cuMemAlloc_v2");

  void* context = NULL;
  uint64_t block = 0;
  if (init(0) || retain(&context, 0) || set_current(context) || allocate(&block, 3 << 20)) return 2;

  struct gpumem_device_stats stats = {.live_bytes = -1};
  if (gpumem_stats) gpumem_stats(&stats, 1);
  printf("{\"glibc\": \"%s\", \"live_bytes\": %ld}\n", gnu_get_libc_version(), stats.live_bytes);
  return 0;
}
