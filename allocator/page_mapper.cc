#include "allocator/page_mapper.h"

#include <algorithm>
#include <string_view>
#include <utility>

namespace gpumem {
namespace {

constexpr std::string_view kOverLimit = "over the limit";

Epoch LatestEpoch(const std::vector<Span>& spans) {
  Epoch latest = 0;
  for (const Span& span : spans) latest = std::max(latest, span.epoch);
  return latest;
}

}  // namespace

bool IsOverLimit(const absl::Status& status) {
  return absl::IsResourceExhausted(status) && status.message() == kOverLimit;
}

absl::Status PageMapper::AddAddresses(Bytes size) {
  // Where addresses are scarce, reservations that have proved too small make room for a larger one.
  for (const Range range : free_.LargestOf(Small(kUnmapped), Bytes(), SIZE_MAX)) {
    free_.Take(range);
    free_.Insert({range, kUnmapped});
  }
  if (free_.Largest(kUnmapped).size() >= size) return absl::OkStatus();
  for (const Range range : addresses_.Usable()) {
    if (Unlocked(mutex_, [&] { return guards_.AnyWithin(range); })) continue;
    const std::optional<Span> span = free_.Find(range);
    const Range reserved = span && span->owner == kUnmapped ? addresses_.Forget(range) : Range();
    if (reserved.empty()) continue;
    free_.Take(range);
    Unlocked(mutex_, [&] { addresses_.GiveBack(reserved); });
  }
  const absl::StatusOr<Range> added = Unlocked(mutex_, [&] { return addresses_.Grow(size); });
  if (added.ok()) free_.Insert({*added, kUnmapped});
  return added.status();
}

Bytes PageMapper::QueryRoom() {
  const absl::StatusOr<Bytes> unused = Unlocked(mutex_, [&] { return driver_.FreeMemory(); });
  return std::min(unused.value_or(capacity_), ceiling() - held());
}

// The last of a device is for blocks.
bool PageMapper::HasRoomForGuards() const { return ceiling() - held() - in_transit_ >= MiB(64); }

void PageMapper::DropGuards() {
  QuarantineLeftMapped();  // First, since unmapping them would add guards again.
  UnmapSettled();
  Unlocked(mutex_, [&] { guards_.RemoveShared(); });
}

absl::Status PageMapper::Back(const Placement& placement, StreamId stream) {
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
    if (piece.donor) pages.back() = Detach(*piece.donor, donor_spans);
  }
  in_transit_ += placement.created;
  const bool has_room = HasRoomForGuards();
  const Mapping result = Unlocked(mutex_, [&] { return MapPages(placement, pages, has_room); });
  in_transit_ -= placement.created;

  if (!result.status.ok()) {
    for (size_t i = 0; i < pages.size(); ++i) {
      if (pages[i]) pages_.Insert(*placement.pieces[i].donor, *std::move(pages[i]));
    }
    for (const Span& span : donor_spans) free_.Insert(span);
    for (const Span& span : claimed) free_.Insert(span);
    if (!result.mapped.empty()) quarantine_.push_back(free_.Take(result.mapped).front());
    UnmapSettled();
    return result.status;
  }

  for (size_t i = 0; i < pages.size(); ++i) {
    pages_.Insert(placement.pieces[i].range.begin, *std::move(pages[i]));
  }
  pages_created_ += std::ssize(pages) - placement.moved;
  in_pages_ = in_pages_.load() + placement.created;
  for (const Span& old : donor_spans) Retire(old);
  // Work queued on a moved page's old address is pending at its new one too.
  const Epoch epoch = LatestEpoch(donor_spans);
  free_.Insert({{extent.begin, placement.block.begin}, stream, epoch});
  free_.Insert({{placement.block.end, extent.end}, stream, epoch});
  return absl::OkStatus();
}

absl::Status PageMapper::CreatePages(const Placement& placement,
                                     std::vector<std::optional<Page>>& pages) {
  // A hopeless request must not take the whole device from its neighbours on the way to failing.
  if (std::ssize(pages) - placement.moved > 4) {
    const absl::StatusOr<Bytes> free = driver_.FreeMemory();
    if (free.ok() && *free < placement.created)
      return absl::ResourceExhaustedError("out of memory");
  }
  for (size_t i = 0; i < pages.size(); ++i) {
    if (pages[i]) continue;
    absl::StatusOr<Page> page = driver_.CreatePage(placement.pieces[i].range.size());
    if (!page.ok()) return page.status();
    pages[i] = *std::move(page);
  }
  return absl::OkStatus();
}

absl::Status PageMapper::ClaimFromGuards(const Placement& placement,
                                         const std::vector<std::optional<Page>>& pages) {
  std::vector<Guards::MappedPage> claimed;
  for (size_t i = 0; i < pages.size(); ++i) {
    claimed.push_back({placement.pieces[i].range});
    if (const std::optional<Page>& page = pages[i]; page && placement.guarded) {
      claimed.back().handle = page->handle();
    }
  }
  return guards_.Claim(claimed);
}

PageMapper::Mapping PageMapper::MapPages(const Placement& placement,
                                         std::vector<std::optional<Page>>& pages, bool has_room) {
  const Range all{placement.pieces.front().range.begin, placement.pieces.back().range.end};
  Mapping result{CreatePages(placement, pages), {all.begin, all.begin}};
  if (result.status.ok()) result.status = ClaimFromGuards(placement, pages);
  const bool claimed = result.status.ok();
  for (size_t i = 0; i < pages.size() && result.status.ok(); ++i) {
    result.status = driver_.Map(placement.pieces[i].range, *pages[i]);
    if (result.status.ok()) result.mapped.end = placement.pieces[i].range.end;
  }
  if (result.status.ok()) result.status = driver_.GrantAccess(all);

  if (result.status.ok()) {
    for (const auto& [range, donor] : placement.pieces) {
      if (donor) guards_.ForgetHandles({*donor, *donor + range.size()});
    }
    guards_.NoteMapped(all, has_room);
    return result;
  }
  guards_.ForgetHandles(all);
  if (claimed && result.mapped != all) guards_.NoteUnmapped({result.mapped.end, all.end}, has_room);
  for (size_t i = 0; i < pages.size(); ++i) {
    if (!placement.pieces[i].donor) pages[i].reset();
  }
  return result;
}

Page PageMapper::Detach(Address address, std::vector<Span>& old_spans) {
  Page page = pages_.Extract(address);
  // An idle page lies within one span.
  old_spans.push_back(free_.Take({address, address + page.size()}).front());
  return page;
}

bool PageMapper::FollowsABlock(Address address) const {
  constexpr Bytes kFurthestOverread = KiB(128);
  if (pages_.Around(address - Bytes(1)).empty()) return false;
  const std::optional<Span> below = free_.Find({address - kFurthestOverread, address});
  return !below || !below->SettledBy(timeline_.PollSettled());
}

void PageMapper::Retire(const Span& old) {
  if (FollowsABlock(old.range.begin)) {
    left_mapped_.push_back(old);
  } else {
    quarantine_.push_back(old);
  }
}

void PageMapper::QuarantineLeftMapped() {
  quarantine_.insert(quarantine_.end(), left_mapped_.begin(), left_mapped_.end());
  left_mapped_.clear();
}

Epoch PageMapper::LatestInQuarantine() const { return LatestEpoch(quarantine_); }

void PageMapper::UnmapSettled() {
  // A few in turn, so that a call takes the same time however many there are.
  for (size_t count = std::min<size_t>(left_mapped_.size(), 4); count > 0; --count) {
    const Span old = left_mapped_.front();
    left_mapped_.pop_front();
    Retire(old);
  }
  const Epoch settled = timeline_.PollSettled();
  FreeSpace ready;  // Joins neighbours, so that one call unmaps them.
  std::erase_if(quarantine_, [&](const Span& span) {
    if (span.epoch <= settled) ready.Insert({span.range, Unmapped(span.owner)});
    return span.epoch <= settled;
  });
  for (const Span& span : ready.All()) {
    const bool has_room = HasRoomForGuards();
    const bool unmapped = Unlocked(mutex_, [&] {
      if (!driver_.Unmap(span.range).ok()) return false;
      guards_.NoteUnmapped(span.range, has_room);
      return true;
    });
    if (unmapped) {
      free_.Insert(span);
    } else {
      quarantine_.push_back(span);
    }
  }
  if (guards_.any_stray()) Unlocked(mutex_, [&] { guards_.RemoveStrays(); });
}

Bytes PageMapper::Release(std::span<const Range> pages) {
  std::vector<Page> released;
  Bytes total;
  for (const Range page : pages) {
    released.push_back(Detach(page.begin, quarantine_));
    quarantine_.back().epoch = 0;  // Its span's may be that of a later free beside it.
    total += page.size();
  }
  in_pages_ = in_pages_.load() - total;
  pages_released_ += std::ssize(released);
  in_transit_ += total;
  QuarantineLeftMapped();  // An old address would keep a released page's memory.
  Unlocked(mutex_, [&] {
    for (const Range page : pages) guards_.ForgetHandles(page);
  });
  UnmapSettled();
  Unlocked(mutex_, [&] { released.clear(); });
  in_transit_ -= total;
  return total;
}

}  // namespace gpumem
