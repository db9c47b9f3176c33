#include "allocator/guards.h"

#include <algorithm>
#include <iterator>
#include <utility>

namespace gpumem {

absl::Status Guards::Claim(std::span<const MappedPage> pages) {
  const MutexLock lock(mutex_);
  while (true) {
    const auto after = guards_.lower_bound(pages.back().range.end);
    if (after == guards_.begin() || std::prev(after)->second.end <= pages.front().range.begin)
      break;
    if (absl::Status status = RemoveAt(std::prev(after)->first); !status.ok()) return status;
  }
  for (const MappedPage& page : pages) pages_by_end_.emplace(page.range.end, page);
  return absl::OkStatus();
}

void Guards::NoteMapped(Range range, bool has_room) {
  const MutexLock lock(mutex_);
  AddAt(range.end, has_room);
  // The run below may have had a guard that reached this far.
  if (const auto above = pages_by_end_.upper_bound(range.begin); above != pages_by_end_.begin()) {
    AddAt(std::prev(above)->first, has_room);
  }
  ReleaseIfUnused();
}

void Guards::NoteUnmapped(Range range, bool has_room) {
  const MutexLock lock(mutex_);
  pages_by_end_.erase(pages_by_end_.upper_bound(range.begin), pages_by_end_.upper_bound(range.end));
  if (guards_.contains(range.end) && !RemoveAt(range.end).ok()) {
    guards_.at(range.end).is_stray = true;
    any_stray_ = true;
  }
  AddAt(range.begin, has_room);
  ReleaseIfUnused();
}

void Guards::ForgetHandles(Range range) {
  const MutexLock lock(mutex_);
  for (auto page = pages_by_end_.upper_bound(range.begin);
       page != pages_by_end_.end() && page->first <= range.end; ++page) {
    page->second.handle.reset();
  }
}

void Guards::RemoveStrays() {
  const MutexLock lock(mutex_);
  any_stray_ = false;
  for (const auto& [begin, guard] : absl::btree_map<Address, Guard>(guards_)) {
    if (guard.is_stray && !RemoveAt(begin).ok()) any_stray_ = true;
  }
  ReleaseIfUnused();
}

void Guards::RemoveShared() {
  const MutexLock lock(mutex_);
  for (const auto& [begin, guard] : absl::btree_map<Address, Guard>(guards_)) {
    if (guard.is_shared) RemoveAt(begin).IgnoreError();
  }
  ReleaseIfUnused();
}

bool Guards::AnyWithin(Range range) const {
  const MutexLock lock(mutex_);
  return guards_.lower_bound(range.begin) != guards_.upper_bound(range.end);
}

void Guards::AddAt(Address address, bool has_room) {
  const auto last = pages_by_end_.find(address);
  if (last == pages_by_end_.end() || guards_.contains(address)) return;
  const auto& [range, handle] = last->second;
  Address gap_end = addresses_.Around(range.begin).end;
  if (const auto next = std::next(last); next != pages_by_end_.end()) {
    gap_end = std::min(gap_end, next->second.range.begin);
  }
  if (const auto stray = guards_.upper_bound(address); stray != guards_.end()) {
    gap_end = std::min(gap_end, stray->first);
  }
  if (!handle || gap_end <= address) return;

  const bool is_shared = address + range.size() > gap_end;
  if (is_shared && !shared_page_) {
    if (!has_room) return;
    absl::StatusOr<Page> page = driver_.CreatePage(Page::kSmallest);
    if (!page.ok()) return;
    shared_page_ = *std::move(page);
    held_ = Page::kSmallest;
  }
  const Page page = is_shared ? Page::Borrowed(shared_page_->handle(), Page::kSmallest)
                              : Page::Borrowed(*handle, range.size());
  const Range place{address, address + page.size()};
  if (!driver_.Map(place, page).ok()) return;
  guards_.emplace(address, Guard{place.end, is_shared});
  sharing_ += is_shared ? 1 : 0;
  ++added_;
  driver_.GrantAccess(place).IgnoreError();
}

absl::Status Guards::RemoveAt(Address address) {
  const Guard guard = guards_.at(address);
  absl::Status status = driver_.Unmap({address, guard.end});
  if (!status.ok()) return status;
  guards_.erase(address);
  sharing_ -= guard.is_shared ? 1 : 0;
  return status;
}

void Guards::ReleaseIfUnused() {
  if (sharing_ > 0) return;
  shared_page_.reset();
  held_ = Bytes();
}

}  // namespace gpumem
