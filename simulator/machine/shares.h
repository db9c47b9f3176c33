// Device memory that more than one process can reach.
//
// Its bytes lie in one sparse file. A reference is a read lock on the byte of that file that has
// the share's row number, and belongs to an open file: a process's own, or an exported descriptor.
// So the kernel counts references, however a descriptor travels and however a process ends.

#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <set>
#include <string>

namespace gpusim {

struct Share {
  uint64_t id = 0;  // Never 0, and never reused.
  int card = 0;
  uint64_t size = 0;
  uint64_t offset = 0;   // In the file.
  uint64_t charged = 0;  // What it takes of its card.
};

// Lies in the machine's file, and starts as zeros.
struct ShareTable {
  static constexpr int kRows = 16384;
  static constexpr int kOrphaned = -1;

  struct Row {
    Share share;  // Its id is 0 when the row is vacant.
    int maker;    // The slot of the process that made it, for as long as that process has it.
  };

  uint64_t last_serial;
  uint64_t next_offset;
  int rows_in_use;  // All later rows are vacant.
  std::array<Row, kRows> rows;
};

// One process's view of the table. Every call needs the machine's lock, but for the last two.
class Shares {
 public:
  static bool CreateFile(const std::string& machine_path);

  Shares(ShareTable& table, const std::string& machine_path);
  Shares(const Shares&) = delete;
  Shares& operator=(const Shares&) = delete;
  ~Shares() { CloseFile(); }

  // These give the process a reference, which it must not have yet. Empty on failure.
  std::optional<Share> Make(int maker, int card, uint64_t size, uint64_t charged);
  std::optional<Share> Hold(uint64_t id);
  void Drop(const Share& share);

  // A descriptor that is a reference too, or -1; and the id that one stands for, or 0.
  int Export(const Share& share);
  uint64_t IdOf(int descriptor);

  bool IsWithMaker(uint64_t id) const;
  // Whether a descriptor, or another process, has a reference.
  bool IsHeldElsewhere(const Share& share);

  // What the shares take of `card`: all of them, or those that are with one maker.
  uint64_t Charged(int card, std::optional<int> maker = std::nullopt) const;
  void ForgetMaker(int maker);
  // Gives back the memory of those that have no reference left.
  void Sweep();

  int file();
  // A forked child must call this, or it would keep its parent's references alive.
  void CloseFile();

 private:
  void ReleaseIfUnused(ShareTable::Row& row);

  ShareTable& table_;
  const std::string path_;
  int file_ = -1;
  std::set<uint64_t> held_;  // An open file cannot see its own locks.
  std::set<uint64_t> made_;  // Those of them that this process made.
};

}  // namespace gpusim
