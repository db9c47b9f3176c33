#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <string>
#include <string_view>

#include "base/text.h"

namespace gpumem::fuzz {

inline void Require(bool holds, const char* property, std::string_view evidence = "") {
  if (holds) return;
  std::fprintf(stderr, "it does not hold that %s\n%s\n", property, Printable(evidence).c_str());
  std::abort();
}

inline void RequireOneLine(std::string_view message) {
  Require(!message.empty() && Printable(message) == message, "a message is one printable line",
          message);
}

inline void RequirePrintableLines(std::string text) {
  std::erase(text, '\n');
  Require(Printable(text) == text, "a text is printable", text);
}

// A path to some bytes in memory.
class MemoryFile {
 public:
  explicit MemoryFile(std::string_view bytes) : descriptor_(memfd_create("input", MFD_CLOEXEC)) {
    Require(write(descriptor_, bytes.data(), bytes.size()) == std::ssize(bytes),
            "the input can be saved");
  }
  ~MemoryFile() { close(descriptor_); }
  MemoryFile(const MemoryFile&) = delete;
  MemoryFile& operator=(const MemoryFile&) = delete;

  std::string path() const { return "/proc/self/fd/" + std::to_string(descriptor_); }

 private:
  const int descriptor_;
};

}  // namespace gpumem::fuzz
