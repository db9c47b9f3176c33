#include "allocator/page_heap.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "allocator/placement.h"

namespace gpumem {

std::shared_lock<std::shared_mutex> PageHeap::BeginRemapping() {
  return Unlocked(mutex_, [&] { return std::shared_lock(remapping_); });
}

std::unique_lock<std::shared_mutex> PageHeap::StopRemapping() {
  return Unlocked(mutex_, [&] { return std::unique_lock(remapping_); });
}

bool PageHeap::TakeApart(const Request& request, Cut& cut) {
  if (supplier_.has_spares()) return false;
  const auto take_idle = [&] {
    CollectHeld();
    const Range span = free_.BestFit(request.size, kAnyStream);
    if (span.empty() || span.end != RoundDown(span.end, Page::kSmallest)) return false;
    // A loop's blocks of varying sizes should find each other's pages. But the rest of such a page
    // can neither move nor go back, so all that is pinned must stay a small part of the device.
    const Bytes rest = pages().Touched({span.end - request.size, span.end}).size() - request.size;
    return (rest == Bytes() || rest + Scraps() <= supplier_.TolerableWaste()) &&
           free_.TakeBestFit(request.size, kAnyStream, cut);
  };
  if (take_idle()) return true;
  const auto beside_others = BeginRemapping();
  CatchUp(kAnyStream);
  return take_idle() || supplier_.TakeOnOnePage(request, cut);
}

bool PageHeap::TakeAnchored(Bytes size, StreamId stream, Cut& cut) {
  const Range ordinary = free_.BestFit(size, stream);
  return (ordinary.empty() || free_.BestFit(size, Anchored(stream)).size() < ordinary.size()) &&
         free_.TakeBestFit(size, Anchored(stream), cut);
}

bool PageHeap::TakeInRun(const Request& request, Cut& cut) {
  const Bytes size = request.size;
  const StreamId stream = request.stream;
  const auto take_before = [&](Address end) {
    const std::optional<Span> span = free_.Find({end - size, end});
    if (span && span->UsableOn(stream)) cut.range = free_.Take(span->range).front().range;
    return span && span->UsableOn(stream);
  };

  const RunDetector::Slab* slab = runs_.SlabFor(size);
  const bool as_slab = slab != nullptr;
  if (as_slab && slab->rest.size() >= size && take_before(slab->rest.end)) {
    runs_.SetRest(size, {slab->rest.begin, cut.range.begin});
    return true;
  }
  for (const StreamId owner : {stream, Shared(stream)}) {
    const Range span = free_.BestFit(size, owner);
    if (supplier_.FitsFairly(size, span) && !(as_slab && runs_.IsRestOfSlab(span.end))) {
      return free_.TakeBestFit(size, owner, cut);
    }
  }

  const auto beside_others = BeginRemapping();
  SetFence();
  CatchUp(stream);
  if (supplier_.TakeOnNewPages(request, as_slab, cut)) {
    if (as_slab) runs_.SetRest(size, {pages().Around(cut.range.begin).begin, cut.range.begin});
    return true;
  }
  // Best fit would scatter an optimizer's state among the gradients, and every border with those
  // would waste part of a page for good.
  const auto take_from_largest = [&](StreamId owner) {
    const Range span = free_.Largest(owner);
    return span.size() >= held() / 8 && take_before(span.end);
  };
  const bool taken = take_before(run_begin_) || take_from_largest(stream) ||
                     take_from_largest(Shared(stream)) || supplier_.TakeAtFrontier(request, cut);
  if (taken) run_begin_ = cut.range.begin;
  return taken;
}

absl::Status PageHeap::TryTake(const Request& request, Cut& cut) {
  const auto beside_others = BeginRemapping();
  CatchUp(request.stream);
  if (WouldBorrowUnfairly(request.size, request.stream) &&
      supplier_.TakeOnNewPages(request, /*as_slab=*/false, cut)) {
    return absl::OkStatus();
  }
  const absl::Status status = supplier_.TakeWithRoom(request, cut);
  return absl::IsResourceExhausted(status) ? TakeWhenFull(request, cut) : status;
}

absl::Status PageHeap::TakeWhenFull(const Request& request, Cut& cut) {
  if (IsSmall(request.stream)) SetFence();  // Only a settled page can be exchanged for small ones.
  CollectHeld();
  free_.RaiseAnchors();
  CatchUp(request.stream);
  return supplier_.TakeWhenFull(request, cut);
}

absl::Status PageHeap::Take(const Request& request, Cut& cut) {
  ++counts_.retries;
  // Only now is waiting worth its risk of deadlocking a collective.
  if (absl::Status waited = WaitIfUnsettled(); !waited.ok() && !absl::IsUnavailable(waited)) {
    return waited;
  }
  const auto alone = StopRemapping();
  // The last idle page may reach past the block, and must not be left out for want of addresses.
  const absl::Status room = mapper_.AddAddresses(request.size + PageSizes::kLargest);
  absl::Status status = TakeWhenFull(request, cut);
  // The guards go last, and only for a request that they may stand in the way of.
  if (absl::IsResourceExhausted(status) && held_for_guards() > Bytes() &&
      request.size <= std::max(mapper_.QueryRoom(), Bytes()) + Reusable() + held_for_guards()) {
    mapper_.DropGuards();
    status = TakeWhenFull(request, cut);
  }
  const bool left_out = absl::IsResourceExhausted(status) && IsOutOfAddresses(room) &&
                        !FindIdlePages(free_, pages(), request.stream, {}).empty();
  return left_out ? room : status;
}

std::vector<Range> PageHeap::TakeScraps(Bytes least, StreamId stream) {
  FreeSpace scraps;
  free_.ForEach(stream, least, [&](Range range) { scraps.Insert({range, stream}); });
  for (const Range page : FindIdlePages(free_, pages(), stream, {.thorough = true}))
    scraps.Take(page);
  std::vector<Range> taken;
  scraps.ForEach(stream, least, [&](Range range) { taken.push_back(range); });
  for (const Range range : taken) free_.Take(range);
  return taken;
}

bool PageHeap::TakeFromOthers(Bytes size, StreamId stream, Cut& cut) {
  if (in_flight() > Bytes()) {
    CollectHeld();
    if (free_.TakeBestFit(size, stream, cut)) return true;
  }
  return !WouldBorrowUnfairly(size, stream) && free_.TakeBestFit(size, Shared(stream), cut);
}

// PyTorch would give the block a new segment, rather than part of one that another stream left.
bool PageHeap::WouldBorrowUnfairly(Bytes size, StreamId stream) const {
  if (!supplier_.renews() || IsSmall(stream) || stream == Shared(stream)) return false;
  const Range span = free_.BestFit(size, Shared(stream));
  return !span.empty() && !supplier_.FitsFairly(size, span);
}

void PageHeap::CollectHeld() {
  for (const Span& span : timeline_.PollHeld()) {
    in_flight_ = in_flight() - span.range.size();
    --counts_.in_flight_blocks;
    free_.Insert(span);
  }
}

absl::StatusOr<Range> PageHeap::TakeAddresses(Bytes size) {
  size = RoundUp(size, Page::kSmallest);
  Cut cut;
  while (!free_.TakeBestFit(size, kUnmapped, cut)) {
    if (absl::Status status = mapper_.AddAddresses(size); !status.ok()) return status;
  }
  free_.Unlist(cut);
  return cut.range;
}

absl::StatusOr<Range> PageHeap::Fill(Range needed, Range room, StreamId stream) {
  const auto beside_others = BeginRemapping();
  SetFence();
  CatchUp(stream);
  return supplier_.Fill(needed, room, stream);
}

absl::Status PageHeap::AddSpare(Bytes size, StreamId owner) {
  const absl::StatusOr<Range> range = TakeAddresses(size);
  return range.ok() ? supplier_.AddSpare(*range, owner) : range.status();
}

void PageHeap::NoteStep() {
  runs_.NoteStep();
  supplier_.NoteStep();
  SetFence();
}

// Makes use of whatever the device has finished, and sets a fence for what it has not.
void PageHeap::CatchUp(StreamId stream) {
  CollectHeld();
  const Epoch settled = timeline_.PollSettled();
  const bool others_wait = free_.ShareSettled(settled, stream);
  if ((others_wait || mapper_.LatestInQuarantine() > settled) && timeline_.NeedsFence()) {
    RecordFence();
    free_.ShareSettled(timeline_.PollSettled(), stream);
  }
  mapper_.UnmapSettled();
}

void PageHeap::RecordFence() {
  pacer_.NoteFence();
  timeline_.PollSettled();  // Keeps the fences few.
  const Epoch epoch = timeline_.CloseEpoch();
  auto fence = Unlocked(mutex_, [&] { return driver_.MarkAllStreams(); });
  if (fence.ok()) timeline_.AddFence(epoch, *std::move(fence));
}

void PageHeap::SetFence() {
  if (timeline_.NeedsFence()) RecordFence();
}

void PageHeap::Give(Cut& cut, StreamId owner, std::vector<Timeline::StreamMarker> markers) {
  free_.Unlist(cut);
  in_flight_ = in_flight() + cut.range.size();
  ++counts_.in_flight_blocks;
  timeline_.HoldUntil({cut.range, owner, Stamp(cut.range, owner)}, std::move(markers));
}

absl::Status PageHeap::WaitForAllStreams() {
  const Epoch epoch = timeline_.CloseEpoch();
  // A block can also wait for a stream of a device that is not a peer.
  const std::vector<std::shared_ptr<Marker>> markers = timeline_.LastMarkers();
  const absl::Status status = Unlocked(mutex_, [&] {
    const absl::StatusOr<std::shared_ptr<Marker>> fence = driver_.MarkAllStreams();
    absl::Status waited = fence.ok() ? (*fence)->Wait() : fence.status();
    for (const std::shared_ptr<Marker>& marker : markers) {
      if (waited.ok()) waited = marker->Wait();
    }
    return waited;
  });
  if (!status.ok()) return status;
  timeline_.Settle(epoch);
  ++counts_.waits;
  return status;
}

absl::Status PageHeap::WaitIfUnsettled() {
  return timeline_.AllSettled() ? absl::OkStatus() : WaitForAllStreams();
}

Bytes PageHeap::Trim(Bytes floor, bool empties_cache) {
  const auto beside_others = BeginRemapping();
  CollectHeld();
  free_.RaiseAnchors();
  free_.ShareSettled(timeline_.PollSettled(), kAnyStream);
  supplier_.NoteTrim(empties_cache);
  if (empties_cache) runs_.NoteEmptiedCache();
  std::vector<Range> chosen;
  Bytes left = held();
  for (const StreamId owner : {kAnyStream, Small(kAnyStream)}) {
    for (const Range page : FindIdlePages(free_, pages(), owner, {.thorough = true})) {
      if (left - page.size() < floor) continue;
      chosen.push_back(page);
      left -= page.size();
    }
  }
  return mapper_.Release(chosen);
}

Bytes PageHeap::Scraps() {
  CollectHeld();
  return free_.Sum([&](Range span) { return span.size() - pages().Within(span).size(); });
}

Bytes PageHeap::Reusable() const {
  Bytes total;
  for (const Span& span : free_.All()) {
    if (!IsUnmapped(span.owner)) total += span.range.size();
  }
  return total;
}

ArenaCounts PageHeap::counts() const {
  ArenaCounts counts = counts_;
  counts.pages_created = mapper_.pages_created();
  counts.pages_released = mapper_.pages_released();
  return counts;
}

absl::Status PageHeap::GrantAccessAgain(absl::FunctionRef<absl::Status(Range)> grant) {
  const auto alone = StopRemapping();
  absl::Status status;
  for (const Range run : MappedRuns()) {
    status.Update(Unlocked(mutex_, [&] { return grant(run); }));
  }
  return status;
}

absl::Status PageHeap::CheckInvariants(std::vector<Range> taken) const {
  if (absl::Status status = free_.CheckInvariants(); !status.ok()) return status;

  // Every mapped byte is taken, free or in flight, and only one of them.
  FreeSpace rest;
  Bytes in_pages;
  for (const Range run : MappedRuns()) {
    rest.Insert({run, kAnyStream});
    in_pages += run.size();
  }
  const auto cut = [&](Range range) {
    Bytes found;
    for (const Span& span : rest.Take(range)) found += span.range.size();
    return found;
  };
  for (const Span& span : mapper_.quarantine()) {
    if (cut(span.range) != Bytes()) return absl::InternalError("a page is in quarantine");
  }
  Bytes accounted = in_flight();
  for (const Span& span : free_.All()) {
    if (!IsUnmapped(span.owner)) {
      taken.push_back(span.range);
    } else if (cut(span.range) != Bytes()) {
      return absl::InternalError("a page is out of reach");
    }
  }
  for (const Range range : taken) {
    if (cut(range) != range.size()) return absl::InternalError("ranges overlap, or lack a page");
    accounted += range.size();
  }
  if (accounted != in_pages || in_pages + mapper_.guards().held() != held()) {
    return absl::InternalError("the held bytes do not add up");
  }
  return absl::OkStatus();
}

}  // namespace gpumem
