// Preloaded, it supplies the ways of beginning a capture that the simulator lacks. Each begins an
// ordinary capture, which a fence spoils just as it would theirs.

#include <cuda.h>
#include <dlfcn.h>

namespace {

// The driver's own, so that gpumem sees only the call that is under test.
template <typename... Arguments>
CUresult CallDriver(const char* symbol, Arguments... arguments) {
  using Dlsym = void* (*)(void*, const char*);
  const auto find = reinterpret_cast<Dlsym>(dlvsym(RTLD_NEXT, "dlsym", "GLIBC_2.2.5"));
  return reinterpret_cast<CUresult (*)(Arguments...)>(
      find(dlopen("libcuda.so.1", RTLD_LAZY), symbol))(arguments...);
}

}  // namespace

#undef cuStreamBeginRecaptureToGraph
#undef cuStreamBeginCaptureToCig
#undef cuStreamEndCaptureToCig

// Named by assembler labels, since cuda.h may declare them with types of its own.
#define DEFINE_CAPTURES(Twin, suffix)                                                            \
  [[gnu::visibility("default")]] CUresult Recapture##Twin(                                       \
      CUstream, CUstreamCaptureMode) __asm__("cuStreamBeginRecaptureToGraph" suffix);            \
  CUresult Recapture##Twin(CUstream stream, CUstreamCaptureMode mode) {                          \
    return CallDriver("cuStreamBeginCapture_v2" suffix, stream, mode);                           \
  }                                                                                              \
  [[gnu::visibility("default")]] CUresult BeginCig##Twin(CUstream) __asm__(                      \
      "cuStreamBeginCaptureToCig" suffix);                                                       \
  CUresult BeginCig##Twin(CUstream stream) {                                                     \
    return CallDriver("cuStreamBeginCapture_v2" suffix, stream, CU_STREAM_CAPTURE_MODE_RELAXED); \
  }                                                                                              \
  [[gnu::visibility("default")]] CUresult EndCig##Twin(CUstream) __asm__(                        \
      "cuStreamEndCaptureToCig" suffix);                                                         \
  CUresult EndCig##Twin(CUstream stream) {                                                       \
    CUgraph graph = nullptr;                                                                     \
    return CallDriver("cuStreamEndCapture" suffix, stream, &graph);                              \
  }

DEFINE_CAPTURES(Legacy, "")          // NOLINT(misc-use-internal-linkage)
DEFINE_CAPTURES(PerThread, "_ptsz")  // NOLINT(misc-use-internal-linkage)
