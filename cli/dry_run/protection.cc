#include "cli/dry_run/protection.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <fstream>
#include <set>
#include <thread>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "base/line_file.h"
#include "base/process_identity.h"
#include "base/text.h"
#include "cli/dry_run/landlock.h"
#include "cli/failure.h"
#include "trace/format.h"
#include "trace/trace_file.h"

namespace gpumem::cli {
namespace {

namespace fs = std::filesystem;

// Has the preloaded library move what an overlay or Landlock will not rename.
constexpr const char* kConfinedVariable = "LIBGPUMEM_CONFINED";

std::string Variable(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

absl::StatusOr<Path> ResolveAllowed(std::string typed) {
  const auto bad = [&](std::string_view problem) {
    return absl::InvalidArgumentError(
        absl::StrCat("--allow-writes: '", Printable(typed), "': ", problem));
  };
  if (typed == "~" || typed.starts_with("~/")) typed.replace(0, 1, Variable("HOME"));
  std::error_code error;
  if (!fs::exists(typed, error)) {
    if (Path(typed).has_extension()) return bad("no such file; create it, or allow its folder");
    fs::create_directories(typed, error);
    if (error) return bad(error.message());
  }
  Path path = fs::canonical(typed, error);
  if (error) return bad(error.message());
  return path;
}

// The existing folders that the job is told of, the working folder first. Looking at them also has
// an automounter mount them while it still can.
std::vector<Path> LikelyPlaces(const std::vector<std::string>& command) {
  std::vector<std::string> words = {"."};
  for (const std::string& word : command) words.push_back(word.substr(word.find('=') + 1));
  for (char** setting = environ; *setting != nullptr; ++setting) {
    const std::string_view text = *setting;
    const std::string_view value = text.substr(text.find('=') + 1);
    if (value.starts_with('/')) words.emplace_back(value);
  }
  words.insert(words.end(), {"/tmp", "/var/tmp"});

  std::vector<Path> places;
  for (const std::string& word : words) {
    std::error_code error;
    Path path = fs::absolute(word, error);
    while (path.has_relative_path() && !fs::is_directory(path / ".", error))
      path = path.parent_path();
    path = fs::canonical(path, error);
    if (!error && std::ranges::count(places, path) == 0) places.push_back(path);
  }
  return places;
}

std::string QuotedList(const std::vector<Path>& paths) {
  constexpr size_t kMostNamed = 3;
  std::vector<std::string> names;
  for (const Path& path : paths) {
    if (names.size() < kMostNamed)
      names.push_back(absl::StrCat("'", Printable(path.native()), "'"));
  }
  if (paths.size() > kMostNamed)
    names.push_back(absl::StrCat("and ", paths.size() - kMostNamed, " more"));
  return absl::StrJoin(names, ", ");
}

bool IsInMemory(const Path& folder) {
  struct statfs system = {};
  return statfs(folder.c_str(), &system) == 0 &&
         (system.f_type == TMPFS_MAGIC || std::cmp_equal(system.f_type, RAMFS_MAGIC));
}

// A process that outlives the job may still be writing there.
void RemoveForGood(const Path& folder) {
  std::error_code error;
  for (int attempt = 0; attempt < 20 && fs::exists(folder, error); ++attempt) {
    if (attempt > 0) std::this_thread::sleep_for(std::chrono::milliseconds(100));
    RemoveTree(folder);
  }
}

// As the library would have written it: lines are appended, and a trace takes a free name.
absl::Status Deliver(const Path& file, const std::string& destination) {
  std::ifstream input(file, std::ios::binary);
  const auto next = [&] {
    std::string piece(MiB(1).size(), '\0');
    input.read(piece.data(), static_cast<std::streamsize>(piece.size()));
    piece.resize(input.gcount());
    return piece;
  };
  std::string piece = next();
  absl::StatusOr<LineFile> output;
  if (piece.starts_with(trace::kMagic)) {
    absl::StatusOr<trace::TraceFile> claimed =
        trace::TraceFile::Claim(destination, getpid(), piece);
    if (!claimed.ok()) return claimed.status();
    output = std::move(claimed->file);
    piece = next();
  } else {
    output = LineFile::Open(destination);
  }
  absl::Status status = output.status();
  for (; status.ok() && !piece.empty(); piece = next()) status = output->Append(piece);
  return status;
}

void DeliverOutputs(const Path& root) {
  for (const Path& file : ListFiles(root)) {
    const Path destination = "/" / file.lexically_relative(root);
    if (const absl::Status status = Deliver(file, destination); !status.ok()) {
      Tell(
          absl::StrCat("cannot write '", Printable(destination.native()), "': ", status.message()));
    }
  }
}

}  // namespace

// Where a Mirror keeps the job's writes.
struct Protection::Layers {
  // Checkpoints are large, so a disk is preferred to memory.
  static absl::StatusOr<Layers> Find(const Path& scratch) {
    std::set<Path> tried;
    for (const std::string& candidate : {Variable("TMPDIR"), std::string("/var/tmp"),
                                         std::string("/tmp"), Variable("HOME"), std::string(".")}) {
      std::error_code error;
      const Path parent = fs::canonical(candidate, error);
      std::string folder = parent / "gpumem-writes-XXXXXX";
      if (error || !tried.insert(parent).second || IsInMemory(parent) ||
          mkdtemp(folder.data()) == nullptr)
        continue;
      const absl::StatusOr<std::string> options = ProbeOverlay(folder, /*in_memory=*/false);
      if (options.ok()) return Layers{folder, *options, /*in_memory=*/false};
      RemoveTree(folder);
      if (absl::IsPermissionDenied(options.status())) return options.status();
    }
    std::string folder = scratch.native() + "-writes-XXXXXX";
    if (mkdtemp(folder.data()) == nullptr) return SystemError("a folder like", folder);
    const absl::StatusOr<std::string> options = ProbeOverlay(folder, /*in_memory=*/true);
    if (options.ok()) return Layers{folder, *options, /*in_memory=*/true};
    RemoveTree(folder);
    return options.status();
  }

  Path folder;
  std::string overlay_options;
  bool in_memory = false;
};

absl::StatusOr<Protection> Protection::Begin(const std::vector<std::string>& allowed,
                                             const Path& scratch,
                                             const std::vector<std::string>& command) {
  std::vector<Path> writable;
  for (const std::string& typed : allowed) {
    const absl::StatusOr<Path> path = ResolveAllowed(typed);
    if (!path.ok()) return path.status();
    writable.push_back(*path);
  }
  Protection protection;
  protection.lets_writes_through_ = !writable.empty();
  if (std::ranges::count(writable, Path("/")) > 0) {
    protection.promise_ = "Its writes are real.";
    return protection;
  }

  std::error_code error;
  const Path real_scratch = fs::canonical(scratch, error);
  if (error) return SystemError("cannot find", scratch.native());
  const std::vector<Path> places = LikelyPlaces(command);
  const absl::StatusOr<Layers> layers = Layers::Find(real_scratch);
  absl::Status status;
  if (layers.ok()) {
    status = protection.Redirect(*layers, writable, real_scratch, places);
  } else if (!writable.empty() && HasLandlock()) {
    status = protection.Forbid(writable, real_scratch);
  } else {
    return absl::FailedPreconditionError(absl::StrCat(
        "nothing was run: the job could overwrite your files with meaningless ones, since this "
        "system refuses ",
        layers.status().message(), ". ",
        HasLandlock() ? "Name each folder that it may change with --allow-writes PATH; its other "
                        "writes then fail"
                      : "Point its output at a scratch folder, and pass --allow-writes /"));
  }
  if (!status.ok()) {
    return absl::FailedPreconditionError(absl::StrCat(
        "nothing was run: ", status.message(), "; --allow-writes / runs the job unprotected"));
  }
  setenv(kConfinedVariable, "1", /*replace=*/1);
  return protection;
}

absl::Status Protection::Redirect(const Layers& layers, std::vector<Path> writable,
                                  const Path& scratch, const std::vector<Path>& places) {
  absl::StatusOr<std::unique_ptr<Janitor>> janitor = Janitor::Hire([&] {
    RemoveForGood(layers.folder);
    RemoveForGood(scratch);
  });
  if (!janitor.ok()) {
    RemoveTree(layers.folder);
    return janitor.status();
  }
  janitor_ = *std::move(janitor);
  promise_ = absl::StrCat("Its writes", writable.empty() ? "" : " outside " + QuotedList(writable),
                          layers.in_memory ? " are kept in memory, then" : " are", " discarded.");

  // No path in the mirror leads to the real files, so no careless loop can come upon them.
  const int real_root = open("/", O_PATH | O_DIRECTORY | O_CLOEXEC);
  if (real_root < 0) return SystemError("cannot open", "/");
  setenv(kOutputRootVariable, absl::StrCat("/proc/", getpid(), "/fd/", real_root).c_str(),
         /*replace=*/1);

  mirror_ = std::make_unique<Mirror>(layers.folder, layers.overlay_options, places);
  if (absl::Status status = EnterMountNamespace(); !status.ok()) return status;
  if (layers.in_memory && !MountMemory(layers.folder))
    return SystemError("cannot mount", layers.folder.native());
  writable.push_back(scratch);
  if (absl::Status status = mirror_->Enter(writable); !status.ok()) return status;

  std::vector<std::string> hindrances;
  if (!mirror_->read_only().empty()) {
    hindrances.push_back(
        absl::StrCat("No overlay could cover ", QuotedList(mirror_->read_only()),
                     ", so writes there fail unless --allow-writes names the place."));
  }
  if (layers.in_memory) {
    hindrances.emplace_back(
        "Its writes can take only a quarter of the memory; set TMPDIR to a local disk for more.");
  }
  hindrance_ = absl::StrJoin(hindrances, " ");
  return absl::OkStatus();
}

absl::Status Protection::Forbid(std::vector<Path> writable, const Path& scratch) {
  const Path outputs = scratch / "outputs";
  const Path temporary = scratch / "tmp";
  absl::StatusOr<std::unique_ptr<Janitor>> janitor = Janitor::Hire([&] {
    DeliverOutputs(outputs);
    RemoveForGood(scratch);
  });
  if (!janitor.ok()) return janitor.status();
  janitor_ = *std::move(janitor);
  promise_ = absl::StrCat("Its writes outside ", QuotedList(writable), " and /dev/shm fail.");
  hindrance_ = "If a write was denied, add its folder with --allow-writes.";

  std::error_code error;
  fs::create_directory(temporary, error);
  setenv(kOutputRootVariable, outputs.c_str(), /*replace=*/1);
  setenv("TMPDIR", temporary.c_str(), /*replace=*/1);
  setenv("TRITON_CACHE_DIR", (temporary / "triton").c_str(), /*replace=*/0);
  writable.push_back(scratch);
  return ForbidOtherWrites(std::move(writable));
}

}  // namespace gpumem::cli
