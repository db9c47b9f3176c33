// Forks while other threads are inside the library.

#include <dlfcn.h>
#include <pthread.h>

#include <mutex>

#include "tests/process/programs/borrower.h"
#include "tests/process/programs/process.h"

namespace scenarios {
namespace {

void ForkOften(int times, void (*in_child)()) {
  for (int i = 0; i < times; ++i) {
    const pid_t child = fork();
    if (child == 0) {
      in_child();
      _exit(0);
    }
    ExpectCleanExit(child);
  }
}

// As a data loader's worker does when it imports a module.
void AChildCanLoadALibrary() {
  UsePrimaryContext();
  const BusyThreads busy(2, [](CUstream) { OK(cuMemFree(Allocate(kMiB))); });
  ForkOften(50, [] { CHECK(dlopen("libresolv.so.2", RTLD_NOW) != nullptr); });
}

// A pool of the program's keeps itself whole across forks, and allocates under its lock.
void TheProgramsForkHandlerWaitsForAnAllocatingThread() {
  static std::mutex pool;
  CHECK(pthread_atfork([] { pool.lock(); }, [] { pool.unlock(); }, [] { pool.unlock(); }) == 0);
  const Borrower borrower;
  UsePrimaryContext();
  const BusyThreads busy(1, [&](CUstream stream) {
    {
      const std::scoped_lock lock(pool);
      TakeAStep(stream);
      borrower.Borrow();
    }
    usleep(100);
  });
  ForkOften(20, [] {});
}

void AChildsCallsFailAndItsThreadsEnd() {
  static CUdeviceptr block = 0;
  const Borrower borrower;
  UsePrimaryContext();
  block = Allocate(kMiB);
  const BusyThreads sharing(1, [&](CUstream) { borrower.Visit(block); });
  const BusyThreads busy(2, [](CUstream stream) { TakeAStep(stream); });
  std::thread([] {
    UsePrimaryContext();
    TakeAStep(nullptr);
    for (int i = 0; i < 10; ++i) {
      const pid_t child = fork();
      if (child == 0) {
        CHECK(cuMemFree(block) != CUDA_SUCCESS && gpumem_steps() == 0);
        ForkOften(1, gpumem_release);
        return;  // The child's only thread, so its destructors and then the exit handlers run.
      }
      ExpectCleanExit(child);
    }
  }).join();
  ExpectUsable(block);
}

const Group kForks = {
    {"a_child_can_load_a_library", AChildCanLoadALibrary},
    {"the_programs_fork_handler_waits_for_an_allocating_thread",
     TheProgramsForkHandlerWaitsForAnAllocatingThread},
    {"a_childs_calls_fail_and_its_threads_end", AChildsCallsFailAndItsThreadsEnd}};

}  // namespace
}  // namespace scenarios
