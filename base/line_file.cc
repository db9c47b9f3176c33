#include "base/line_file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <cstring>
#include <utility>

#include "base/diversion.h"

namespace gpumem {
namespace {

// Failures show when the file is opened.
void CreateParentFolders(const std::string& path) {
  for (size_t slash = path.find('/', 1); slash != std::string::npos;
       slash = path.find('/', slash + 1)) {
    mkdir(path.substr(0, slash).c_str(), 0775);
  }
}

// Returns 0 or an errno value.
int WriteAll(int descriptor, std::string_view text) {
  while (!text.empty()) {
    const ssize_t written = write(descriptor, text.data(), text.size());
    if (written < 0 && errno != EINTR) return errno;
    if (written > 0) text.remove_prefix(static_cast<size_t>(written));
  }
  return 0;
}

}  // namespace

absl::StatusOr<LineFile> LineFile::Open(const std::string& path) {
  CreateParentFolders(path);
  const int descriptor = open(path.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0664);
  if (descriptor < 0) return absl::UnavailableError(std::strerror(errno));
  return LineFile(descriptor, /*owned=*/true);
}

LineFile LineFile::StandardError() { return {STDERR_FILENO, /*owned=*/false}; }

LineFile::LineFile(LineFile&& other) noexcept
    : descriptor_(other.descriptor_), owned_(std::exchange(other.owned_, false)) {}

LineFile& LineFile::operator=(LineFile&& other) noexcept {
  std::swap(descriptor_, other.descriptor_);
  std::swap(owned_, other.owned_);
  return *this;
}

LineFile::~LineFile() {
  if (owned_) close(descriptor_);
}

std::string LineFile::Identity() const {
  struct stat status{};
  if (fstat(descriptor_, &status) != 0 || !S_ISREG(status.st_mode)) return "";
  return std::to_string(status.st_dev) + ":" + std::to_string(status.st_ino);
}

absl::Status LineFile::Append(std::string_view lines) const {
  const int callers_errno = errno;
  if (!owned_ && descriptor_ == STDERR_FILENO && OfferToDiversion(lines)) {
    errno = callers_errno;
    return absl::OkStatus();
  }
  sigset_t broken_pipe;
  sigset_t callers_mask;
  sigemptyset(&broken_pipe);
  sigaddset(&broken_pipe, SIGPIPE);
  pthread_sigmask(SIG_BLOCK, &broken_pipe, &callers_mask);

  const int error = WriteAll(descriptor_, lines);
  if (error == EPIPE) {
    const timespec no_wait{};
    sigtimedwait(&broken_pipe, nullptr, &no_wait);
  }

  pthread_sigmask(SIG_SETMASK, &callers_mask, nullptr);
  errno = callers_errno;
  return error == 0 ? absl::OkStatus() : absl::UnavailableError(std::strerror(error));
}

}  // namespace gpumem
