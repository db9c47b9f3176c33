#pragma once

#include <vector>

#include "cli/doctor/check.h"

namespace gpumem::cli {

// Checks this process's GPUMEM_* variables, as the library reads them. Creates no file.
std::vector<Checked> CheckSettings();

}  // namespace gpumem::cli
