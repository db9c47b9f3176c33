#pragma once

#include <string>
#include <string_view>

namespace gpumem {

// Which process of which job this is.
struct ProcessIdentity {
  std::string host;
  int pid = 0;
  int rank = 0;         // 0 when no launcher set one.
  bool ranked = false;  // Whether a launcher set one.
  std::string job;      // The scheduler's or launcher's job id; empty if there is none.
  std::string launch;   // The same in all the processes of one run of a job, on one host.

  // Reads the variables of torchrun, Slurm, Open MPI and MPICH.
  static ProcessIdentity Current();
};

inline constexpr const char* kOutputRootVariable = "LIBGPUMEM_OUTPUT_ROOT";

// The file that a user's path names for this process: %r, %p, %h and %j become the rank, process
// id, host and job id, %% a percent sign, and a leading ~/ the folder in HOME. A folder, or a path
// that ends in a slash, gets a file of the process's own with the given `extension`.
//
// A launcher that hides the user's files from the job names the way to them in kOutputRootVariable,
// and the path then leads through that folder.
std::string ExpandOutputPath(std::string_view pattern, const ProcessIdentity& process,
                             std::string_view extension);

}  // namespace gpumem
