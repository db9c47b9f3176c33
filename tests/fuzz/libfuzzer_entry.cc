// Joins libFuzzer to the target that FUZZ_TARGET names, and adds the flag --cpu-seconds=N, since
// libFuzzer's own limit counts the time spent waiting for a core.

#include <sys/time.h>

#include <csignal>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"
#include "tests/fuzz/targets.h"

extern "C" int LLVMFuzzerInitialize(int* argc, char*** argv) {
  for (std::string_view flag : std::span(*argv, *argc)) {
    itimerval limit{};
    if (absl::ConsumePrefix(&flag, "--cpu-seconds=") &&
        absl::SimpleAtoi(flag, &limit.it_value.tv_sec)) {
      // libFuzzer takes SIGUSR1 as a request to finish.
      std::signal(SIGPROF, [](int) { std::raise(SIGUSR1); });
      setitimer(ITIMER_PROF, &limit, nullptr);
    }
  }
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  gpumem::fuzz::FUZZ_TARGET({reinterpret_cast<const char*>(data), size});
  return 0;
}
