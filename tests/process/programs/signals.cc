// Signal handlers that interrupt the library. The processor's single-step mode puts them at evenly
// spread instructions, so that what they find does not depend on luck.

#include <link.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <ucontext.h>

#include <csignal>
#include <span>

#include "tests/process/programs/borrower.h"
#include "tests/process/programs/process.h"

namespace scenarios {
namespace {

// The library's own instructions. Elsewhere a handler may meet the locks of malloc or the driver,
// with or without the library.
struct Code {
  uintptr_t begin = 0;
  uintptr_t end = 0;

  bool WasInterrupted(const void* context) const {
    const greg_t next = static_cast<const ucontext_t*>(context)->uc_mcontext.gregs[REG_RIP];
    return Has(reinterpret_cast<void*>(next));
  }

  bool Has(const void* address) const {
    return reinterpret_cast<uintptr_t>(address) - begin < end - begin;
  }

  void SetExecutable(bool executable) const {
    const uintptr_t page = begin - begin % getpagesize();
    const int access = executable ? PROT_READ | PROT_EXEC : PROT_READ;
    CHECK(mprotect(reinterpret_cast<void*>(page), end - page, access) == 0);
  }
};

Code library;

void Handle(int signal, void (*handler)(int, siginfo_t*, void*)) {
  dl_iterate_phdr(
      [](dl_phdr_info* object, size_t, void*) {
        for (const ElfW(Phdr) & part : std::span(object->dlpi_phdr, object->dlpi_phnum)) {
          const uintptr_t begin = object->dlpi_addr + part.p_vaddr;
          if (part.p_type == PT_LOAD &&
              reinterpret_cast<uintptr_t>(&gpumem_step) - begin < part.p_memsz) {
            library = {begin, begin + part.p_memsz};
          }
        }
        return 0;
      },
      nullptr);
  struct sigaction how{};
  how.sa_sigaction = handler;
  how.sa_flags = SA_SIGINFO;  // Without SA_RESTART.
  CHECK(library.begin != 0 && sigaction(signal, &how, nullptr) == 0);
}

// Single steps are slow, so only the library takes them: while other code runs, the library's is
// not executable, and the fault at its next instruction turns them on again.
void SetStepping(bool stepping, void* context) {
  constexpr greg_t kTrapFlag = 0x100;
  library.SetExecutable(stepping);
  greg_t& flags = static_cast<ucontext_t*>(context)->uc_mcontext.gregs[REG_EFL];
  flags = stepping ? flags | kTrapFlag : flags & ~kTrapFlag;
}

// Takes a step in which `in_handler` runs once in `period` instructions, and prints how often that
// was. The step is of a new size, so that it maps pages too.
void InterruptAStep(int period, void (*in_handler)()) {
  // A step has about 70,000, but a handler may give it more work.
  constexpr int kMostInstructions = 100'000;
  static int stride = period;
  static void (*action)() = in_handler;
  static int instructions = 0;
  Handle(SIGSEGV, [](int, siginfo_t* fault, void* context) {
    CHECK(library.WasInterrupted(context) && library.Has(fault->si_addr));
    SetStepping(true, context);
  });
  Handle(SIGTRAP, [](int, siginfo_t*, void* context) {
    if (!library.WasInterrupted(context)) {
      SetStepping(false, context);
    } else if (instructions == kMostInstructions) {
      SetStepping(false, context);
      library.SetExecutable(true);
    } else if (++instructions % stride == 0) {
      action();
    }
  });
  CUstream stream = NewStream();
  constexpr int kLastRound = 4;  // The others learn the call stack.
  for (int round = 1; round <= kLastRound; ++round) {
    library.SetExecutable(round != kLastRound);
    TakeAStep(stream, (size_t{2} << round) * kMiB);
  }
  library.SetExecutable(true);
  CHECK(instructions / stride >= 10);
  std::printf("%d\n", instructions / stride);
}

void AwaitChildren() {
  for (int status = 0; wait(&status) > 0;) CHECK(status == 0);
}

void AHandlerExits() {
  static CUdeviceptr block = 0;
  // As a static destructor does.
  CHECK(std::atexit([] { OK(cuMemFree(block)); }) == 0);
  UsePrimaryContext();
  block = Allocate(kMiB);
  InterruptAStep(601, [] {
    // With no fork handler run, the copy is this very process as the signal found it.
    if (syscall(SYS_fork) == 0) std::exit(0);
  });
  AwaitChildren();
}

void AHandlerForks() {
  UsePrimaryContext();
  InterruptAStep(601, [] {
    if (fork() == 0) std::exit(0);
  });
  AwaitChildren();
}

void AHandlerFreesAndAsksForFigures() {
  static std::vector<CUdeviceptr> blocks(1000);
  UsePrimaryContext();
  for (CUdeviceptr& block : blocks) block = Allocate(4096);
  InterruptAStep(211, [] {
    CHECK(!blocks.empty());
    OK(blocks.size() % 2 == 0 ? cuMemFree(blocks.back()) : cuMemFreeAsync(blocks.back(), nullptr));
    blocks.pop_back();
    gpumem_steps();
  });
  CHECK(LiveBytes() == std::ssize(blocks) * 4096);
}

void StartTimer(int microseconds) {
  const itimerval timer{{0, microseconds}, {0, microseconds}};
  CHECK(setitimer(ITIMER_REAL, &timer, nullptr) == 0);
}

// The exit handlers then have the library's own threads to stop.
void ATimerExitsWhileMemoryIsShared() {
  const Borrower borrower;
  UsePrimaryContext();
  borrower.Visit(Allocate(kMiB));
  Handle(SIGALRM, [](int, siginfo_t*, void* context) {
    if (library.WasInterrupted(context)) std::exit(0);
  });
  for (int step = 0;; ++step) {
    TakeAStep(nullptr);
    if (step == 3) StartTimer(500);
  }
}

void InterruptedSystemCallsAreTakenUpAgain() {
  const Borrower borrower;
  Handle(SIGALRM, [](int, siginfo_t*, void*) {});
  UsePrimaryContext();
  StartTimer(100);
  const CUdeviceptr block = Allocate(kMiB);
  for (int step = 0; step < 100; ++step) {
    TakeAStep(nullptr);
    borrower.Visit(block);
    borrower.Borrow();
  }
  CHECK(gpumem_steps() == 100);
}

const Group kSignals = {
    {"a_handler_exits", AHandlerExits},
    {"a_handler_forks", AHandlerForks},
    {"a_handler_frees_and_asks_for_figures", AHandlerFreesAndAsksForFigures},
    {"a_timer_exits_while_memory_is_shared", ATimerExitsWhileMemoryIsShared},
    {"interrupted_system_calls_are_taken_up_again", InterruptedSystemCallsAreTakenUpAgain}};

}  // namespace
}  // namespace scenarios
