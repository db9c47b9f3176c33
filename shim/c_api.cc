#include <algorithm>
#include <string>

#include "include/gpumem.h"
#include "policies/settings.h"
#include "runtime/runtime.h"
#include "shim/python/interpreter.h"

using gpumem::Monitor;
using gpumem::Runtime;

namespace {

Monitor::Stats CurrentStats() {
  Runtime* runtime = Runtime::IfStarted();
  return runtime ? runtime->monitor().GetStats() : Monitor::Stats();
}

}  // namespace

int gpumem_is_active() { return Runtime::IfStarted() || !gpumem::IsSwitchedOff() ? 1 : 0; }

void gpumem_step() {
  Runtime* runtime = Runtime::IfStarted();
  if (runtime && runtime->monitor().OnExplicitStep() == Monitor::Next::kStop) {
    gpumem::python::EndProcess();
  }
}

void gpumem_release() {
  if (Runtime* runtime = Runtime::IfStarted()) runtime->steward().ReleaseIdle();
}

size_t gpumem_explain(char* text, size_t capacity) {
  Runtime* runtime = Runtime::IfStarted();
  const std::string whole = runtime ? runtime->explainer().Explain() : "";
  if (text != nullptr && capacity > 0) text[whole.copy(text, capacity - 1)] = '\0';
  return whole.size();
}

int64_t gpumem_steps() { return CurrentStats().steps; }

int gpumem_stats(gpumem_device_stats* devices, int capacity) {
  const Monitor::Stats stats = CurrentStats();
  const auto count = static_cast<int>(stats.devices.size());
  for (int i = 0; devices != nullptr && i < std::min(count, capacity); ++i) {
    const Monitor::DeviceStats& on = stats.devices[i];
    devices[i] = {on.device, on.live.count(), on.peak_live.count(), on.held.count(),
                  on.peak_held.count()};
  }
  return count;
}
