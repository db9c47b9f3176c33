#include "base/dynamic_symbols.h"

#include <dlfcn.h>

#include <atomic>

namespace gpumem {

DlsymFunction RealDlsym() {
  static constinit std::atomic<void*> found = nullptr;
  void* function = found.load(std::memory_order_relaxed);
  if (function == nullptr) {
    // Every glibc has this version: in libdl, or from 2.34 in libc. Trying a newer one first would
    // allocate an error message where it is missing, perhaps from a malloc that called dlsym.
    function = dlvsym(RTLD_NEXT, "dlsym", "GLIBC_2.2.5");
    found.store(function, std::memory_order_relaxed);
  }
  return reinterpret_cast<DlsymFunction>(function);
}

DlsymFunction NextDlsym() {
  static constinit std::atomic<void*> found = nullptr;
  void* function = found.load(std::memory_order_relaxed);
  if (function == nullptr) {
    // dlvsym passes over an interposer, unless that has given its dlsym glibc's version.
    function = reinterpret_cast<void*>(RealDlsym());
    if (InSameLibrary(function, reinterpret_cast<void*>(dlvsym))) {
      function = RealDlsym()(RTLD_NEXT, "dlsym");
    }
    found.store(function, std::memory_order_relaxed);
  }
  return reinterpret_cast<DlsymFunction>(function);
}

bool InSameLibrary(const void* a, const void* b) {
  Dl_info first{};
  Dl_info second{};
  return dladdr(a, &first) != 0 && dladdr(b, &second) != 0 && first.dli_fbase == second.dli_fbase;
}

}  // namespace gpumem
