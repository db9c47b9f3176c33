// Keeps a dry run from changing the user's files.

#pragma once

#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "cli/dry_run/janitor.h"
#include "cli/dry_run/mirror.h"

namespace gpumem::cli {

// It confines this process for good, and so whatever it starts. The job's writes go to a Mirror.
// Where the kernel has none to give, they are forbidden, if the user has allowed some; and
// otherwise the run is refused. gpumem's outputs reach their real paths either way.
class Protection {
 public:
  // `allowed` is as it was typed. `scratch` stays writable, and is removed on destruction. The
  // `command` hints at where the job writes. This process has one thread.
  static absl::StatusOr<Protection> Begin(const std::vector<std::string>& allowed,
                                          const Path& scratch,
                                          const std::vector<std::string>& command);

  // A sentence on what becomes of the job's writes.
  const std::string& promise() const { return promise_; }
  // A sentence on the writes that fail only here; or nothing.
  const std::string& hindrance() const { return hindrance_; }
  // Whether any of the user's paths is written for real.
  bool lets_writes_through() const { return lets_writes_through_; }

  Discarded Survey() const { return mirror_ ? mirror_->Survey() : Discarded(); }

 private:
  struct Layers;

  absl::Status Redirect(const Layers& layers, std::vector<Path> writable, const Path& scratch,
                        const std::vector<Path>& places);
  absl::Status Forbid(std::vector<Path> writable, const Path& scratch);

  std::unique_ptr<Janitor> janitor_;
  std::unique_ptr<Mirror> mirror_;
  std::string promise_;
  std::string hindrance_;
  bool lets_writes_through_ = false;
};

}  // namespace gpumem::cli
