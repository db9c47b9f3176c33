#include "allocator/page_heap.h"

#include <algorithm>
#include <iterator>
#include <string_view>
#include <utility>

#include "allocator/page_mapper.h"
#include "allocator/placement.h"

namespace gpumem {
namespace {

constexpr std::string_view kOverLimit = "over the limit";

Epoch LatestEpoch(const std::vector<Span>& spans) {
  Epoch latest = 0;
  for (const Span& span : spans) latest = std::max(latest, span.epoch);
  return latest;
}

// The fine pages that `placement` would move, if they are many.
std::vector<Range> FineDonors(const Placement& placement, PageSizes sizes) {
  constexpr size_t kMany = 4;
  std::vector<Range> pages;
  for (const auto& [range, donor] : placement.pieces) {
    if (donor && sizes.IsFine(range.size())) pages.push_back({*donor, *donor + range.size()});
  }
  if (pages.size() < kMany) pages.clear();
  return pages;
}

}  // namespace

bool IsOverLimit(const absl::Status& status) {
  return absl::IsResourceExhausted(status) && status.message() == kOverLimit;
}

std::shared_lock<std::shared_mutex> PageHeap::BeginRemapping() {
  return Unlocked(mutex_, [&] { return std::shared_lock(remapping_); });
}

std::unique_lock<std::shared_mutex> PageHeap::StopRemapping() {
  return Unlocked(mutex_, [&] { return std::unique_lock(remapping_); });
}

bool PageHeap::TakeInRun(Bytes size, StreamId stream, Bytes unused, Cut& cut) {
  const auto take_at = [&](Address begin) {
    const std::optional<Span> span = free_.Find({begin, begin + size});
    if (!span || !span->UsableOn(stream)) return false;
    cut.range = free_.Take(span->range).front().range;
    run_end_ = cut.range.end;
    return true;
  };
  if (take_at(run_end_)) return true;
  for (const StreamId owner : {stream, Shared(stream)}) {
    const Range span = free_.Largest(owner);
    if (span.size() >= held() / 8 && take_at(span.begin)) return true;
  }

  const auto beside_others = BeginRemapping();
  CatchUp(stream);
  free_.AdoptNeighbours(stream);
  const std::optional<Placement> placement =
      PlaceAtFrontier(free_, pages_, size, stream, SizesFor(size, stream, Bytes()));
  if (!placement) return false;
  if (placement->pieces.empty()) return take_at(placement->block.begin);
  // Holes that no move can gather are worth filling, once they are many.
  if (placement->created > Bytes() && unused > held() / 16 && TakeIdle(size, stream, cut)) {
    return true;
  }
  cut.range = placement->block;
  run_end_ = cut.range.end;
  return BackRequest(*placement, stream).ok();
}

absl::Status PageHeap::TryTake(Bytes size, StreamId stream, Bytes small_in_use, Cut& cut) {
  const auto beside_others = BeginRemapping();
  const absl::Status status =
      TakeByMapping(size, stream, SizesFor(size, stream, small_in_use), cut);
  // Other processes can fill the device at any time. The smallest pages may still fit.
  return absl::IsResourceExhausted(status) ? TakeByMapping(size, stream, {}, cut) : status;
}

absl::Status PageHeap::Take(Bytes size, StreamId stream, Cut& cut) {
  if (absl::Status status = TryTake(size, stream, Bytes(), cut);
      !absl::IsResourceExhausted(status)) {
    return status;
  }
  ++counts_.retries;
  // The device is full. Only now is waiting worth its risk of deadlocking a collective.
  if (absl::Status waited = WaitIfUnsettled(); !waited.ok() && !absl::IsUnavailable(waited)) {
    return waited;
  }
  const auto alone = StopRemapping();
  // The last idle page may reach past the block, and must not be left out for want of addresses.
  const Bytes roomy = size + PageSizes::kLargest;
  absl::Status room;
  if (free_.Largest(kUnmapped).size() < roomy) room = AddAddresses(roomy);
  const absl::Status status = TakeByMapping(size, stream, {}, cut);
  const bool left_out =
      absl::IsResourceExhausted(status) && IsOutOfAddresses(room) && IdlePages({}) > Bytes();
  return left_out ? room : status;
}

std::vector<Range> PageHeap::TakeScraps(Bytes least, StreamId stream) {
  FreeSpace scraps;
  free_.ForEach(stream, least, [&](Range range) { scraps.Insert({range, stream}); });
  for (const Range page : FindIdlePages(free_, pages_, stream)) scraps.Take(page);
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
  return free_.TakeBestFit(size, Shared(stream), cut);
}

void PageHeap::CollectHeld() {
  for (const Span& span : timeline_.PollHeld()) {
    in_flight_ = in_flight() - span.range.size();
    --counts_.in_flight_blocks;
    free_.Insert(span);
  }
}

absl::Status PageHeap::TakeByMapping(Bytes size, StreamId stream, PageSizes sizes, Cut& cut) {
  CatchUp(stream);
  std::optional<Placement> placement;
  // Replacing fine pages by large ones costs less than moving them once, and they will move again.
  bool may_renew = shapes_vary_ && !IsSmall(stream);
  while (true) {
    if (TakeIdle(size, stream, cut)) return absl::OkStatus();
    free_.AdoptNeighbours(Large(stream));
    free_.AdoptNeighbours(Small(stream));
    if (free_.TakeBestFit(size, stream, cut)) return absl::OkStatus();

    placement = Place(free_, pages_, size, stream, sizes);
    if (!placement) {
      if (absl::Status status = AddAddresses(size); !status.ok()) return status;
    } else if (std::vector<Range> fine = FineDonors(*placement, sizes);
               std::exchange(may_renew, false) && !fine.empty()) {
      sizes.renewable = ReleaseForRenewal(std::move(fine));
    } else {
      break;
    }
  }
  cut.range = placement->block;
  return BackRequest(*placement, stream);
}

absl::Status PageHeap::AddAddresses(Bytes size) {
  // Where addresses are scarce, reservations that have proved too small make room for a larger one.
  for (const Range range : addresses_.Usable()) {
    const std::optional<Span> span = free_.Find(range);
    if (!span || span->owner != kUnmapped || !addresses_.Forget(range)) continue;
    free_.Take(range);
    Unlocked(mutex_, [&] { addresses_.GiveBack(range); });
  }
  const absl::StatusOr<Range> added = Unlocked(mutex_, [&] { return addresses_.Grow(size); });
  if (added.ok()) free_.Insert({*added, kUnmapped});
  return added.status();
}

absl::StatusOr<Range> PageHeap::TakeAddresses(Bytes size) {
  size = RoundUp(size, Page::kSmallest);
  Cut cut;
  while (!free_.TakeBestFit(size, kUnmapped, cut)) {
    if (absl::Status status = AddAddresses(size); !status.ok()) return status;
  }
  free_.Unlist(cut);
  return cut.range;
}

absl::Status PageHeap::Fill(Range range, StreamId stream) {
  const auto beside_others = BeginRemapping();
  CatchUp(stream);
  free_.Insert({range, kUnmapped});
  const std::vector<Range> idle = FindIdlePages(free_, pages_, stream);
  return BackRequest(PlaceAt(range, idle, SizesFor(range.size(), stream, Bytes())), stream);
}

absl::Status PageHeap::AddSpare(Bytes size, StreamId owner) {
  const absl::StatusOr<Range> range = TakeAddresses(size);
  if (!range.ok()) return range.status();
  free_.Insert({*range, kUnmapped});
  const absl::Status status = Back(PlaceAt(*range, {}, SizesFor(size, owner, Bytes())), owner);
  if (status.ok()) free_.Insert({*range, owner});
  return status;
}

PageSizes PageHeap::SizesFor(Bytes size, StreamId owner, Bytes small_in_use) const {
  return IsSmall(owner) ? PageSizes::ForSmallBlocks(small_in_use, held(), ceiling())
                        : PageSizes::For(size, held(), ceiling(), shapes_vary_);
}

// Makes use of whatever the device has finished, and sets a fence for what it has not.
void PageHeap::CatchUp(StreamId stream) {
  CollectHeld();
  const Epoch settled = timeline_.PollSettled();
  const bool others_wait = free_.ShareSettled(settled, stream);
  if ((others_wait || LatestEpoch(quarantine_) > settled) && timeline_.NeedsFence()) {
    RecordFence();
    free_.ShareSettled(timeline_.PollSettled(), stream);
  }
  UnmapSettled();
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

absl::Status PageHeap::BackRequest(const Placement& placement, StreamId stream) {
  if (absl::Status status = Back(placement, stream); !status.ok()) return status;
  pages_moved_ += std::ranges::count_if(
      placement.pieces, [](const Placement::Piece& piece) { return piece.donor.has_value(); });
  created_ += placement.created;
  return absl::OkStatus();
}

// Takes the block out of the free space and maps its pieces. After a failure, everything is as it
// was.
absl::Status PageHeap::Back(const Placement& placement, StreamId stream) {
  const Bytes limit = limit_;
  if (placement.created > std::max(limit - held() - in_transit_, Bytes())) {
    // A limit that the device cannot reach is not what is in the way.
    return absl::ResourceExhaustedError(limit < capacity_ ? kOverLimit : "out of memory");
  }
  const Range extent{std::min(placement.block.begin, placement.pieces.front().range.begin),
                     std::max(placement.block.end, placement.pieces.back().range.end)};
  const std::vector<Span> claimed = free_.Take(extent);
  std::vector<Span> donor_spans;
  std::vector<std::optional<Page>> pages;
  for (const Placement::Piece& piece : placement.pieces) {
    pages.emplace_back();
    if (piece.donor) pages.back() = DetachPage(*piece.donor, donor_spans);
  }
  in_transit_ += placement.created;
  const MappingResult result =
      Unlocked(mutex_, [&] { return MapPages(driver_, placement, pages); });
  in_transit_ -= placement.created;

  if (!result.status.ok()) {
    for (size_t i = 0; i < pages.size(); ++i) {
      if (pages[i]) pages_.emplace(*placement.pieces[i].donor, *std::move(pages[i]));
    }
    for (const Span& span : donor_spans) free_.Insert(span);
    for (const Span& span : claimed) free_.Insert(span);
    if (!result.mapped.empty()) quarantine_.push_back(free_.Take(result.mapped).front());
    UnmapSettled();
    return result.status;
  }

  for (size_t i = 0; i < pages.size(); ++i) {
    pages_.emplace(placement.pieces[i].range.begin, *std::move(pages[i]));
    if (!placement.pieces[i].donor) ++counts_.pages_created;
  }
  held_ = held() + placement.created;
  quarantine_.insert(quarantine_.end(), donor_spans.begin(), donor_spans.end());
  // Work queued on a moved page's old address is pending at its new one too.
  const Epoch epoch = LatestEpoch(donor_spans);
  free_.Insert({{extent.begin, placement.block.begin}, stream, epoch});
  free_.Insert({{placement.block.end, extent.end}, stream, epoch});
  return absl::OkStatus();
}

Page PageHeap::DetachPage(Address address, std::vector<Span>& old_spans) {
  Page page = std::move(pages_.extract(address).mapped());
  // An idle page lies within one span.
  old_spans.push_back(free_.Take({address, address + page.size()}).front());
  return page;
}

void PageHeap::UnmapSettled() {
  const Epoch settled = timeline_.PollSettled();
  FreeSpace ready;  // Joins neighbours, so that one call unmaps them.
  std::erase_if(quarantine_, [&](const Span& span) {
    if (span.epoch <= settled) ready.Insert({span.range, kUnknownStream});
    return span.epoch <= settled;
  });
  for (const Span& span : ready.All()) {
    const Range range = span.range;
    if (Unlocked(mutex_, [&] { return driver_.Unmap(range); }).ok()) {
      free_.Insert({range, kUnmapped});
    } else {
      quarantine_.push_back(span);
    }
  }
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

Bytes PageHeap::Trim(Bytes floor) {
  const auto beside_others = BeginRemapping();
  CollectHeld();
  free_.ShareSettled(timeline_.PollSettled(), kAnyStream);
  std::vector<Range> pages;
  Bytes left = held();
  for (const StreamId owner : {kAnyStream, Small(kAnyStream)}) {
    for (const Range page : FindIdlePages(free_, pages_, owner)) {
      if (left - page.size() < floor) continue;
      pages.push_back(page);
      left -= page.size();
    }
  }
  return Release(pages);
}

Bytes PageHeap::ReleaseForRenewal(std::vector<Range> pages) {
  // On a crowded device, another process could take the memory before it is created again.
  const absl::StatusOr<Bytes> unused = Unlocked(mutex_, [&] { return driver_.FreeMemory(); });
  if (!unused.ok() || std::min(*unused, ceiling() - held()) < held() / 8) return {};
  SetFence();
  const Epoch settled = timeline_.PollSettled();
  std::erase_if(pages, [&](Range page) {
    // The lock was released, so the page itself may have gone.
    const auto present = pages_.find(page.begin);
    const std::optional<Span> span = free_.Find(page);
    return present == pages_.end() || present->second.size() != page.size() || !span ||
           !span->SettledBy(settled);
  });
  return Release(pages);
}

Bytes PageHeap::Release(std::span<const Range> pages) {
  std::vector<Page> released;
  Bytes total;
  for (const Range page : pages) {
    released.push_back(DetachPage(page.begin, quarantine_));
    quarantine_.back().epoch = 0;  // Its span's may be that of a later free beside it.
    total += page.size();
  }
  held_ = held() - total;
  counts_.pages_released += std::ssize(released);
  in_transit_ += total;
  UnmapSettled();
  Unlocked(mutex_, [&] { released.clear(); });
  in_transit_ -= total;
  return total;
}

Bytes PageHeap::IdlePages(const std::vector<Span>& lent) {
  CollectHeld();
  FreeSpace unused;
  for (const std::vector<Span>& spans : {free_.All(), lent}) {
    for (const Span& span : spans) unused.Insert({span.range, kAnyStream});
  }
  Bytes total;
  for (const Range page : FindIdlePages(unused, pages_, kAnyStream)) total += page.size();
  return total;
}

std::vector<Range> PageHeap::MappedRuns() const {
  std::vector<Range> runs;
  for (const auto& [address, page] : pages_) {
    if (runs.empty() || runs.back().end != address) runs.push_back({address, address});
    runs.back().end += page.size();
  }
  return runs;
}

std::vector<LentBlock::Piece> PageHeap::PagesUnder(Range taken) const {
  std::vector<LentBlock::Piece> under;
  for (auto page = std::prev(pages_.upper_bound(taken.begin));
       page != pages_.end() && page->first < taken.end; ++page) {
    under.push_back({{page->first, page->first + page->second.size()}, page->second.handle()});
  }
  return under;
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
  for (const Range run : MappedRuns()) rest.Insert({run, kAnyStream});
  const auto cut = [&](Range range) {
    Bytes found;
    for (const Span& span : rest.Take(range)) found += span.range.size();
    return found;
  };
  for (const Span& span : quarantine_) {
    if (cut(span.range) != Bytes()) return absl::InternalError("a page is in quarantine");
  }
  Bytes accounted = in_flight();
  for (const Span& span : free_.All()) {
    if (span.owner != kUnmapped) taken.push_back(span.range);
    if (span.owner == kUnmapped && cut(span.range) != Bytes()) {
      return absl::InternalError("a page is out of reach");
    }
  }
  for (const Range range : taken) {
    if (cut(range) != range.size()) return absl::InternalError("ranges overlap, or lack a page");
    accounted += range.size();
  }
  Bytes in_pages;
  for (const auto& [address, page] : pages_) in_pages += page.size();
  if (accounted != held() || in_pages != held()) {
    return absl::InternalError("the held bytes do not add up");
  }
  return absl::OkStatus();
}

}  // namespace gpumem
