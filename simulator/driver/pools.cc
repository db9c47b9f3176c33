// Stream-ordered allocation.

#include "simulator/driver/entry.h"

namespace gpusim {
namespace {

void Allocate(Model& model, CUdeviceptr* address, size_t size, CUmemoryPool pool, Stream& stream) {
  const int device = model.pools.Get(pool).device;
  model.captures.RequireUsable(stream);
  Deref(address) = 0;
  if (size == 0) return;
  if (stream.capture) {
    *address = model.pools.AllocateForGraph(device, size);
    model.captures.Issue(stream, CU_GRAPH_NODE_TYPE_MEM_ALLOC, [](Stream&) {});
  } else {
    *address = model.pools.Allocate(pool, size, stream);
  }
}

void Free(Model& model, CUdeviceptr address, Stream& stream) {
  if (stream.capture) {
    // The node keeps the memory until the graph and its executables are gone.
    model.captures.Issue(stream, CU_GRAPH_NODE_TYPE_MEM_FREE,
                         [memory = model.pools.HandToGraph(address)](Stream&) {});
  } else if (model.pools.Owner(address) != nullptr) {
    model.pools.Free(address, stream);
  } else {
    const Region& region = Deref(model.space.Find(address));
    Require(region.base == address && region.kind == RegionKind::kAllocation);
    const Span span = {region.memory, 0, region.size(), address};
    model.scheduler.Submit(stream, {.operation = "free", .writes = {&span, 1}}, nullptr);
    model.allocations.Free(address);
  }
}

RegionKind KindOfPool(const Model& model, CUmemAllocationType type, const CUmemLocation& location,
                      CUmemAllocationHandleType exports) {
  if (type == CU_MEM_ALLOCATION_TYPE_PINNED) {
    return PlaceOfPinned(model.devices, location, exports) ? RegionKind::kStreamOrdered
                                                           : RegionKind::kPinned;
  }
  Require(type == CU_MEM_ALLOCATION_TYPE_MANAGED && exports == CU_MEM_HANDLE_TYPE_NONE);
  // Its location is only a preference.
  if (location.type != CU_MEM_LOCATION_TYPE_NONE) PlaceOfPinned(model.devices, location, exports);
  return RegionKind::kManaged;
}

// For the calls that a capture may forbid.
Pool& InspectablePool(Model& model, CUmemoryPool handle) {
  model.captures.RequireUnsafeCallsAllowed();
  return model.pools.Get(handle);
}

// Null for the attributes that are byte counts.
int* ReusePolicy(Pool& pool, CUmemPool_attribute attribute) {
  switch (attribute) {
    case CU_MEMPOOL_ATTR_REUSE_FOLLOW_EVENT_DEPENDENCIES:
      return &pool.follows_event_dependencies;
    case CU_MEMPOOL_ATTR_REUSE_ALLOW_OPPORTUNISTIC:
      return &pool.allows_opportunistic_reuse;
    case CU_MEMPOOL_ATTR_REUSE_ALLOW_INTERNAL_DEPENDENCIES:
      return &pool.allows_internal_dependencies;
    default:
      return nullptr;
  }
}

uint64_t ByteCount(const Pool& pool, CUmemPool_attribute attribute) {
  switch (attribute) {
    case CU_MEMPOOL_ATTR_RELEASE_THRESHOLD:
      return pool.release_threshold;
    case CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT:
      return pool.reserved.bytes();
    case CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH:
      return pool.reserved_high;
    case CU_MEMPOOL_ATTR_USED_MEM_CURRENT:
      return pool.used;
    case CU_MEMPOOL_ATTR_USED_MEM_HIGH:
      return pool.used_high;
    default:
      RefuseUnmodelled("this attribute of cuMemPoolGetAttribute");
  }
}

void SetByteCount(Pool& pool, CUmemPool_attribute attribute, uint64_t bytes) {
  if (attribute == CU_MEMPOOL_ATTR_RELEASE_THRESHOLD) {
    pool.release_threshold = bytes;
  } else if (attribute == CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH && bytes == 0) {
    pool.reserved_high = pool.reserved.bytes();
  } else {
    Require(attribute == CU_MEMPOOL_ATTR_USED_MEM_HIGH && bytes == 0);
    pool.used_high = pool.used;
  }
}

}  // namespace

GPUSIM_EXPORT CUresult cuMemAllocAsync(CUdeviceptr* address, size_t size, CUstream handle) {
  return Enter(__func__, [&](Model& model) {
    Stream& stream = model.contexts.GetStream(handle);
    Allocate(model, address, size, model.pools.Current(stream.context->device), stream);
  });
}

GPUSIM_EXPORT CUresult cuMemAllocFromPoolAsync(CUdeviceptr* address, size_t size, CUmemoryPool pool,
                                               CUstream stream) {
  return Enter(__func__, [&](Model& model) {
    Allocate(model, address, size, pool, model.contexts.GetStream(stream));
  });
}

GPUSIM_EXPORT CUresult cuMemFreeAsync(CUdeviceptr address, CUstream handle) {
  return Enter(__func__, [&](Model& model) {
    Stream& stream = model.contexts.GetStream(handle);
    model.captures.RequireUsable(stream);
    if (address != 0) Free(model, address, stream);
  });
}

GPUSIM_EXPORT CUresult cuDeviceGetDefaultMemPool(CUmemoryPool* pool, CUdevice device) {
  return Enter(__func__, [&](Model& model) { Deref(pool) = model.pools.Default(device); });
}

GPUSIM_EXPORT CUresult cuDeviceGetMemPool(CUmemoryPool* pool, CUdevice device) {
  return Enter(__func__, [&](Model& model) { Deref(pool) = model.pools.Current(device); });
}

GPUSIM_EXPORT CUresult cuDeviceSetMemPool(CUdevice device, CUmemoryPool pool) {
  return Enter(__func__, [&](Model& model) { model.pools.SetCurrent(device, pool); });
}

GPUSIM_EXPORT CUresult cuMemPoolCreate(CUmemoryPool* pool, const CUmemPoolProps* properties) {
  return Enter(__func__, [&](Model& model) {
    Require(pool != nullptr && properties != nullptr);
    const RegionKind kind =
        KindOfPool(model, properties->allocType, properties->location, properties->handleTypes);
    Require(kind != RegionKind::kManaged || properties->maxSize == 0);
    *pool = kind == RegionKind::kStreamOrdered
                ? model.pools.Create(properties->location.id, properties->maxSize)
                : model.pools.CreateOnHost(kind);
  });
}

GPUSIM_EXPORT CUresult cuMemGetDefaultMemPool(CUmemoryPool* pool, CUmemLocation* location,
                                              CUmemAllocationType type) {
  return Enter(__func__, [&](Model& model) {
    const RegionKind kind = KindOfPool(model, type, Deref(location), CU_MEM_HANDLE_TYPE_NONE);
    Deref(pool) = kind == RegionKind::kStreamOrdered ? model.pools.Default(location->id)
                                                     : model.pools.DefaultOnHost(kind);
  });
}

GPUSIM_EXPORT CUresult cuMemPoolDestroy(CUmemoryPool pool) {
  return Enter(__func__, [&](Model& model) { model.pools.Destroy(pool); });
}

GPUSIM_EXPORT CUresult cuMemPoolTrimTo(CUmemoryPool pool, size_t bytes_to_keep) {
  return Enter(__func__,
               [&](Model& model) { Pools::Trim(InspectablePool(model, pool), bytes_to_keep); });
}

GPUSIM_EXPORT CUresult cuMemPoolGetAttribute(CUmemoryPool handle, CUmemPool_attribute attribute,
                                             void* value) {
  return Enter(__func__, [&](Model& model) {
    Pool& pool = InspectablePool(model, handle);
    if (const int* policy = ReusePolicy(pool, attribute)) {
      Deref(static_cast<int*>(value)) = *policy;
    } else {
      Deref(static_cast<cuuint64_t*>(value)) = ByteCount(pool, attribute);
    }
  });
}

GPUSIM_EXPORT CUresult cuMemPoolSetAttribute(CUmemoryPool handle, CUmemPool_attribute attribute,
                                             void* value) {
  return Enter(__func__, [&](Model& model) {
    Pool& pool = InspectablePool(model, handle);
    if (int* policy = ReusePolicy(pool, attribute)) {
      *policy = Deref(static_cast<int*>(value));
    } else {
      SetByteCount(pool, attribute, Deref(static_cast<cuuint64_t*>(value)));
    }
  });
}

GPUSIM_EXPORT CUresult cuMemPoolSetAccess(CUmemoryPool handle, const CUmemAccessDesc* list,
                                          size_t count) {
  return Enter(__func__, [&](Model& model) {
    const Pool& pool = model.pools.Get(handle);
    const auto accesses = CheckedAccessList(model.devices, list, count);
    for (const auto& [location, flags] : accesses) {
      Require(DeviceAt(model.devices, location) != pool.device || pool.is_on_host() ||
                  flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
              CUDA_ERROR_INVALID_DEVICE);
    }
    for (const auto& [location, flags] : accesses) pool.grants->Set(location.id, flags);
  });
}

GPUSIM_EXPORT CUresult cuMemPoolGetAccess(CUmemAccess_flags* flags, CUmemoryPool pool,
                                          CUmemLocation* location) {
  return Enter(__func__, [&](Model& model) {
    Deref(flags) = static_cast<CUmemAccess_flags>(
        model.pools.Get(pool).grants->Get(DeviceAt(model.devices, Deref(location))));
  });
}

}  // namespace gpusim
