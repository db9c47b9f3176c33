// The hooks that follow the program's own virtual memory, so that it counts towards the limit and
// does not starve beside idle pages.

#include "driver/cuda_api.h"
#include "shim/cuda/hooks.h"

namespace gpumem::hooks {

using Forward = OwnPages::Forward;

CUresult MemCreate(CUmemGenericAllocationHandle* handle, size_t size,
                   const CUmemAllocationProp* properties, unsigned long long flags) {
  const auto real = [&] { return Cuda().MemCreate(handle, size, properties, flags); };
  return Intercept(real, [&](Runtime& runtime, Forward forward) {
    if (properties == nullptr) return forward();
    const Bytes bytes = Bytes::FromSize(size);
    if (properties->location.type != CU_MEM_LOCATION_TYPE_DEVICE) {
      return runtime.own_pages().CreateOnHost(bytes, handle, forward);
    }
    Device* device = runtime.device(properties->location.id);
    if (device == nullptr) return forward();
    const CUresult result = runtime.steward().RetryWithRoom(device->ordinal(), bytes, [&] {
      return runtime.own_pages().Create(*device, bytes, handle, forward);
    });
    if (result == CUDA_ERROR_OUT_OF_MEMORY) runtime.explainer().OnDriverOutOfMemory(*device, bytes);
    return result;
  });
}

CUresult MemRelease(CUmemGenericAllocationHandle handle) {
  return Intercept([&] { return Cuda().MemRelease(handle); },
                   [&](Runtime& runtime, Forward forward) {
                     return runtime.own_pages().Release(handle, forward);
                   });
}

CUresult MemRetainAllocationHandle(CUmemGenericAllocationHandle* handle, void* pointer) {
  const auto real = [&] { return Cuda().MemRetainAllocationHandle(handle, pointer); };
  return Intercept(real, [&](Runtime& runtime, Forward forward) {
    const Address address(reinterpret_cast<uintptr_t>(pointer));
    // As for cudaMalloc's memory. NCCL would take the handle of one page for the whole block's.
    if (runtime.MappedOn(address) != nullptr) return CUDA_ERROR_INVALID_VALUE;
    const CUresult result = forward();
    if (result == CUDA_SUCCESS) runtime.own_pages().NoteRetained(address, *handle);
    return result;
  });
}

CUresult MemMap(CUdeviceptr address, size_t size, size_t offset,
                CUmemGenericAllocationHandle handle, unsigned long long flags) {
  const auto real = [&] { return Cuda().MemMap(address, size, offset, handle, flags); };
  return Intercept(real, [&](Runtime& runtime, Forward forward) {
    const CUresult result = forward();
    if (result == CUDA_SUCCESS) runtime.own_pages().NoteMapped(Address(address), handle);
    return result;
  });
}

CUresult MemUnmap(CUdeviceptr address, size_t size) {
  const auto real = [&] { return Cuda().MemUnmap(address, size); };
  return Intercept(real, [&](Runtime& runtime, Forward forward) {
    const Address begin(address);
    if (runtime.MappedOn(begin) != nullptr) return CUDA_ERROR_INVALID_VALUE;
    return runtime.own_pages().Unmap({begin, begin + Bytes::FromSize(size)}, forward);
  });
}

}  // namespace gpumem::hooks
