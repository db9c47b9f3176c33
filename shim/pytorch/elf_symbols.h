#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace gpumem::pytorch {

// Longer names are cut, so that a table whose names never end is still read in linear time.
inline constexpr size_t kLongestElfName = 4096;

struct ElfSymbol {
  std::string name;
  uint64_t offset;  // From where the library is loaded.
  uint64_t size;
};

// The defined symbols, hidden ones included, whose names contain `part`. `image` is a 64-bit ELF
// file, and is not trusted. kNotFound if it has been stripped.
absl::StatusOr<std::vector<ElfSymbol>> ParseElfSymbols(std::string_view image,
                                                       std::string_view part);
absl::StatusOr<std::vector<ElfSymbol>> ReadElfSymbols(const char* path, std::string_view part);

}  // namespace gpumem::pytorch
