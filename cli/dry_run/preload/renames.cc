// An overlay made without privilege will not rename a folder from before the dry run, and no
// overlay renames into another. Programs take a rename on one disk for granted, so these move it.

#include <fcntl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <string>
#include <vector>

namespace {

namespace fs = std::filesystem;

int KernelRename(int from_folder, const char* from, int to_folder, const char* to) {
  return static_cast<int>(syscall(SYS_renameat, from_folder, from, to_folder, to));
}

fs::path Whole(int folder, const char* name) {
  return folder == AT_FDCWD ? fs::path(name)
                            : fs::path("/proc/self/fd") / std::to_string(folder) / name;
}

void Check(int result) {
  if (result != 0)
    throw fs::filesystem_error("rename", std::error_code(errno, std::generic_category()));
}

void Move(const fs::path& from, const fs::path& to) {  // NOLINT(misc-no-recursion)
  const fs::file_status status = fs::symlink_status(from);
  const bool replaces = fs::exists(fs::symlink_status(to));
  if (!fs::is_directory(status)) {
    if (!fs::exists(status)) Check(access(from.c_str(), F_OK));
    if (replaces) Check(unlink(to.c_str()));
    fs::copy(from, to, fs::copy_options::copy_symlinks);
    Check(unlink(from.c_str()));
    return;
  }
  if (replaces) Check(rmdir(to.c_str()));
  fs::create_directory(to, from);
  for (const fs::path& entry : std::vector<fs::path>(fs::directory_iterator(from), {})) {
    const fs::path moved = to / entry.filename();
    if (KernelRename(AT_FDCWD, entry.c_str(), AT_FDCWD, moved.c_str()) == 0) continue;
    if (errno != EXDEV) Check(-1);
    Move(entry, moved);
  }
  Check(rmdir(from.c_str()));
}

}  // namespace

extern "C" [[gnu::visibility("default")]] int renameat(int from_folder, const char* from,
                                                       int to_folder, const char* to) noexcept {
  const int result = KernelRename(from_folder, from, to_folder, to);
  if (result == 0 || errno != EXDEV || std::getenv("LIBGPUMEM_CONFINED") == nullptr) return result;
  try {
    Move(Whole(from_folder, from), Whole(to_folder, to));
    return 0;
  } catch (const fs::filesystem_error& failure) {
    errno = failure.code().value();
  } catch (const std::exception&) {
    errno = ENOMEM;
  }
  return -1;
}

extern "C" [[gnu::visibility("default")]] int rename(const char* from, const char* to) noexcept {
  return renameat(AT_FDCWD, from, AT_FDCWD, to);
}
