// Runs the user's command so that, seen from outside, gpumem is as good as not there.

#pragma once

#include <string>
#include <vector>

namespace gpumem::cli {

struct Outcome {
  bool succeeded() const { return status == 0 && signal == 0; }

  int status = 0;
  int signal = 0;  // If one killed it.
  bool started = true;
};

// These change how this process writes, and leave a command that it runs as it would have been.
//
// Nothing that it creates is world-writable, whatever the umask.
void DenyWorldWrites();
// `signal`, which is SIGPIPE or SIGXFSZ, only fails the write that raises it.
void SurviveWriteSignal(int signal);

// Runs `command`, found on PATH, with this process's environment and descriptors, and until it
// ends forwards the signals that it did not get itself. Says why if it cannot be started. Signals
// stay blocked afterwards, so that a late one cannot interrupt the caller's cleaning up.
Outcome RunToEnd(const std::vector<std::string>& command);

// Ends this process in the same way.
[[noreturn]] void ExitLike(const Outcome& outcome);

}  // namespace gpumem::cli
