#include <algorithm>

#include "absl/strings/match.h"
#include "shim/pytorch/elf_symbols.h"
#include "tests/fuzz/support.h"
#include "tests/fuzz/targets.h"

namespace gpumem::fuzz {

void FuzzElf(std::string_view input) {
  using pytorch::ElfSymbol;
  constexpr std::string_view kPart = "alloc";
  auto all = pytorch::ParseElfSymbols(input, "");
  const auto some = pytorch::ParseElfSymbols(input, kPart);
  if (!all.ok()) RequireOneLine(all.status().message());
  if (!all.ok() || !some.ok()) {
    Require(!all.ok(), "asking for less is no harder");
    return;
  }
  for (const ElfSymbol& symbol : *all) {
    Require(!absl::StrContains(symbol.name, '\0') && absl::StrContains(input, symbol.name),
            "a name is one of the file's", symbol.name);
  }
  std::erase_if(*all, [&](const ElfSymbol& it) { return !absl::StrContains(it.name, kPart); });
  const auto same = [](const ElfSymbol& a, const ElfSymbol& b) {
    return a.name == b.name && a.offset == b.offset && a.size == b.size;
  };
  Require(std::ranges::equal(*all, *some, same), "a part selects exactly the names that have it");
}

}  // namespace gpumem::fuzz
