// `gpumem report`.

#pragma once

#include <optional>
#include <string>
#include <vector>

#include "cli/gate.h"

namespace gpumem::cli {

struct ReportRequest {
  std::vector<std::string> paths;
  std::optional<std::string> html;
  std::optional<std::string> run;  // As typed.
  bool json = false;
};

// Prints the summary, and returns the exit status.
int RunReport(const ReportRequest& request, const Gate& gate);

}  // namespace gpumem::cli
