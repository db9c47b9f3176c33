// Joins libFuzzer to the target that FUZZ_TARGET names, and adds the flag --cpu-seconds=N, since
// libFuzzer's own limit counts the time spent waiting for a core.

#include <csignal>
#include <cstddef>
#include <cstdint>
#include <ctime>
#include <span>
#include <string_view>

#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"
#include "tests/fuzz/targets.h"

extern "C" int LLVMFuzzerInitialize(int* argc, char*** argv) {
  for (std::string_view flag : std::span(*argv, *argc)) {
    itimerspec limit{};
    if (absl::ConsumePrefix(&flag, "--cpu-seconds=") &&
        absl::SimpleAtoi(flag, &limit.it_value.tv_sec)) {
      // libFuzzer takes SIGUSR1 as a request to finish.
      sigevent finish{.sigev_signo = SIGUSR1, .sigev_notify = SIGEV_SIGNAL};
      timer_t timer{};
      timer_create(CLOCK_PROCESS_CPUTIME_ID, &finish, &timer);
      timer_settime(timer, 0, &limit, nullptr);
    }
  }
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  gpumem::fuzz::FUZZ_TARGET({reinterpret_cast<const char*>(data), size});
  return 0;
}
