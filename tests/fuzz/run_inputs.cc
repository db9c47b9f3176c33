// Runs a target on given files, without libFuzzer. Usage: run_fuzz_inputs TARGET FILE...

#include <cstdio>
#include <map>
#include <span>
#include <string_view>

#include "base/read_file.h"
#include "tests/fuzz/targets.h"

int main(int argc, char** argv) {
  namespace fuzz = gpumem::fuzz;
  const std::map<std::string_view, void (*)(std::string_view)> targets = {
      {"elf", fuzz::FuzzElf},
      {"messages", fuzz::FuzzMessages},
      {"reports", fuzz::FuzzReports},
      {"settings", fuzz::FuzzSettings},
      {"traces", fuzz::FuzzTraces}};
  const auto target = argc > 2 ? targets.find(argv[1]) : targets.end();
  if (target == targets.end()) return 2;
  for (const char* path : std::span(argv, argc).subspan(2)) {
    std::fprintf(stderr, "%s\n", path);
    const std::string input = gpumem::ReadFile(path, gpumem::MiB(1));
    if (input.empty()) return 2;
    target->second(input);
  }
}
