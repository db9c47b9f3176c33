#include "shim/pytorch/elf_symbols.h"

#include <elf.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <optional>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/match.h"

namespace gpumem::pytorch {
namespace {

// Empty if it does not lie within `bytes`.
std::string_view Slice(std::string_view bytes, uint64_t offset, uint64_t size) {
  return offset <= bytes.size() && size <= bytes.size() - offset ? bytes.substr(offset, size) : "";
}

template <typename Record>
std::optional<Record> RecordAt(std::string_view table, uint64_t index) {
  if (index >= table.size() / sizeof(Record)) return std::nullopt;
  Record record;
  std::memcpy(&record, &table[index * sizeof(Record)], sizeof(Record));
  return record;
}

}  // namespace

absl::StatusOr<std::vector<ElfSymbol>> ParseElfSymbols(std::string_view image,
                                                       std::string_view part) {
  const auto header = RecordAt<Elf64_Ehdr>(image, 0);
  if (!header || !image.starts_with(ELFMAG) || header->e_ident[EI_CLASS] != ELFCLASS64) {
    return absl::InvalidArgumentError("it is not a 64-bit ELF file");
  }
  const std::string_view sections =
      Slice(image, header->e_shoff, header->e_shnum * sizeof(Elf64_Shdr));

  for (uint64_t i = 0; const auto section = RecordAt<Elf64_Shdr>(sections, i); ++i) {
    const auto names_section = RecordAt<Elf64_Shdr>(sections, section->sh_link);
    if (section->sh_type != SHT_SYMTAB || !names_section) continue;
    const std::string_view names = Slice(image, names_section->sh_offset, names_section->sh_size);
    const std::string_view table = Slice(image, section->sh_offset, section->sh_size);

    std::vector<ElfSymbol> symbols;
    for (uint64_t j = 0; const auto symbol = RecordAt<Elf64_Sym>(table, j); ++j) {
      if (symbol->st_shndx == SHN_UNDEF || symbol->st_name >= names.size()) continue;
      std::string_view name = names.substr(symbol->st_name, kLongestElfName);
      name = name.substr(0, name.find('\0'));
      if (absl::StrContains(name, part)) {
        symbols.push_back({std::string(name), symbol->st_value, symbol->st_size});
      }
    }
    return symbols;
  }
  return absl::NotFoundError("it has no symbol table");
}

absl::StatusOr<std::vector<ElfSymbol>> ReadElfSymbols(const char* path, std::string_view part) {
  const int file = open(path, O_RDONLY | O_CLOEXEC);
  if (file < 0) return absl::UnavailableError(std::strerror(errno));
  const absl::Cleanup close_file = [file] { close(file); };

  struct stat status{};
  if (fstat(file, &status) != 0) return absl::UnavailableError(std::strerror(errno));
  const auto size = static_cast<size_t>(status.st_size);
  void* image = mmap(nullptr, size, PROT_READ, MAP_PRIVATE, file, 0);
  if (image == MAP_FAILED) return absl::UnavailableError(std::strerror(errno));
  const absl::Cleanup unmap = [&] { munmap(image, size); };
  return ParseElfSymbols({static_cast<const char*>(image), size}, part);
}

}  // namespace gpumem::pytorch
