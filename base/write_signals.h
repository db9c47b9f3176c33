#pragma once

#include <pthread.h>

#include <cerrno>
#include <csignal>

#include "absl/functional/function_ref.h"

namespace gpumem {

// Calls `write`, which makes one system call. A closed pipe or `ulimit -f` then only fails it: no
// signal ends the process or reaches its handlers. Leaves the call's errno.
inline ssize_t WriteWithoutSignals(absl::FunctionRef<ssize_t()> write) {
  sigset_t held;
  sigset_t callers_mask;
  sigset_t callers_pending;
  sigemptyset(&held);
  sigaddset(&held, SIGPIPE);
  sigaddset(&held, SIGXFSZ);
  pthread_sigmask(SIG_BLOCK, &held, &callers_mask);
  sigpending(&callers_pending);

  const ssize_t result = write();
  const int error = errno;
  const int raised = error == EPIPE ? SIGPIPE : SIGXFSZ;
  if (result < 0 && (error == EPIPE || error == EFBIG) &&
      sigismember(&callers_pending, raised) == 0) {
    sigemptyset(&held);
    sigaddset(&held, raised);
    const timespec no_wait{};
    sigtimedwait(&held, nullptr, &no_wait);
  }

  pthread_sigmask(SIG_SETMASK, &callers_mask, nullptr);
  errno = error;
  return result;
}

}  // namespace gpumem
