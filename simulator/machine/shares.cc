#include "simulator/machine/shares.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <span>

namespace gpusim {
namespace {

constexpr const char* kSharesSuffix = ".shared";

int RowOf(uint64_t id) { return static_cast<int>(id % ShareTable::kRows); }

struct flock ReferenceLock(uint64_t id, short type) {
  return {.l_type = type, .l_whence = SEEK_SET, .l_start = RowOf(id), .l_len = 1};
}

bool SetReference(int file, uint64_t id, short type) {
  struct flock lock = ReferenceLock(id, type);
  return fcntl(file, F_OFD_SETLK, &lock) == 0;
}

std::span<ShareTable::Row> RowsInUse(ShareTable& table) {
  return std::span(table.rows).first(table.rows_in_use);
}

}  // namespace

bool Shares::CreateFile(const std::string& machine_path) {
  const int file =
      open((machine_path + kSharesSuffix).c_str(), O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
  return file >= 0 && close(file) == 0;
}

Shares::Shares(ShareTable& table, const std::string& machine_path)
    : table_(table), path_(machine_path + kSharesSuffix) {}

int Shares::file() {
  if (file_ < 0) file_ = open(path_.c_str(), O_RDWR | O_CLOEXEC);
  return file_;
}

void Shares::CloseFile() {
  if (file_ >= 0) close(file_);
  file_ = -1;
}

std::optional<Share> Shares::Make(int maker, int card, uint64_t size, uint64_t charged) {
  Sweep();
  const auto* vacant =
      std::ranges::find(table_.rows, 0, [](const ShareTable::Row& row) { return row.share.id; });
  const int row = static_cast<int>(vacant - table_.rows.begin());
  const uint64_t id = ++table_.last_serial * ShareTable::kRows + row;
  if (row == ShareTable::kRows || !SetReference(file(), id, F_RDLCK)) return std::nullopt;

  const auto page = static_cast<uint64_t>(getpagesize());
  table_.rows_in_use = std::max(table_.rows_in_use, row + 1);
  table_.rows[row] = {{id, card, size, table_.next_offset, charged}, maker};
  table_.next_offset += (size + page - 1) / page * page;
  held_.insert(id);
  made_.insert(id);
  return table_.rows[row].share;
}

std::optional<Share> Shares::Hold(uint64_t id) {
  const Share& share = table_.rows[RowOf(id)].share;
  if (id == 0 || share.id != id || !SetReference(file(), id, F_RDLCK)) return std::nullopt;
  held_.insert(id);
  return share;
}

void Shares::Drop(const Share& share) {
  SetReference(file(), share.id, F_UNLCK);
  held_.erase(share.id);
  ShareTable::Row& row = table_.rows[RowOf(share.id)];
  if (made_.erase(share.id) > 0) row.maker = ShareTable::kOrphaned;
  ReleaseIfUnused(row);
}

// The descriptor's position in the file is the share's id.
int Shares::Export(const Share& share) {
  const int descriptor = open(path_.c_str(), O_RDONLY | O_CLOEXEC);
  if (descriptor < 0) return -1;
  if (SetReference(descriptor, share.id, F_RDLCK) &&
      lseek(descriptor, static_cast<off_t>(share.id), SEEK_SET) >= 0) {
    return descriptor;
  }
  close(descriptor);
  return -1;
}

uint64_t Shares::IdOf(int descriptor) {
  struct stat ours = {};
  struct stat theirs = {};
  if (stat(path_.c_str(), &ours) != 0 || fstat(descriptor, &theirs) != 0 ||
      ours.st_dev != theirs.st_dev || ours.st_ino != theirs.st_ino) {
    return 0;
  }
  return std::max<off_t>(lseek(descriptor, 0, SEEK_CUR), 0);
}

bool Shares::IsWithMaker(uint64_t id) const {
  const ShareTable::Row& row = table_.rows[RowOf(id)];
  return id != 0 && row.share.id == id && row.maker != ShareTable::kOrphaned;
}

bool Shares::IsHeldElsewhere(const Share& share) {
  struct flock probe = ReferenceLock(share.id, F_WRLCK);
  return fcntl(file(), F_OFD_GETLK, &probe) != 0 || probe.l_type != F_UNLCK;
}

uint64_t Shares::Charged(int card, std::optional<int> maker) const {
  uint64_t total = 0;
  for (const ShareTable::Row& row : RowsInUse(table_)) {
    if (row.share.card == card && row.maker == maker.value_or(row.maker)) {
      total += row.share.charged;
    }
  }
  return total;
}

void Shares::ForgetMaker(int maker) {
  for (ShareTable::Row& row : RowsInUse(table_)) {
    if (row.maker == maker) row.maker = ShareTable::kOrphaned;
  }
}

void Shares::Sweep() {
  for (ShareTable::Row& row : RowsInUse(table_)) ReleaseIfUnused(row);
}

void Shares::ReleaseIfUnused(ShareTable::Row& row) {
  const Share& share = row.share;
  if (share.id == 0 || row.maker != ShareTable::kOrphaned || held_.contains(share.id) ||
      IsHeldElsewhere(share)) {
    return;
  }
  fallocate(file(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, static_cast<off_t>(share.offset),
            static_cast<off_t>(share.size));
  row = {};
}

}  // namespace gpusim
