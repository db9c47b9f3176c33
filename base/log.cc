#include "base/log.h"

#include "absl/strings/str_cat.h"

namespace gpumem {

void Log::Once(LogLevel level, std::string_view topic, std::string_view message) {
  if (level > level_) return;
  if (level_ == LogLevel::kDebug || !said_ || said_->Claim(topic)) Write(level, message);
}

void Log::Write(LogLevel level, std::string_view message) {
  if (level > level_) return;
  std::string text = absl::StrCat(prefix_, message, "\n");
  if (!file_failed_ && !file_.is_standard_error()) {
    const absl::Status status = file_.Append(text);
    if (status.ok()) return;
    if (!file_failed_.exchange(true)) {
      text = absl::StrCat(prefix_, "cannot write the log (", status.message(),
                          "); it continues here\n", text);
    }
  }
  if (has_gap_.exchange(false)) {
    text = absl::StrCat(prefix_, "part of the log is lost, since standard error did not take it\n",
                        text);
  }
  if (!LineFile::StandardError().Append(text).ok()) has_gap_ = true;
}

}  // namespace gpumem
