#include "cli/kernel.h"

#include <array>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "cli/find_python.h"
#include "cli/installation.h"
#include "policies/settings.h"

namespace gpumem {
extern const char kInstallKernelScript[];  // NOLINT(modernize-avoid-c-arrays)
}  // namespace gpumem

namespace gpumem::cli {

absl::Status InstallKernel(const KernelRequest& request, const Job& job) {
  std::vector<std::string> settings;
  for (const auto& [variable, value] : job.settings) {
    settings.push_back(absl::StrCat(variable, "=", value));
    const std::array<const char*, 2> alone = {settings.back().c_str(), nullptr};
    if (absl::Status status = ParseSettings(alone.data()).status(); !status.ok()) return status;
  }
  const absl::StatusOr<std::string> library = FindLibrary();
  if (!library.ok()) return library.status();
  const absl::StatusOr<std::string> python = FindPython(request.python);
  if (!python.ok()) return python.status();

  std::vector<std::string> arguments = {*library,       IsPreloadable(*library) ? "1" : "",
                                        request.name,   request.display_name,
                                        request.prefix, request.sys_prefix ? "1" : ""};
  arguments.insert(arguments.end(), settings.begin(), settings.end());
  return BecomePython(*python, kInstallKernelScript, std::move(arguments));
}

}  // namespace gpumem::cli
