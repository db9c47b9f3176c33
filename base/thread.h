#pragma once

#include <pthread.h>

#include <csignal>

#include "absl/status/statusor.h"

namespace gpumem {

// Starts a thread that receives none of the program's signals. `name` has at most 15 characters.
inline absl::StatusOr<pthread_t> StartThread(const char* name, void* (*run)(void*),
                                             void* argument) {
  // A thread inherits its creator's mask.
  sigset_t all;
  sigset_t callers;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &callers);
  pthread_t thread{};
  const int error = pthread_create(&thread, nullptr, run, argument);
  pthread_sigmask(SIG_SETMASK, &callers, nullptr);
  if (error != 0) return absl::ErrnoToStatus(error, "cannot start a thread");
  pthread_setname_np(thread, name);  // Harmless if it has ended, since it is still joinable.
  return thread;
}

}  // namespace gpumem
