// A mutex with Abseil's lock annotations. absl::Mutex itself is avoided: it keeps per-thread state
// and process-wide tables, which a library that lives through other programs' forks cannot repair.

#pragma once

#include <atomic>
#include <mutex>

#include "absl/base/thread_annotations.h"

namespace gpumem {

// Every allocation takes several locks, so an uncontended one costs one atomic exchange and no
// call. Unlocking is a plain store. It can miss a thread that is just going to sleep, which
// therefore looks again after a millisecond, and less often the longer it has waited.
class ABSL_LOCKABLE Mutex {
 public:
  void lock() ABSL_EXCLUSIVE_LOCK_FUNCTION() {
    if (held_.exchange(1, std::memory_order_acquire) != 0) LockContended();
  }
  bool try_lock() ABSL_EXCLUSIVE_TRYLOCK_FUNCTION(true) {
    return held_.exchange(1, std::memory_order_acquire) == 0;
  }
  void unlock() ABSL_UNLOCK_FUNCTION() {
    if (wanted_.load(std::memory_order_relaxed)) {
      UnlockContended();
    } else {
      held_.store(0, std::memory_order_release);
    }
  }

 private:
  [[gnu::cold]] void LockContended();
  [[gnu::cold]] void UnlockContended();

  std::atomic<int> held_ = 0;
  std::atomic<bool> wanted_ = false;  // Whether a thread may be asleep.
};

class ABSL_SCOPED_LOCKABLE MutexLock {
 public:
  explicit MutexLock(Mutex& mutex) ABSL_EXCLUSIVE_LOCK_FUNCTION(mutex) : mutex_(mutex) {
    mutex_.lock();
  }
  ~MutexLock() ABSL_UNLOCK_FUNCTION() { mutex_.unlock(); }
  MutexLock(const MutexLock&) = delete;
  MutexLock& operator=(const MutexLock&) = delete;

 private:
  Mutex& mutex_;
};

// Calls `function` with the held `mutex` released. Whatever it guards may change meanwhile.
template <typename Function>
auto Unlocked(Mutex& mutex, Function function)
    ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) ABSL_NO_THREAD_SAFETY_ANALYSIS {
  mutex.unlock();
  struct Relock {
    Mutex& mutex;
    ~Relock() ABSL_NO_THREAD_SAFETY_ANALYSIS { mutex.lock(); }
  } relock{mutex};
  return function();
}

}  // namespace gpumem
