#include "simulator/model/pools.h"

#include <algorithm>

namespace gpusim {
namespace {

// Bytes that are allocated, or whose free is not ordered before `clock`.
uint64_t Unavailable(Pool& pool, const Clock& clock) {
  std::erase_if(pool.pending_frees, [](const auto& free) { return free.moment.finished(); });
  uint64_t bytes = pool.used;
  for (const Pool::PendingFree& free : pool.pending_frees) {
    if (!clock.Covers(free.moment)) bytes += free.bytes;
  }
  return bytes;
}

// An allocation of `bytes` takes over the memory of the pending frees that it follows.
void ReusePendingFrees(Pool& pool, const Clock& clock, uint64_t bytes) {
  for (Pool::PendingFree& free : pool.pending_frees) {
    if (!clock.Covers(free.moment)) continue;
    const uint64_t reused = std::min(free.bytes, bytes);
    free.bytes -= reused;
    bytes -= reused;
  }
}

bool TryReserve(Pool& pool, uint64_t bytes) {
  bytes = RoundUp(bytes, kGranularity);
  if (pool.is_on_host() || bytes <= pool.reserved.bytes()) return true;
  if (pool.max_size != 0 && bytes > RoundUp(pool.max_size, kGranularity)) return false;
  if (!pool.reserved.TryResize(bytes)) return false;
  pool.reserved_high = std::max(pool.reserved_high, bytes);
  return true;
}

}  // namespace

Pools::Pools(const Devices& devices, AddressSpace& space, Scheduler& scheduler)
    : devices_(devices), space_(space), scheduler_(scheduler) {
  for (int device = 0; device < devices.count(); ++device) {
    defaults_.push_back(Create(device, 0));
    graph_pools_.push_back(NewPool(device));
  }
  current_ = defaults_;
}

std::shared_ptr<Pool> Pools::NewPool(int device) {
  auto pool =
      std::make_shared<Pool>(Pool{device, devices_.Take(device, 0), Grants::ForDevice(device)});
  std::erase_if(all_, [](const auto& old) { return old.expired(); });
  all_.push_back(pool);
  return pool;
}

CUmemoryPool Pools::Create(int device, uint64_t max_size) {
  const std::shared_ptr<Pool> pool = NewPool(device);
  pool->max_size = std::min(max_size, devices_.machine().config().device_bytes);
  return pool->handle = pools_.Add(pool);
}

CUmemoryPool Pools::CreateOnHost(RegionKind kind) {
  Pool& pool = Get(Create(0, 0));
  pool.kind = kind;
  pool.grants = kind == RegionKind::kManaged ? Grants::ForAll() : std::make_shared<Grants>();
  return pool.handle;
}

CUmemoryPool Pools::DefaultOnHost(RegionKind kind) {
  CUmemoryPool& pool = defaults_on_host_[kind];
  if (pool == nullptr) pool = CreateOnHost(kind);
  return pool;
}

void Pools::Destroy(CUmemoryPool handle) {
  Pool& pool = Get(handle);
  Require(handle != (pool.is_on_host() ? defaults_on_host_[pool.kind] : defaults_[pool.device]));
  if (current_[pool.device] == handle) current_[pool.device] = defaults_[pool.device];
  pool.release_threshold = 0;
  pools_.Remove(handle);
}

void Pools::SetCurrent(int device, CUmemoryPool handle) {
  Require(Get(handle).device == devices_.Checked(device) && !Get(handle).is_on_host());
  current_[device] = handle;
}

Span Pools::Place(const std::shared_ptr<Pool>& pool, uint64_t size) {
  const bool on_host = pool->is_on_host();
  const auto memory = on_host ? Memory::OnHost(size) : Memory::OnDevice(size);
  const uint64_t base =
      on_host ? reinterpret_cast<uint64_t>(memory->host()) : space_.Allocate(size);
  space_.Add({base, pool->kind, pool->device, memory, pool->grants});
  owners_.emplace(base, pool);
  pool->used += RoundUp(size, kAlignment);
  pool->used_high = std::max(pool->used_high, pool->used);
  return {memory, 0, size, base};
}

uint64_t Pools::Allocate(CUmemoryPool handle, uint64_t size, Stream& stream) {
  const std::shared_ptr<Pool>& pool = pools_.Get(handle, CUDA_ERROR_INVALID_VALUE);
  RequirePlausibleSize(size);
  if (!TryReserve(*pool, Unavailable(*pool, WorkBefore(stream)) + size)) {
    // As a last resort, the stream waits for other streams' frees.
    Require(pool->allows_internal_dependencies != 0 && TryReserve(*pool, pool->used + size),
            CUDA_ERROR_OUT_OF_MEMORY);
    for (const Pool::PendingFree& free : pool->pending_frees) OrderAfter(stream, free.clock);
  }
  const Span span = Place(pool, size);
  ReusePendingFrees(*pool, stream.clock, RoundUp(size, kAlignment));
  // Counting the allocation as a write exposes a stream that uses it without waiting for it.
  scheduler_.Submit(stream, {.operation = "allocation", .writes = {&span, 1}}, nullptr);
  return span.address;
}

uint64_t Pools::AllocateForGraph(int device, uint64_t size) {
  const std::shared_ptr<Pool>& pool = graph_pools_[device];
  RequirePlausibleSize(size);
  Require(TryReserve(*pool, pool->used + size), CUDA_ERROR_OUT_OF_MEMORY);
  return Place(pool, size).address;
}

Pool* Pools::Owner(uint64_t base) const {
  const auto owner = owners_.find(base);
  return owner == owners_.end() ? nullptr : owner->second.get();
}

bool Pools::IsGraphAllocation(uint64_t base) const {
  const Pool* pool = Owner(base);
  return pool != nullptr && pool == graph_pools_[pool->device].get();
}

void Pools::Remove(Pool& pool, uint64_t base) {
  const uint64_t size = space_.Find(base)->size();
  pool.used -= RoundUp(size, kAlignment);
  if (!pool.is_on_host()) space_.Free(base, size);
  space_.Remove(base);
  owners_.erase(base);  // May destroy the pool.
}

void Pools::Free(uint64_t base, Stream& stream) {
  Pool& pool = Deref(Owner(base));
  const Region& region = *space_.Find(base);
  const Span span = {region.memory, 0, region.size(), base};
  const Moment moment =
      scheduler_.Submit(stream, {.operation = "free", .writes = {&span, 1}}, nullptr);
  if (!moment.finished()) {
    // A stream's latest free stands for its earlier ones, which keeps the list short.
    auto free = std::ranges::find(pool.pending_frees, moment.timeline,
                                  [](const auto& pending) { return pending.moment.timeline; });
    if (free == pool.pending_frees.end()) free = pool.pending_frees.insert(free, {.bytes = 0});
    *free = {stream.clock, moment, free->bytes + RoundUp(span.size, kAlignment)};
  }
  Remove(pool, base);
}

void Pools::FreeNow(uint64_t base) {
  Pool& pool = Deref(Owner(base));
  CheckNothingPending("free", *space_.Find(base)->memory, base);
  Remove(pool, base);
}

std::shared_ptr<void> Pools::HandToGraph(uint64_t base) {
  Require(IsGraphAllocation(base));
  Pool* pool = Owner(base);
  owners_.erase(base);
  return {nullptr, [this, pool, base](void*) { Remove(*pool, base); }};
}

void Pools::Trim(Pool& pool, uint64_t bytes_to_keep) {
  const uint64_t keep = std::max(bytes_to_keep, Unavailable(pool, Clock()));
  if (keep < pool.reserved.bytes()) pool.reserved.Resize(RoundUp(keep, kGranularity));
}

void Pools::ReleaseExcess() {
  for (const std::weak_ptr<Pool>& entry : all_) {
    if (const auto pool = entry.lock()) Trim(*pool, pool->release_threshold);
  }
}

}  // namespace gpusim
