// `gpumem kernel install`: a Jupyter kernel that runs under the library.

#pragma once

#include <string>

#include "absl/status/status.h"
#include "cli/run.h"

namespace gpumem::cli {

struct KernelRequest {
  std::string python;  // Empty for the one on PATH.
  std::string name = "gpumem";
  std::string display_name;
  std::string prefix;  // With neither of these, the kernel is the user's.
  bool sys_prefix = false;
};

// Hands this process over to the kernel's Python, which knows Jupyter's folders. Of `job`, only the
// settings count. Returns only the reason for a failure.
absl::Status InstallKernel(const KernelRequest& request, const Job& job);

}  // namespace gpumem::cli
