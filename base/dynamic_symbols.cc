#include "base/dynamic_symbols.h"

#include <dlfcn.h>

#include <atomic>

namespace gpumem {
namespace {

// Every glibc has this version: in libdl, or from 2.34 in libc. Trying a newer one first would
// allocate an error message where it is missing, perhaps from a malloc that called dlsym.
constexpr const char* kVersion = "GLIBC_2.2.5";

void* FindGlibcsDlsym() {
  // This passes over other interposers, but for one that has given its dlsym glibc's version.
  void* const next = dlvsym(RTLD_NEXT, "dlsym", kVersion);
  const void* const in_glibc = reinterpret_cast<void*>(dlvsym);
  Dl_info file{};
  if (InSameLibrary(next, in_glibc) || dladdr(in_glibc, &file) == 0) return next;
  void* const glibc = dlopen(file.dli_fname, RTLD_LAZY | RTLD_NOLOAD);
  return glibc == nullptr ? next : dlvsym(glibc, "dlsym", kVersion);
}

}  // namespace

DlsymFunction RealDlsym() {
  static constinit std::atomic<void*> found = nullptr;
  void* function = found.load(std::memory_order_relaxed);
  if (function == nullptr) {
    function = FindGlibcsDlsym();
    found.store(function, std::memory_order_relaxed);
  }
  return reinterpret_cast<DlsymFunction>(function);
}

DlsymFunction NextDlsym() {
  static constinit std::atomic<void*> found = nullptr;
  void* function = found.load(std::memory_order_relaxed);
  if (function == nullptr) {
    function = RealDlsym()(RTLD_NEXT, "dlsym");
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
