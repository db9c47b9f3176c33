// Virtual memory management. None of these calls needs a context or disturbs a capture.

#include "simulator/common/text.h"
#include "simulator/driver/entry.h"

namespace gpusim {
namespace {

// Makes `change` to the mappings from `base` on, and stalls behind their device's work if this
// machine's driver does. The change is checked against that work first: a program that is correct
// only if the driver stalls has a violation on either kind of machine.
template <typename Change>
void ChangeMappings(Model& model, CUdeviceptr base, Change change) {
  const int device = Deref(model.space.Find(base)).device;
  change();
  Machine& machine = model.devices.machine();
  if (!machine.config().mapping_stalls) return;
  const Clock work = model.contexts.WorkOn(device);
  if (work.finished()) return;
  work.Finish();
  machine.CountStall();
}

}  // namespace

GPUSIM_EXPORT CUresult cuMemGetAllocationGranularity(size_t* granularity,
                                                     const CUmemAllocationProp* properties,
                                                     CUmemAllocationGranularity_flags option) {
  return Enter(__func__, [&](Model& model) {
    model.virtual_memory.CheckProperties(Deref(properties));
    Require(option == CU_MEM_ALLOC_GRANULARITY_MINIMUM ||
            option == CU_MEM_ALLOC_GRANULARITY_RECOMMENDED);
    Deref(granularity) = kGranularity;
  });
}

GPUSIM_EXPORT CUresult cuMemAddressReserve(CUdeviceptr* base, size_t size, size_t alignment,
                                           CUdeviceptr hint, unsigned long long flags) {
  return Enter(__func__, [&](Model& model) {
    Require(base != nullptr && flags == 0);
    *base = model.virtual_memory.Reserve(size, alignment, hint);
  });
}

GPUSIM_EXPORT CUresult cuMemAddressFree(CUdeviceptr base, size_t size) {
  return Enter(__func__, [&](Model& model) { model.virtual_memory.FreeAddresses(base, size); });
}

GPUSIM_EXPORT CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t size,
                                   const CUmemAllocationProp* properties,
                                   unsigned long long flags) {
  return Enter(__func__, [&](Model& model) {
    Require(handle != nullptr && flags == 0);
    *handle = model.virtual_memory.Create(size, Deref(properties));
  });
}

GPUSIM_EXPORT CUresult cuMemRetainAllocationHandle(CUmemGenericAllocationHandle* handle,
                                                   void* address) {
  return Enter(__func__, [&](Model& model) {
    Require(handle != nullptr);
    *handle = model.virtual_memory.Retain(reinterpret_cast<uint64_t>(address));
  });
}

GPUSIM_EXPORT CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  return Enter(__func__, [&](Model& model) { model.virtual_memory.Release(handle); });
}

GPUSIM_EXPORT CUresult cuMemGetAllocationPropertiesFromHandle(CUmemAllocationProp* properties,
                                                              CUmemGenericAllocationHandle handle) {
  return Enter(__func__,
               [&](Model& model) { Deref(properties) = model.virtual_memory.Properties(handle); });
}

GPUSIM_EXPORT CUresult cuMemMap(CUdeviceptr base, size_t size, size_t offset,
                                CUmemGenericAllocationHandle handle, unsigned long long flags) {
  return Enter(__func__, [&](Model& model) {
    Require(offset == 0 && flags == 0);
    model.virtual_memory.Map(base, size, handle);
    model.space.Find(base)->lacks_rdma =
        model.virtual_memory.Properties(handle).allocFlags.gpuDirectRDMACapable == 0;
  });
}

GPUSIM_EXPORT CUresult cuMemSetAccess(CUdeviceptr base, size_t size, const CUmemAccessDesc* list,
                                      size_t count) {
  return Enter(__func__, [&](Model& model) {
    const auto accesses = CheckedAccessList(model.devices, list, count);
    // Some of WSL's drivers offer RDMA, and refuse it only here.
    Require(Environment("GPUSIM_REFUSE_RDMA") != "1" || Deref(model.space.Find(base)).lacks_rdma,
            CUDA_ERROR_NOT_SUPPORTED);
    ChangeMappings(model, base, [&] { model.virtual_memory.SetAccess(base, size, accesses); });
  });
}

GPUSIM_EXPORT CUresult cuMemGetAccess(unsigned long long* flags, const CUmemLocation* location,
                                      CUdeviceptr address) {
  return Enter(__func__, [&](Model& model) {
    Deref(flags) =
        model.virtual_memory.GetAccess(address, DeviceAt(model.devices, Deref(location)));
  });
}

GPUSIM_EXPORT CUresult cuMemUnmap(CUdeviceptr base, size_t size) {
  return Enter(__func__, [&](Model& model) {
    ChangeMappings(model, base, [&] { model.virtual_memory.Unmap(base, size); });
  });
}

}  // namespace gpusim
