#pragma once

#include <array>
#include <string>
#include <string_view>

namespace gpumem::cli {

// The outcome of one of `gpumem doctor`'s checks. Its texts are any bytes.
struct Checked {
  enum class Result { kOk, kSkipped, kWarning, kAbsent, kFailed };
  static constexpr std::array<std::string_view, 5> kResultNames = {"ok", "skipped", "warning",
                                                                   "absent", "failed"};

  std::string_view ResultName() const { return kResultNames[static_cast<size_t>(result)]; }

  Result result = Result::kOk;  // kAbsent is only for there being no GPU.
  std::string subject;
  std::string text;
  std::string remedy;  // Every warning, absence and failure has one.
};

}  // namespace gpumem::cli
