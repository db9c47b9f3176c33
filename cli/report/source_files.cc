#include "cli/report/source_files.h"

#include <sys/stat.h>

#include <algorithm>
#include <array>
#include <filesystem>
#include <map>
#include <memory>
#include <vector>

#include "absl/strings/str_split.h"
#include "base/read_file.h"

namespace gpumem::cli::report {
namespace {

constexpr Bytes kLargestQuoted = MiB(4);

std::vector<std::string> QuotableLines(const std::string& path, int64_t start) {
  constexpr std::array<std::string_view, 9> kExtensions = {".py", ".c",   ".cc", ".cpp", ".cxx",
                                                           ".cu", ".cuh", ".h",  ".hpp"};
  struct stat status{};
  if (std::ranges::none_of(kExtensions,
                           [&](std::string_view end) { return path.ends_with(end); }) ||
      path.find('\0') != std::string::npos || stat(path.c_str(), &status) != 0 ||
      status.st_mtim.tv_sec * 1000 + status.st_mtim.tv_nsec / 1000000 > start) {
    return {};
  }
  return absl::StrSplit(ReadFile(path, kLargestQuoted), '\n');
}

}  // namespace

SourceView SourcesAsOf(int64_t start) {
  const auto files = std::make_shared<std::map<std::string, std::vector<std::string>>>();
  std::error_code ignored;
  return {std::filesystem::current_path(ignored), [files, start](const Frame& frame) {
            const auto [file, is_new] = files->try_emplace(frame.file);
            if (is_new) file->second = QuotableLines(frame.file, start);
            const auto index = static_cast<size_t>(frame.line) - 1;
            return index < file->second.size() ? file->second[index] : "";
          }};
}

}  // namespace gpumem::cli::report
