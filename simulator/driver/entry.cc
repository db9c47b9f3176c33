#include "simulator/driver/entry.h"

#include <pthread.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <cstdlib>
#include <mutex>
#include <new>
#include <optional>
#include <string_view>

#include "simulator/common/tables.h"
#include "simulator/common/text.h"
#include "simulator/machine/card.h"

namespace gpusim {
namespace {

constexpr auto kVirtualMemoryCalls = std::to_array<std::string_view>(
    {"cuMemAddressFree", "cuMemAddressReserve", "cuMemCreate", "cuMemExportToShareableHandle",
     "cuMemGetAccess", "cuMemGetAllocationGranularity", "cuMemGetAllocationPropertiesFromHandle",
     "cuMemImportFromShareableHandle", "cuMemMap", "cuMemRelease", "cuMemRetainAllocationHandle",
     "cuMemSetAccess", "cuMemUnmap"});

// The model is never destroyed, because programs call the driver from their exit handlers.
constinit std::atomic<Model*> the_model = nullptr;
constinit std::mutex model_mutex;
constinit bool is_forked_child = false;
constinit std::atomic<bool> has_shut_down = false;
constinit std::atomic<Interceptor> the_interceptor = nullptr;
thread_local bool is_inside_driver = false;

std::string_view WithoutSuffix(std::string_view symbol) {
  return symbol.substr(0, symbol.find('_'));
}

bool IsDriverFunction(std::string_view name) {
  return std::ranges::any_of(
      DriverAbis(), [&](const DriverAbi& abi) { return name == abi.name || name == abi.symbol; });
}

// As a faulty driver may.
[[noreturn]] void NeverReturn(std::string_view how) {
  if (how == "crash") raise(SIGSEGV);
  while (true) pause();
}

// What GPUSIM_FAIL makes `symbol` return, if it returns. Empty if the variable is malformed.
std::optional<CUresult> InjectedResult(std::string_view symbol) {
  CUresult result = CUDA_SUCCESS;
  for (const std::string_view rule : Split(Environment("GPUSIM_FAIL"), ',')) {
    const auto fields = Split(rule, ':');
    if (fields.size() != 2 || !IsDriverFunction(fields[0])) return std::nullopt;
    const bool applies = fields[0] == symbol || fields[0] == WithoutSuffix(symbol);
    if (fields[1] == "crash" || fields[1] == "hang") {
      if (applies) NeverReturn(fields[1]);
      continue;
    }
    const int code = ParseInt(fields[1]).value_or(0);
    if (code == 0 || FindErrorText(code) == nullptr) return std::nullopt;
    if (applies) result = static_cast<CUresult>(code);
  }
  return result;
}

bool IsNewerThanDriver(std::string_view symbol) {
  return std::ranges::any_of(DriverAbis(), [&](const DriverAbi& abi) {
    return abi.symbol == symbol && abi.version > ReportedDriverVersion();
  });
}

CUresult FailToStart(CUresult result, std::string_view reason) {
  Say(reason);
  return result;
}

void MarkForkedChild() {
  is_forked_child = true;
  Memory::CloseDeviceFile();
  Machine::Current()->CloseSharedFile();
}

CUresult Start() {
  Machine* machine = Machine::Current();
  if (machine == nullptr) {
    return FailToStart(CUDA_ERROR_NO_DEVICE,
                       "this libcuda.so.1 is a stand-in, and works only under `gpumem simulate`");
  }
  if (!InjectedResult("")) {
    return FailToStart(CUDA_ERROR_INVALID_VALUE,
                       "GPUSIM_FAIL must be a list of driver functions and their error codes, such "
                       "as cuMemSetAccess:801,cuMemCreate:2");
  }
  if (!DriverVersion()) {
    return FailToStart(CUDA_ERROR_INVALID_VALUE,
                       "GPUSIM_DRIVER_VERSION must be a number such as 12020, for CUDA 12.2");
  }
  if (Devices(*machine).count() == 0) return CUDA_ERROR_NO_DEVICE;
  if (!machine->Join()) {
    return FailToStart(CUDA_ERROR_OPERATING_SYSTEM, "too many processes use the simulated GPUs");
  }
  pthread_atfork(nullptr, nullptr, MarkForkedChild);
  if (Environment("GPUSIM_SHUT_DOWN") == "1") std::atexit([] { has_shut_down = true; });
  the_model = new Model(*machine);
  return CUDA_SUCCESS;
}

CUresult Catching(void (*body)(void*, Model*), void* closure, Model* model) {
  try {
    body(closure, model);
    return CUDA_SUCCESS;
  } catch (const Refusal& refusal) {
    return refusal.result;
  } catch (const std::bad_alloc&) {
    return CUDA_ERROR_OUT_OF_MEMORY;
  }
}

}  // namespace

CUresult Initialize() {
  if (is_forked_child) return CUDA_ERROR_NOT_INITIALIZED;
  static const CUresult result = Start();
  return result;
}

bool SupportsVirtualMemory() {
  const std::string_view disabled = Environment("GPUSIM_NO_VMM");
  return disabled.empty() || disabled == "0";
}

int ReportedDriverVersion() {
  static const int version = DriverVersion().value_or(CUDA_VERSION);
  return version;
}

int FailUnmodelled(const char* function) {
  AnnounceUnmodelled(function);
  return CUDA_ERROR_NOT_SUPPORTED;
}

void SetInterceptor(Interceptor interceptor) { the_interceptor = interceptor; }

EntryPoint::EntryPoint(const char* symbol)
    : symbol_(symbol), forced_result_(InjectedResult(symbol).value_or(CUDA_SUCCESS)) {
  Machine* machine = Machine::Current();
  if (machine != nullptr && !std::string_view(symbol).starts_with("gpusim")) {
    calls_ = &machine->CallCounter(WithoutSuffix(symbol));
  }
  // A real older driver would not export the symbol at all, which this library cannot imitate.
  if (IsNewerThanDriver(symbol) ||
      (!SupportsVirtualMemory() && std::ranges::count(kVirtualMemoryCalls, symbol) > 0)) {
    forced_result_ = CUDA_ERROR_NOT_SUPPORTED;
  }
}

CUresult EntryPoint::Run(bool needs_model, void (*body)(void*, Model*), void* closure) const {
  if (calls_ != nullptr) calls_->fetch_add(1, std::memory_order_relaxed);
  if (forced_result_ != CUDA_SUCCESS) return forced_result_;
  if (const Interceptor intercept = the_interceptor) {
    if (const CUresult result = intercept(symbol_); result != CUDA_SUCCESS) return result;
  }
  if (!needs_model) return Catching(body, closure, nullptr);

  // Checked before the lock, which a forked child may have inherited in the locked state.
  Model* model = the_model;
  if (model == nullptr || is_forked_child) return CUDA_ERROR_NOT_INITIALIZED;
  if (has_shut_down) return CUDA_ERROR_DEINITIALIZED;
  if (is_inside_driver) return CUDA_ERROR_NOT_PERMITTED;  // A host function must not call CUDA.
  const std::scoped_lock lock(model_mutex);
  is_inside_driver = true;
  const CUresult result = Catching(body, closure, model);
  is_inside_driver = false;
  return result;
}

}  // namespace gpusim
