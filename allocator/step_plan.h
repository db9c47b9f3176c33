// A fixed address for each large block of a repeating step, so that no page ever has to move.

#pragma once

#include <optional>
#include <span>
#include <vector>

#include "allocator/free_space.h"
#include "allocator/packing.h"
#include "allocator/page_heap.h"
#include "allocator/plan_memory.h"
#include "allocator/step_recorder.h"
#include "base/units.h"

namespace gpumem {

// Its memory is a new region, made of the heap's idle pages, and the scraps around the blocks that
// stay. A plan is a hint: each placement is checked against the live blocks and, where memory
// changes streams, against the fences. Not thread-safe.
class StepPlan {
 public:
  // Starts a plan for the cycle as it goes on from its `start`-th entry, which is next. Makes no
  // driver call. Streams share memory only if there is a `margin`; see Clock.
  StepPlan(const Cycle& cycle, size_t start, std::optional<int64_t> margin,
           const StepRecorder& recorder, PageHeap& heap);

  // Places the blocks. False if none can be, or the addresses have run out. Releases the
  // arena's `mutex` meanwhile.
  bool Complete(Mutex& mutex);
  // Takes over the live blocks that the plan was built around. None may have been freed meanwhile.
  // The methods below need this, but for Idle.
  void Activate();

  enum class Verdict { kPlaced, kForTheHeap, kOffPlan };
  // For the next large allocation. With kPlaced, `address` is set and the block is live.
  Verdict Place(Bytes size, StreamId stream, Address& address);

  bool Holds(Address address) const { return memory_.IsLive(address); }
  // Returns whether a planned block started there.
  bool Release(Address address);

  // The region starts unmapped. Each part is due when its first block is, by which time the pages
  // for it are idle, and at the latest once the step has ended and the awaited blocks have died.
  bool HoleIsDue() const { return !holes_.empty() && holes_.back().due <= time_; }
  // Pages come in any size, so those of one hole may reach into its stream's next ones.
  struct DueHole {
    Span span;
    Range unmapped;  // Of the hole; may be empty.
    Range room;      // Unmapped, and around that. It is the caller's until AddFilled.
  };
  DueHole TakeDueHole();
  // `mapped` lies in the room, and covers the hole's unmapped part.
  void AddFilled(const DueHole& hole, Range mapped, Epoch epoch);

  // All that it has, but for its live blocks. Holes belong to kUnmapped.
  std::vector<Span> Idle() const;

 private:
  struct Slot {
    Cycle::Entry entry;
    std::optional<Address> address;  // None for a block that the heap serves.
    PlanMemory::Cells cells;
  };

  struct Hole {
    Span span;
    int64_t due;
  };

  void ScheduleHoles(Range region, std::span<const PackedBlock> blocks);

  PageHeap& heap_;
  std::vector<Slot> slots_;  // Two cycles, if a block outlives its successor's birth.
  Clock clock_;              // Its margin is 0 with one stream.
  int64_t all_holes_due_;
  int64_t time_ = 0;
  size_t next_slot_ = 0;
  std::vector<Span> scraps_;  // Until it is active.
  std::vector<Span> inherited_;
  std::vector<Hole> holes_;  // The next that is due comes last.
  // The holes' addresses, under their streams, by whether they have pages yet.
  FreeSpace unmapped_;
  FreeSpace mapped_ahead_;
  bool shared_ = false;  // Whether several streams use it.
  PlanMemory memory_;
};

}  // namespace gpumem
