// The stream-ordered allocator.
//
// A pool is modelled by its accounts alone: it never fragments, and every allocation gets fresh
// bytes. So it is a lower bound on what a real pool holds.

#pragma once

#include <cuda.h>

#include <cstdint>
#include <map>
#include <memory>
#include <unordered_map>
#include <vector>

#include "simulator/model/address_space.h"
#include "simulator/model/handle_table.h"
#include "simulator/model/objects.h"
#include "simulator/model/scheduler.h"

namespace gpusim {

struct Pool {
  struct PendingFree {
    Clock clock;
    Moment moment;
    uint64_t bytes;
  };

  int device;
  Lease reserved;
  std::shared_ptr<Grants> grants;
  CUmemoryPool handle = nullptr;
  // Of its allocations. A pinned or managed pool reserves nothing, and its `device` is 0.
  RegionKind kind = RegionKind::kStreamOrdered;
  uint64_t max_size = 0;  // 0 for no limit.
  uint64_t release_threshold = 0;
  uint64_t used = 0;
  uint64_t used_high = 0;
  uint64_t reserved_high = 0;
  int follows_event_dependencies = 1;
  int allows_opportunistic_reuse = 1;
  int allows_internal_dependencies = 1;
  std::vector<PendingFree> pending_frees;

  bool is_on_host() const { return kind != RegionKind::kStreamOrdered; }
};

class Pools {
 public:
  Pools(const Devices& devices, AddressSpace& space, Scheduler& scheduler);

  CUmemoryPool Create(int device, uint64_t max_size);
  CUmemoryPool CreateOnHost(RegionKind kind);
  void Destroy(CUmemoryPool handle);  // Its memory stays until its allocations are freed.
  Pool& Get(CUmemoryPool handle) const { return *pools_.Get(handle, CUDA_ERROR_INVALID_VALUE); }

  CUmemoryPool Default(int device) const { return defaults_[devices_.Checked(device)]; }
  // One for each kind, whatever the location.
  CUmemoryPool DefaultOnHost(RegionKind kind);
  CUmemoryPool Current(int device) const { return current_[devices_.Checked(device)]; }
  void SetCurrent(int device, CUmemoryPool handle);

  uint64_t Allocate(CUmemoryPool handle, uint64_t size, Stream& stream);
  // For a capture. The memory is taken at once, not at the graph's launch.
  uint64_t AllocateForGraph(int device, uint64_t size);

  // Null unless one of these allocations starts at `base`.
  Pool* Owner(uint64_t base) const;
  bool IsGraphAllocation(uint64_t base) const;

  void Free(uint64_t base, Stream& stream);
  void FreeNow(uint64_t base);  // Does not wait.
  // Makes a graph's allocation unfreeable, and frees it when the result is destroyed.
  std::shared_ptr<void> HandToGraph(uint64_t base);

  static void Trim(Pool& pool, uint64_t bytes_to_keep);
  // What a synchronization does: trims each pool to its release threshold.
  void ReleaseExcess();

 private:
  std::shared_ptr<Pool> NewPool(int device);
  Span Place(const std::shared_ptr<Pool>& pool, uint64_t size);
  void Remove(Pool& pool, uint64_t base);

  const Devices& devices_;
  AddressSpace& space_;
  Scheduler& scheduler_;
  HandleTable<CUmemoryPool, Pool> pools_{HandleKind::kPool, "memory pool"};
  std::vector<CUmemoryPool> defaults_;
  std::map<RegionKind, CUmemoryPool> defaults_on_host_;
  std::vector<CUmemoryPool> current_;
  std::vector<std::shared_ptr<Pool>> graph_pools_;
  std::vector<std::weak_ptr<Pool>> all_;
  std::unordered_map<uint64_t, std::shared_ptr<Pool>> owners_;
};

}  // namespace gpusim
