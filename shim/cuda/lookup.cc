// Hands out the hooks to programs that look the driver's functions up at run time, as NVIDIA's
// runtime and libraries do. A hook replaces only the very function that it forwards to.

#include <dlfcn.h>

#include <algorithm>
#include <array>
#include <string_view>

#include "base/dynamic_symbols.h"
#include "driver/cuda_api.h"
#include "policies/settings.h"
#include "shim/cuda/hooks.h"
#include "shim/xla/plugin.h"

namespace gpumem::hooks {
namespace {

enum class DefaultStream { kNone, kLegacy, kPerThread };

struct Hook {
  std::string_view symbol;
  std::string_view name;
  int version;
  DefaultStream stream;
  void* (*address)();  // A cast is not a constant, and the table must need no constructor.
};

template <auto kFunction>
void* AddressOf() {
  return reinterpret_cast<void*>(kFunction);
}

#define GPUMEM_DESCRIBE(function, symbol, name, version, stream, parameters) \
  Hook{symbol, name, version, DefaultStream::stream, AddressOf<function>},
constexpr std::array kHooks = {GPUMEM_CUDA_HOOKS(GPUMEM_DESCRIBE)};
#undef GPUMEM_DESCRIBE

// The resolver decides which ABI a version means. Asking it for each of ours, and comparing
// answers, stays right when a later driver adds one.
void Substitute(const char* name, void** function, int version, cuuint64_t flags) {
  if (*function == nullptr || IsSwitchedOff()) return;
  const bool per_thread = (flags & CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM) != 0;
  void* const real = *function;
  for (const Hook& hook : kHooks) {  // A name's later versions come later, and win.
    // A request for a twin that is newer than `version` may be answered with either of the pair.
    const bool is_twin = hook.stream == DefaultStream::kPerThread;
    if (hook.name != name || (is_twin ? !per_thread : hook.version > version)) continue;
    void* same_abi = nullptr;
    Cuda().GetProcAddressV1(name, &same_abi, hook.version, is_twin ? flags : 0);
    if (same_abi == real) *function = hook.address();
  }
}

// Returned in two registers, to dlsym.S.
struct Lookup {
  void* answer;
  DlsymFunction jump_to;  // If not null, the lookup is this function's, and `answer` is ignored.
};

bool InSameLibrary(const void* a, const void* b) {
  Dl_info first{};
  Dl_info second{};
  return dladdr(a, &first) != 0 && dladdr(b, &second) != 0 && first.dli_fbase == second.dli_fbase;
}

void* DriversOwn(const char* symbol) {
  void* driver = dlopen(kDriverLibrary, RTLD_LAZY | RTLD_NOLOAD);
  return driver == nullptr ? nullptr : RealDlsym()(driver, symbol);
}

}  // namespace

CUresult GetProcAddress(const char* name, void** function, int version, cuuint64_t flags,
                        CUdriverProcAddressQueryResult* status) {
  const CUresult result = Cuda().GetProcAddress(name, function, version, flags, status);
  if (result == CUDA_SUCCESS) Substitute(name, function, version, flags);
  return result;
}

CUresult GetProcAddressV1(const char* name, void** function, int version, cuuint64_t flags) {
  const CUresult result = Cuda().GetProcAddressV1(name, function, version, flags);
  if (result == CUDA_SUCCESS) Substitute(name, function, version, flags);
  return result;
}

// Runs for every dlsym of every process, even from within another preloaded malloc, so for other
// names it only compares strings.
extern "C" Lookup GpumemRouteDlsym(void* handle, const char* symbol, const void* caller) {
  const Lookup unchanged{nullptr, RealDlsym()};
  if (handle == RTLD_NEXT) return unchanged;
  if (symbol == xla::kPluginEntry && handle != RTLD_DEFAULT && !IsSwitchedOff()) {
    void* const entry = RealDlsym()(handle, symbol);
    return entry == nullptr ? unchanged : Lookup{xla::WrapPluginEntry(entry), nullptr};
  }
  if (symbol[0] != 'c' || symbol[1] != 'u') return unchanged;
  const auto* hook = std::ranges::find(kHooks, std::string_view(symbol), &Hook::symbol);
  if (hook == kHooks.end()) return unchanged;

  void* const real = DriversOwn(symbol);
  void* const found = RealDlsym()(handle, symbol);
  // Our export must not make a probe for the driver succeed where there is none.
  if (found == hook->address() && real == nullptr) return {RealDlsym()(RTLD_NEXT, symbol), nullptr};
  // WSL's driver looks itself up, and would recurse.
  if (found == nullptr || found != real || InSameLibrary(caller, real) || IsSwitchedOff()) {
    return unchanged;
  }
  return {hook->address(), nullptr};
}

}  // namespace gpumem::hooks
