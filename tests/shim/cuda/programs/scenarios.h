// The frame of a program that runs one named scenario, or lists them all when given no name.

#pragma once

#include <cstdio>
#include <cstdlib>
#include <initializer_list>
#include <string_view>
#include <vector>

#define CHECK(condition) scenarios::Check((condition), #condition, __LINE__)
// For a CUDA call, of the runtime or the driver, that must give `expected`.
#define GIVES(expected, call) scenarios::CheckResult((expected), (call), #call, __LINE__)
#define OK(call) GIVES(0, call)

namespace scenarios {

inline constexpr size_t kMiB = size_t{1} << 20;

inline void Check(bool holds, const char* condition, int line) {
  if (holds) return;
  std::fprintf(stderr, "line %d: failed: %s\n", line, condition);
  std::exit(1);
}

inline void CheckResult(int expected, int actual, const char* call, int line) {
  if (actual == expected) return;
  std::fprintf(stderr, "line %d: %s gave %d, not %d\n", line, call, actual, expected);
  std::exit(1);
}

[[noreturn]] inline void Skip(const char* reason) {
  std::printf("%s\n", reason);
  std::exit(77);
}

struct Scenario {
  const char* name;
  void (*run)();
};

// In a program of several files, each lists its scenarios in a constant of this type.
struct Group {
  Group(std::initializer_list<Scenario> members) noexcept { All().insert(All().end(), members); }

  static std::vector<Scenario>& All() {
    static std::vector<Scenario> all;
    return all;
  }
};

inline int Main(int argc, char** argv, Group /*own*/) {
  for (const Scenario& scenario : Group::All()) {
    if (argc < 2) {
      std::puts(scenario.name);
    } else if (std::string_view(argv[1]) == scenario.name) {
      scenario.run();
      return 0;
    }
  }
  return argc < 2 ? 0 : 64;
}

}  // namespace scenarios
