// The arena's lower half: finds mapped addresses for a stream, by reuse, by moving idle pages or by
// growing, and takes them back. It knows nothing of blocks.

#pragma once

#include <algorithm>
#include <atomic>
#include <mutex>
#include <optional>
#include <shared_mutex>
#include <span>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "allocator/address_space.h"
#include "allocator/fence_pacer.h"
#include "allocator/free_space.h"
#include "allocator/inventory.h"
#include "allocator/placement.h"
#include "allocator/timeline.h"
#include "base/mutex.h"
#include "base/units.h"
#include "driver/device_driver.h"

namespace gpumem {

// Whether it was the arena's limit that refused, rather than the device.
bool IsOverLimit(const absl::Status& status);

// Every call needs the arena's mutex, but for those that say otherwise. Those that reach the driver
// release it meanwhile. Two rules keep it safe:
//  - Memory leaves the stream that freed it, for another stream or for the driver, only once a
//    fence recorded after the free is reached. It waits for one only when the device is full.
//  - A page has one address that can be allocated. When it moves, its old address stays mapped,
//    for work that is still queued, and out of use until that work is settled.
class PageHeap {
 public:
  // Holes and quarantined ranges cost addresses, so it reserves more than the device holds.
  PageHeap(DeviceDriver& driver, Bytes capacity, Mutex& mutex)
      : driver_(driver), mutex_(mutex), capacity_(capacity), addresses_(driver, capacity * 2) {}

  // These make `cut` memory that work queued on `stream` from now on may use. TakeIdle only looks
  // for a span, and never releases the lock.
  bool TakeIdle(Bytes size, StreamId stream, Cut& cut) {
    pacer_.NoteTaken(size);
    return free_.TakeBestFit(size, stream, cut) || TakeFromOthers(size, stream, cut);
  }
  // Keeps a run of blocks that will last together, by moving pages if it must. Never waits. If it
  // fails, the others may yet succeed. `unused` is what no block has of the held bytes.
  bool TakeInRun(Bytes size, StreamId stream, Bytes unused, Cut& cut);
  // Maps pages, but fails rather than wait. `small_in_use` guides the size of small blocks' pages.
  absl::Status TryTake(Bytes size, StreamId stream, Bytes small_in_use, Cut& cut);
  absl::Status Take(Bytes size, StreamId stream, Cut& cut);
  // Takes the free pieces of at least `least` that `stream` may use and that no move can gather,
  // since they share their pages with blocks.
  std::vector<Range> TakeScraps(Bytes least, StreamId stream);

  // Where steps differ, pages keep moving, so it makes larger ones.
  void SetShapesVary(bool vary) { shapes_vary_ = vary; }

  // Unmapped addresses, in whole pages, to be given back to kUnmapped or passed to Fill.
  absl::StatusOr<Range> TakeAddresses(Bytes size);
  // Backs some of those with memory that `stream` may use, never waiting. After a failure the
  // addresses are the heap's again.
  absl::Status Fill(Range range, StreamId stream);

  // Creates idle pages for `owner`, which is one of the shared ones. `size` is whole pages.
  // Needs StopRemapping.
  absl::Status AddSpare(Bytes size, StreamId owner);

  // For memory that is freed without being given back: the epoch of a free that happens now, and
  // whether an epoch is settled.
  Epoch StampFree() { return timeline_.StampFree(); }
  bool IsSettled(Epoch epoch) { return epoch <= timeline_.PollSettled(); }

  // These take back memory that `owner` may reuse, at once or when `markers` are reached. They
  // never release the lock.
  void Give(Cut& cut, StreamId owner) { free_.Return(cut, owner, Stamp(cut.range, owner)); }
  void Give(Range range, StreamId owner) { free_.Insert({range, owner, Stamp(range, owner)}); }
  void Give(Cut& cut, StreamId owner, std::vector<Timeline::StreamMarker> markers);
  // The same for a span that was freed earlier, and has its epoch.
  void GiveBack(const Span& span) { free_.Insert(span); }
  // For a cut that is not coming back as such.
  void Unlist(Cut& cut) { free_.Unlist(cut); }
  const Cut* Around(Address address) const { return free_.Around(address); }

  // Sets a fence behind what has been freed, so that it is settled by the time that another
  // stream needs it. One set only then would come too late, and that stream would grow the heap.
  void SetFence();
  // Whether so much has come back that it is time for one.
  bool fence_due() const { return pacer_.Due(held()); }

  // Blocks until all work queued so far has finished. kUnavailable during a graph capture.
  absl::Status WaitForAllStreams();
  absl::Status WaitIfUnsettled();

  // Releases settled idle pages while more than `floor` is held. Returns how much it released.
  Bytes Trim(Bytes floor);

  // `taken` is a range that has been handed out, so none of its pages is on the move.
  std::vector<LentBlock::Piece> PagesUnder(Range taken) const;

  // Calls `grant` for each run of mapped pages, without the lock. No page moves meanwhile.
  absl::Status GrantAccessAgain(absl::FunctionRef<absl::Status(Range)> grant);

  // While the result lives, no other thread has pages out of the table, as the next three need.
  std::unique_lock<std::shared_mutex> StopRemapping();
  // The sum of the pages that lie wholly in free spans, its own or `lent` ones.
  Bytes IdlePages(const std::vector<Span>& lent);
  // These are in address order.
  std::vector<Range> MappedRuns() const;
  std::vector<Range> InFlight() const { return timeline_.Held(); }

  // These need no lock.
  void SetLimit(std::optional<Bytes> limit) { limit_ = limit.value_or(kNoLimit); }
  std::optional<Bytes> limit() const {
    const Bytes limit = limit_;
    return limit == kNoLimit ? std::nullopt : std::optional(limit);
  }
  bool Contains(Address address) const { return addresses_.Contains(address); }
  Bytes held() const { return held_; }
  // Given back, but waiting for markers.
  Bytes in_flight() const { return in_flight_; }

  const ArenaCounts& counts() const { return counts_; }
  // What requests have cost so far, spare pages aside: the pages moved, and the bytes created.
  int64_t pages_moved() const { return pages_moved_; }
  Bytes created() const { return created_; }

  // `taken` is every range that Take has handed out. No other call may be under way.
  absl::Status CheckInvariants(std::vector<Range> taken) const;

 private:
  static constexpr Bytes kNoLimit{INT64_MAX};

  // The most that it can come to hold.
  Bytes ceiling() const { return std::min(capacity_, limit_.load()); }

  Epoch Stamp(Range freed, StreamId owner) {
    if (owner == Shared(owner) || owner == kUnmapped) return 0;
    pacer_.NoteFreed(freed.size());
    return timeline_.StampFree();
  }

  bool TakeFromOthers(Bytes size, StreamId stream, Cut& cut);
  absl::Status AddAddresses(Bytes size);
  void CollectHeld();
  // Removes the idle page at `address` from the table, and its addresses into `old_spans`.
  Page DetachPage(Address address, std::vector<Span>& old_spans);

  absl::Status TakeByMapping(Bytes size, StreamId stream, PageSizes sizes, Cut& cut);
  // These return the sum of what they release. The first picks those of the pages that can go; the
  // second needs them idle and settled.
  Bytes ReleaseForRenewal(std::vector<Range> pages);
  Bytes Release(std::span<const Range> pages);
  absl::Status BackRequest(const Placement& placement, StreamId stream);
  absl::Status Back(const Placement& placement, StreamId stream);
  PageSizes SizesFor(Bytes size, StreamId owner, Bytes small_in_use) const;
  void CatchUp(StreamId stream);
  void RecordFence();
  void UnmapSettled();

  std::shared_lock<std::shared_mutex> BeginRemapping();

  DeviceDriver& driver_;
  Mutex& mutex_;
  const Bytes capacity_;
  AddressSpace addresses_;

  // Shared by every thread that has pages out of the table; taken alone by one that needs to see
  // them all. Reuse never touches it. Comes before mutex_.
  std::shared_mutex remapping_;

  FreeSpace free_;
  Timeline timeline_;
  PageTable pages_;
  std::vector<Span> quarantine_;  // Whole pages, waiting to be unmapped.
  FencePacer pacer_;
  ArenaCounts counts_;
  Bytes in_transit_;  // Pages that are being created or released count against the limit.
  int64_t pages_moved_ = 0;
  Bytes created_;
  Address run_end_;
  bool shapes_vary_ = false;

  std::atomic<Bytes> limit_ = kNoLimit;
  // Written under mutex_, read without it.
  std::atomic<Bytes> held_;
  std::atomic<Bytes> in_flight_;
};

}  // namespace gpumem
