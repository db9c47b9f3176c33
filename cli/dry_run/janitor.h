#pragma once

#include <sys/types.h>

#include <functional>
#include <memory>

#include "absl/status/statusor.h"

namespace gpumem::cli {

// A process that tidies up after this one, even if this one is killed. It keeps the rights, and the
// view of the files, that this one had when it was hired.
class Janitor {
 public:
  // This process has one thread.
  static absl::StatusOr<std::unique_ptr<Janitor>> Hire(const std::function<void()>& chore);

  Janitor(const Janitor&) = delete;
  Janitor& operator=(const Janitor&) = delete;
  ~Janitor();  // Has the chore done, and waits for it.

 private:
  Janitor(pid_t process, int leash) : process_(process), leash_(leash) {}

  pid_t process_;
  int leash_;  // It starts when this closes.
};

}  // namespace gpumem::cli
