#include "driver/bookkeeping_device.h"

#include <algorithm>
#include <iterator>

#include "driver/call_costs.h"

namespace gpumem {

class BookkeepingDevice::LaggingMarker final : public Marker {
 public:
  LaggingMarker(BookkeepingDevice& device, int64_t number, int64_t launches, bool is_fence)
      : device_(device), number_(number), due_(launches + kLag), is_fence_(is_fence) {}

  bool Reached() override {
    const MutexLock lock(device_.mutex_);
    return awaited_ || device_.launches_ >= due_ || device_.last_awaited_fence_ >= number_;
  }

  absl::Status Wait() override {
    const MutexLock lock(device_.mutex_);
    ++device_.calls_.waits;
    awaited_ = true;
    if (is_fence_) device_.last_awaited_fence_ = std::max(device_.last_awaited_fence_, number_);
    return absl::OkStatus();
  }

 private:
  BookkeepingDevice& device_;
  const int64_t number_;
  const int64_t due_;
  const bool is_fence_;
  bool awaited_ = false;  // Under the device's lock.
};

void BookkeepingDevice::NoteLaunch() {
  const MutexLock lock(mutex_);
  ++launches_;
}

Bytes BookkeepingDevice::peak_held() const {
  const MutexLock lock(mutex_);
  return peak_held_;
}

int64_t BookkeepingDevice::mappings() const {
  const MutexLock lock(mutex_);
  return std::ssize(mappings_);
}

DriverCalls BookkeepingDevice::calls() const {
  const MutexLock lock(mutex_);
  return calls_;
}

absl::StatusOr<Range> BookkeepingDevice::ReserveAddresses(Bytes size) {
  const MutexLock lock(mutex_);
  ++calls_.reservations;
  const Range range{unreserved_, unreserved_ + size};
  // With a gap, since the driver does not promise that reservations touch.
  unreserved_ = RoundUp(range.end, GiB(1)) + GiB(1);
  return range;
}

absl::StatusOr<Page> BookkeepingDevice::CreatePage(Bytes size) {
  const MutexLock lock(mutex_);
  const auto handle = static_cast<uint64_t>(++calls_.creates);
  if (size > capacity_ - held_) return absl::ResourceExhaustedError("the device is full");
  calls_.modelled_time += call_costs::kCreate;
  held_ += size;
  peak_held_ = std::max(peak_held_, held_);
  pages_.emplace(handle, PhysicalPage{size});
  return Page(*this, handle, size);
}

absl::StatusOr<Bytes> BookkeepingDevice::FreeMemory() {
  const MutexLock lock(mutex_);
  return capacity_ - held_;
}

absl::Status BookkeepingDevice::Map(Range range, const Page& page) {
  const MutexLock lock(mutex_);
  ++calls_.maps;
  PhysicalPage& physical = pages_.at(page.handle());
  const auto after = mappings_.lower_bound(range.end);
  const bool overlaps = after != mappings_.begin() && std::prev(after)->second.end > range.begin;
  if (overlaps || range.size() != physical.size) {
    return absl::InvalidArgumentError("a mapping must be one whole page, at unmapped addresses");
  }
  calls_.modelled_time += call_costs::kMap;
  ++physical.references;
  mappings_.emplace_hint(after, range.begin, Mapping{range.end, page.handle()});
  return absl::OkStatus();
}

absl::Status BookkeepingDevice::GrantAccess(Range range) {
  const MutexLock lock(mutex_);
  ++calls_.grants;
  const int64_t count = CountMappings(range);
  if (count == 0) return absl::InvalidArgumentError("access is granted to whole, mapped pages");
  calls_.modelled_time += call_costs::kGrant * count;
  return absl::OkStatus();
}

absl::Status BookkeepingDevice::Unmap(Range range) {
  const MutexLock lock(mutex_);
  ++calls_.unmaps;
  const int64_t count = CountMappings(range);
  if (count == 0) return absl::InvalidArgumentError("only whole, mapped pages can be unmapped");
  calls_.modelled_time += call_costs::kUnmap * count;
  auto mapping = mappings_.find(range.begin);
  for (int64_t i = 0; i < count; ++i) {
    DropReference(mapping->second.handle);
    mapping = mappings_.erase(mapping);
  }
  return absl::OkStatus();
}

absl::StatusOr<std::shared_ptr<Marker>> BookkeepingDevice::MarkStream(const Stream& /*stream*/) {
  const MutexLock lock(mutex_);
  ++calls_.stream_marks;
  return std::make_shared<LaggingMarker>(*this, ++markers_, launches_, /*is_fence=*/false);
}

absl::StatusOr<std::shared_ptr<Marker>> BookkeepingDevice::MarkAllStreams() {
  const MutexLock lock(mutex_);
  ++calls_.device_marks;
  return std::make_shared<LaggingMarker>(*this, ++markers_, launches_, /*is_fence=*/true);
}

void BookkeepingDevice::ReleasePage(uint64_t handle) {
  const MutexLock lock(mutex_);
  ++calls_.releases;
  calls_.modelled_time += call_costs::kRelease;
  DropReference(handle);
}

void BookkeepingDevice::DropReference(uint64_t handle) {
  const auto page = pages_.find(handle);
  if (--page->second.references > 0) return;
  held_ -= page->second.size;
  pages_.erase(page);
}

int64_t BookkeepingDevice::CountMappings(Range range) const {
  int64_t count = 0;
  Address covered = range.begin;
  for (auto mapping = mappings_.find(covered);
       covered < range.end && mapping != mappings_.end() && mapping->first == covered; ++mapping) {
    covered = mapping->second.end;
    ++count;
  }
  return covered == range.end ? count : 0;
}

}  // namespace gpumem
