#include "tests/allocator/random/lazy_gpus.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "absl/strings/str_cat.h"

namespace gpumem {

class LazyGpus::Fence final : public Marker {
 public:
  using Hook = std::function<absl::Status()>;

  Fence(LazyGpus& gpus, std::vector<Event> events, Hook before_wait)
      : gpus_(gpus), events_(std::move(events)), before_wait_(std::move(before_wait)) {}

  bool Reached() override {
    const std::scoped_lock lock(gpus_.mutex_);
    return std::ranges::all_of(
        events_, [&](Event event) { return gpus_.queues_[event.stream].finished >= event.queued; });
  }

  absl::Status Wait() override {
    if (absl::Status status = before_wait_(); !status.ok()) return status;
    const std::scoped_lock lock(gpus_.mutex_);
    for (const Event event : events_) gpus_.RunUntil(event);
    return absl::OkStatus();
  }

 private:
  LazyGpus& gpus_;
  const std::vector<Event> events_;
  const Hook before_wait_;
};

class LazyGpus::Device final : public FakeDevice {
 public:
  Device(LazyGpus& gpus, int ordinal, Bytes capacity)
      : FakeDevice(capacity), gpus_(gpus), ordinal_(ordinal) {}

  absl::StatusOr<std::shared_ptr<Marker>> MarkStream(const Stream& marked) override {
    return MarkWhere([&](int stream) { return IdOf(stream) == marked.id; });
  }

  absl::StatusOr<std::shared_ptr<Marker>> MarkAllStreams() override {
    return MarkWhere([&](int stream) { return DeviceOf(stream) == ordinal_ || peers > 0; });
  }

 private:
  absl::StatusOr<std::shared_ptr<Marker>> MarkWhere(const std::function<bool(int)>& covers) {
    if (absl::Status status = Enter("Mark"); !status.ok()) return status;
    if (capturing) return absl::UnavailableError("capturing");
    std::vector<Event> events;
    {
      const std::scoped_lock lock(gpus_.mutex_);
      for (int stream = 0; stream < kStreams; ++stream) {
        if (covers(stream)) events.push_back(gpus_.Record(stream));
      }
    }
    // Much can happen between an event's recording and the caller's taking its lock again.
    if (absl::Status status = Enter("Marked"); !status.ok()) return status;
    return std::make_shared<Fence>(gpus_, std::move(events), [this] { return Enter("Wait"); });
  }

  LazyGpus& gpus_;
  const int ordinal_;
};

StreamId LazyGpus::IdOf(int stream) {
  // Each device has its own context, and the contexts number their streams alike.
  return {static_cast<uint64_t>(1 + DeviceOf(stream)),
          static_cast<uint64_t>(stream % kStreamsPerDevice)};
}

LazyGpus::LazyGpus(Bytes capacity, uint64_t seed) : random_(seed) {
  for (int ordinal = 0; ordinal < kDevices; ++ordinal) {
    devices_[ordinal] = std::make_unique<Device>(*this, ordinal, capacity);
  }
  for (Queue& queue : queues_) queue.sloth = 1 << (random_() % 3 * 2);
}

LazyGpus::Event LazyGpus::Record(int stream) const {
  return {stream, queues_[stream].finished + queues_[stream].pending.size()};
}

void LazyGpus::PayWaits(int stream) {
  Queue& queue = queues_[stream];
  for (const Event event : queue.owed) queue.pending.push_back({Work::Kind::kWait, {}, event});
  queue.owed.clear();
}

void LazyGpus::Enqueue(int stream, const Work& work) {
  PayWaits(stream);
  queues_[stream].pending.push_back(work);
  // As on a GPU, a full queue holds the program up.
  constexpr size_t kDepth = 1024;
  if (queues_[stream].pending.size() > kDepth) RunUntil({stream, queues_[stream].finished + 1});
}

void LazyGpus::Write(int stream, const Access& access) {
  const std::scoped_lock lock(mutex_);
  Enqueue(stream, {Work::Kind::kWrite, access, {}});
}

void LazyGpus::Read(int stream, const Access& access) {
  const std::scoped_lock lock(mutex_);
  Enqueue(stream, {Work::Kind::kRead, access, {}});
}

void LazyGpus::WaitFor(int stream, int other) {
  const std::scoped_lock lock(mutex_);
  if (other != stream) Enqueue(stream, {Work::Kind::kWait, {}, Record(other)});
}

void LazyGpus::WaitLaterFor(int stream, int other) {
  const std::scoped_lock lock(mutex_);
  if (other != stream) queues_[stream].owed.push_back(Record(other));
}

void LazyGpus::RunSome() {
  const std::scoped_lock lock(mutex_);
  const int stream = static_cast<int>(random_() % kStreams);
  const Queue& queue = queues_[stream];
  if (random_() % queue.sloth != 0) return;
  RunUntil({stream, queue.finished + std::min<size_t>(queue.pending.size(), random_() % 32)});
}

void LazyGpus::Finish(int stream) {
  const std::scoped_lock lock(mutex_);
  RunUntil(Record(stream));
}

void LazyGpus::RunUntil(Event event) {
  std::vector<Event> goals{event};
  while (!goals.empty()) {
    const Event goal = goals.back();
    Queue& queue = queues_[goal.stream];
    if (queue.finished >= goal.queued) {
      goals.pop_back();
      continue;
    }
    const Work& work = queue.pending.front();
    if (work.kind != Work::Kind::kWait) {
      Perform(goal.stream, work);
    } else if (queues_[work.awaited.stream].finished < work.awaited.queued) {
      goals.push_back(work.awaited);
      continue;
    }
    queue.pending.pop_front();
    ++queue.finished;
  }
}

void LazyGpus::Perform(int stream, const Work& work) {
  const auto [ordinal, range, pattern] = work.access;
  Contents& contents = contents_[ordinal];
  // Makes a fill start at `border`, if one covers it, and gives the first fill from there on.
  const auto split = [&](Address border) {
    const auto next = contents.lower_bound(border);
    if (next == contents.begin() || std::prev(next)->second.end <= border) return next;
    Fill& cut = std::prev(next)->second;
    return contents.emplace_hint(next, border, Fill{std::exchange(cut.end, border), cut.pattern});
  };

  const int peer = DeviceOf(stream) == ordinal ? 0 : 1;
  for (const Range part : device(ordinal).Translate(range, peer)) {
    if (work.kind == Work::Kind::kWrite) {
      const auto past = split(part.end);
      contents.emplace_hint(contents.erase(split(part.begin), past), part.begin,
                            Fill{part.end, pattern});
    } else if (const auto fill = contents.find(part.begin); fill == contents.end() ||
                                                            fill->second.end != part.end ||
                                                            fill->second.pattern != pattern) {
      violations_.push_back(absl::StrCat("block ", pattern, " was overwritten"));
    }
  }
}

std::vector<std::string> LazyGpus::Violations() {
  std::vector<std::string> all = violations_;
  for (const auto& gpu : devices_) std::ranges::copy(gpu->violations, std::back_inserter(all));
  return all;
}

}  // namespace gpumem
