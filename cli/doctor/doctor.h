// `gpumem doctor`: whether this machine's driver and frameworks are what the library assumes.

#pragma once

#include <string>

namespace gpumem::cli {

struct DoctorRequest {
  std::string python;  // Empty for the one on PATH.
  int timeout_seconds = 60;
  bool json = false;
};

// Prints each result as it comes, and gives the exit status.
int RunDoctor(const DoctorRequest& request);

}  // namespace gpumem::cli
