// Sharing memory and events between processes.

#include "simulator/driver/entry.h"

namespace gpusim {
namespace {

void OpenMemHandle(Model& model, CUdeviceptr* address, const CUipcMemHandle& handle,
                   unsigned flags) {
  Context& context = Contexts::Current();
  model.captures.RequireUnsafeCallsAllowed();
  Require(address != nullptr && flags == CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
  *address = model.legacy_ipc.Open(context, handle);
}

void RequireDescriptorType(CUmemAllocationHandleType type) {
  Require(type != CU_MEM_HANDLE_TYPE_NONE);
  Require(type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, CUDA_ERROR_NOT_SUPPORTED);
}

}  // namespace

GPUSIM_EXPORT CUresult cuIpcGetMemHandle(CUipcMemHandle* handle, CUdeviceptr base) {
  return Enter(__func__, [&](Model& model) {
    Contexts::Current();
    Require(handle != nullptr);
    *handle = model.legacy_ipc.Export(base);
  });
}

GPUSIM_EXPORT CUresult cuIpcOpenMemHandle_v2(CUdeviceptr* address, CUipcMemHandle handle,
                                             unsigned flags) {
  return Enter(__func__, [&](Model& model) { OpenMemHandle(model, address, handle, flags); });
}

#undef cuIpcOpenMemHandle
GPUSIM_EXPORT CUresult cuIpcOpenMemHandle(CUdeviceptr* address, CUipcMemHandle handle,
                                          unsigned flags) {
  return Enter(__func__, [&](Model& model) { OpenMemHandle(model, address, handle, flags); });
}

GPUSIM_EXPORT CUresult cuIpcCloseMemHandle(CUdeviceptr base) {
  return Enter(__func__, [&](Model& model) {
    Contexts::Current();
    model.captures.RequireUnsafeCallsAllowed();
    model.legacy_ipc.Close(base);
  });
}

GPUSIM_EXPORT CUresult cuIpcGetEventHandle(CUipcEventHandle* handle, CUevent event) {
  return Enter(__func__, [&](Model& model) {
    Require(handle != nullptr);
    *handle = LegacyIpc::Export(*model.contexts.events().Get(event));
  });
}

GPUSIM_EXPORT CUresult cuIpcOpenEventHandle(CUevent* event, CUipcEventHandle handle) {
  return Enter(__func__, [&](Model& model) {
    Require(event != nullptr);
    *event = model.contexts.events().Add(
        std::make_shared<Event>(LegacyIpc::Open(Contexts::Current(), handle)));
  });
}

GPUSIM_EXPORT CUresult cuMemExportToShareableHandle(void* descriptor,
                                                    CUmemGenericAllocationHandle handle,
                                                    CUmemAllocationHandleType type,
                                                    unsigned long long flags) {
  return Enter(__func__, [&](Model& model) {
    Require(descriptor != nullptr && flags == 0);
    RequireDescriptorType(type);
    *static_cast<int*>(descriptor) = model.virtual_memory.Export(handle);
  });
}

GPUSIM_EXPORT CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle* handle,
                                                      void* descriptor,
                                                      CUmemAllocationHandleType type) {
  return Enter(__func__, [&](Model& model) {
    Require(handle != nullptr);
    RequireDescriptorType(type);
    *handle = model.virtual_memory.Import(static_cast<int>(reinterpret_cast<intptr_t>(descriptor)));
  });
}

}  // namespace gpusim
