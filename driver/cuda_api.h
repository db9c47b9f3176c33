// The real CUDA driver, found at run time: the library must load where there is none.

#pragma once

#include <cuda.h>

#include <string_view>

#include "absl/status/status.h"

namespace gpumem {

// Each entry is X(member, exported symbol, parameters). Signatures are spelled out because cuda.h
// hides the older ones and the per-thread ones. A pointer to a type that older headers lack is
// void*.
// clang-format off
#define GPUMEM_WITH_TWIN(X, member, symbol, per_thread_suffix, parameters)                          \
  X(member, symbol, parameters) X(member##PerThread, symbol per_thread_suffix, parameters)
#define GPUMEM_CUDA_FUNCTIONS(X)                                                                    \
  X(Array3DCreate, "cuArray3DCreate_v2", (CUarray*, const CUDA_ARRAY3D_DESCRIPTOR*))                \
  X(ArrayCreate, "cuArrayCreate_v2", (CUarray*, const CUDA_ARRAY_DESCRIPTOR*))                      \
  X(CtxCreate, "cuCtxCreate_v4", (CUcontext*, void*, unsigned, CUdevice))                           \
  X(CtxCreateV2, "cuCtxCreate_v2", (CUcontext*, unsigned, CUdevice))                                \
  X(CtxCreateV3, "cuCtxCreate_v3", (CUcontext*, void*, int, unsigned, CUdevice))                    \
  X(CtxDestroy, "cuCtxDestroy_v2", (CUcontext))                                                     \
  X(CtxDestroyV1, "cuCtxDestroy", (CUcontext))                                                      \
  X(CtxDetach, "cuCtxDetach", (CUcontext))                                                          \
  X(CtxEnablePeerAccess, "cuCtxEnablePeerAccess", (CUcontext, unsigned))                            \
  X(CtxFromGreenCtx, "cuCtxFromGreenCtx", (CUcontext*, CUgreenCtx))                                 \
  X(CtxGetCurrent, "cuCtxGetCurrent", (CUcontext*))                                                 \
  X(CtxGetDevice, "cuCtxGetDevice", (CUdevice*))                                                    \
  X(CtxGetFlags, "cuCtxGetFlags", (unsigned*))                                                      \
  X(CtxPopCurrent, "cuCtxPopCurrent_v2", (CUcontext*))                                              \
  X(CtxPushCurrent, "cuCtxPushCurrent_v2", (CUcontext))                                             \
  X(CtxRecordEvent, "cuCtxRecordEvent", (CUcontext, CUevent))                                       \
  X(CtxSetCurrent, "cuCtxSetCurrent", (CUcontext))                                                  \
  X(CtxSetFlags, "cuCtxSetFlags", (unsigned))                                                       \
  X(CtxSetLimit, "cuCtxSetLimit", (CUlimit, size_t))                                                \
  X(DeviceCanAccessPeer, "cuDeviceCanAccessPeer", (int*, CUdevice, CUdevice))                       \
  X(DeviceGetAttribute, "cuDeviceGetAttribute", (int*, CUdevice_attribute, CUdevice))               \
  X(DeviceGetCount, "cuDeviceGetCount", (int*))                                                     \
  X(DeviceGetDefaultMemPool, "cuDeviceGetDefaultMemPool", (CUmemoryPool*, CUdevice))                \
  X(DeviceGetMemPool, "cuDeviceGetMemPool", (CUmemoryPool*, CUdevice))                              \
  X(DeviceGetName, "cuDeviceGetName", (char*, int, CUdevice))                                       \
  X(DeviceGetUuid, "cuDeviceGetUuid_v2", (CUuuid*, CUdevice))                                       \
  X(DevicePrimaryCtxGetState, "cuDevicePrimaryCtxGetState", (CUdevice, unsigned*, int*))            \
  X(DevicePrimaryCtxRelease, "cuDevicePrimaryCtxRelease_v2", (CUdevice))                            \
  X(DevicePrimaryCtxReleaseV1, "cuDevicePrimaryCtxRelease", (CUdevice))                             \
  X(DevicePrimaryCtxReset, "cuDevicePrimaryCtxReset_v2", (CUdevice))                                \
  X(DevicePrimaryCtxResetV1, "cuDevicePrimaryCtxReset", (CUdevice))                                 \
  X(DevicePrimaryCtxRetain, "cuDevicePrimaryCtxRetain", (CUcontext*, CUdevice))                     \
  X(DeviceTotalMem, "cuDeviceTotalMem_v2", (size_t*, CUdevice))                                     \
  X(DriverGetVersion, "cuDriverGetVersion", (int*))                                                 \
  X(EventCreate, "cuEventCreate", (CUevent*, unsigned))                                             \
  X(EventQuery, "cuEventQuery", (CUevent))                                                          \
  X(EventRecord, "cuEventRecord", (CUevent, CUstream))                                              \
  X(EventSynchronize, "cuEventSynchronize", (CUevent))                                              \
  X(GetErrorName, "cuGetErrorName", (CUresult, const char**))                                       \
  X(GetProcAddress, "cuGetProcAddress_v2",                                                          \
    (const char*, void**, int, cuuint64_t, CUdriverProcAddressQueryResult*))                        \
  X(GetProcAddressV1, "cuGetProcAddress", (const char*, void**, int, cuuint64_t))                   \
  X(GraphInstantiateWithFlags, "cuGraphInstantiateWithFlags",                                       \
    (CUgraphExec*, CUgraph, unsigned long long))                                                    \
  GPUMEM_WITH_TWIN(X, GraphInstantiateWithParams, "cuGraphInstantiateWithParams", "_ptsz",          \
    (CUgraphExec*, CUgraph, CUDA_GRAPH_INSTANTIATE_PARAMS*))                                        \
  GPUMEM_WITH_TWIN(X, GraphLaunch, "cuGraphLaunch", "_ptsz", (CUgraphExec, CUstream))               \
  GPUMEM_WITH_TWIN(X, GraphUpload, "cuGraphUpload", "_ptsz", (CUgraphExec, CUstream))               \
  X(GreenCtxCreate, "cuGreenCtxCreate", (CUgreenCtx*, CUdevResourceDesc, CUdevice, unsigned))       \
  X(GreenCtxDestroy, "cuGreenCtxDestroy", (CUgreenCtx))                                             \
  X(Init, "cuInit", (unsigned))                                                                     \
  X(IpcCloseMemHandle, "cuIpcCloseMemHandle", (CUdeviceptr))                                        \
  X(IpcGetMemHandle, "cuIpcGetMemHandle", (CUipcMemHandle*, CUdeviceptr))                           \
  X(IpcOpenMemHandle, "cuIpcOpenMemHandle_v2", (CUdeviceptr*, CUipcMemHandle, unsigned))            \
  X(IpcOpenMemHandleV1, "cuIpcOpenMemHandle", (CUdeviceptr*, CUipcMemHandle, unsigned))             \
  X(KernelGetFunction, "cuKernelGetFunction", (CUfunction*, CUkernel))                              \
  X(LibraryGetModule, "cuLibraryGetModule", (CUmodule*, CUlibrary))                                 \
  X(LibraryLoadData, "cuLibraryLoadData",                                                           \
    (CUlibrary*, const void*, CUjit_option*, void**, unsigned, CUlibraryOption*, void**, unsigned)) \
  X(LibraryLoadFromFile, "cuLibraryLoadFromFile",                                                   \
    (CUlibrary*, const char*, CUjit_option*, void**, unsigned, CUlibraryOption*, void**, unsigned)) \
  X(MemAddressFree, "cuMemAddressFree", (CUdeviceptr, size_t))                                      \
  X(MemAddressReserve, "cuMemAddressReserve",                                                       \
    (CUdeviceptr*, size_t, size_t, CUdeviceptr, unsigned long long))                                \
  X(MemAlloc, "cuMemAlloc_v2", (CUdeviceptr*, size_t))                                              \
  X(MemAllocAsync, "cuMemAllocAsync", (CUdeviceptr*, size_t, CUstream))                             \
  X(MemAllocAsyncPerThread, "cuMemAllocAsync_ptsz", (CUdeviceptr*, size_t, CUstream))               \
  X(MemAllocFromPoolAsync, "cuMemAllocFromPoolAsync",                                               \
    (CUdeviceptr*, size_t, CUmemoryPool, CUstream))                                                 \
  X(MemAllocFromPoolAsyncPerThread, "cuMemAllocFromPoolAsync_ptsz",                                 \
    (CUdeviceptr*, size_t, CUmemoryPool, CUstream))                                                 \
  X(MemAllocHost, "cuMemAllocHost_v2", (void**, size_t))                                            \
  X(MemAllocManaged, "cuMemAllocManaged", (CUdeviceptr*, size_t, unsigned))                         \
  X(MemAllocPitch, "cuMemAllocPitch_v2", (CUdeviceptr*, size_t*, size_t, size_t, unsigned))         \
  X(MemCreate, "cuMemCreate",                                                                       \
    (CUmemGenericAllocationHandle*, size_t, const CUmemAllocationProp*, unsigned long long))        \
  X(MemExportToShareableHandle, "cuMemExportToShareableHandle",                                     \
    (void*, CUmemGenericAllocationHandle, CUmemAllocationHandleType, unsigned long long))           \
  X(MemFree, "cuMemFree_v2", (CUdeviceptr))                                                         \
  X(MemFreeAsync, "cuMemFreeAsync", (CUdeviceptr, CUstream))                                        \
  X(MemFreeAsyncPerThread, "cuMemFreeAsync_ptsz", (CUdeviceptr, CUstream))                          \
  X(MemFreeHost, "cuMemFreeHost", (void*))                                                          \
  X(MemGetAddressRange, "cuMemGetAddressRange_v2", (CUdeviceptr*, size_t*, CUdeviceptr))            \
  X(MemGetAllocationGranularity, "cuMemGetAllocationGranularity",                                   \
    (size_t*, const CUmemAllocationProp*, CUmemAllocationGranularity_flags))                        \
  X(MemGetInfo, "cuMemGetInfo_v2", (size_t*, size_t*))                                              \
  X(MemHostAlloc, "cuMemHostAlloc", (void**, size_t, unsigned))                                     \
  X(MemHostRegister, "cuMemHostRegister_v2", (void*, size_t, unsigned))                             \
  X(MemHostUnregister, "cuMemHostUnregister", (void*))                                              \
  X(MemImportFromShareableHandle, "cuMemImportFromShareableHandle",                                 \
    (CUmemGenericAllocationHandle*, void*, CUmemAllocationHandleType))                              \
  X(MemMap, "cuMemMap",                                                                             \
    (CUdeviceptr, size_t, size_t, CUmemGenericAllocationHandle, unsigned long long))                \
  X(MemPoolCreate, "cuMemPoolCreate", (CUmemoryPool*, const CUmemPoolProps*))                       \
  X(MemPoolDestroy, "cuMemPoolDestroy", (CUmemoryPool))                                             \
  X(MemPoolGetAccess, "cuMemPoolGetAccess", (CUmemAccess_flags*, CUmemoryPool, CUmemLocation*))     \
  X(MemPoolGetAttribute, "cuMemPoolGetAttribute", (CUmemoryPool, CUmemPool_attribute, void*))       \
  X(MemPoolSetAccess, "cuMemPoolSetAccess", (CUmemoryPool, const CUmemAccessDesc*, size_t))         \
  X(MemPoolSetAttribute, "cuMemPoolSetAttribute", (CUmemoryPool, CUmemPool_attribute, void*))       \
  X(MemPoolTrimTo, "cuMemPoolTrimTo", (CUmemoryPool, size_t))                                       \
  X(MemRelease, "cuMemRelease", (CUmemGenericAllocationHandle))                                     \
  X(MemRetainAllocationHandle, "cuMemRetainAllocationHandle",                                       \
    (CUmemGenericAllocationHandle*, void*))                                                         \
  X(MemSetAccess, "cuMemSetAccess", (CUdeviceptr, size_t, const CUmemAccessDesc*, size_t))          \
  X(MemUnmap, "cuMemUnmap", (CUdeviceptr, size_t))                                                  \
  GPUMEM_WITH_TWIN(X, Memcpy, "cuMemcpy", "_ptds", (CUdeviceptr, CUdeviceptr, size_t))              \
  GPUMEM_WITH_TWIN(X, Memcpy2D, "cuMemcpy2D_v2", "_ptds", (const CUDA_MEMCPY2D*))                   \
  GPUMEM_WITH_TWIN(X, Memcpy2DAsync, "cuMemcpy2DAsync_v2", "_ptsz",                                 \
    (const CUDA_MEMCPY2D*, CUstream))                                                               \
  GPUMEM_WITH_TWIN(X, Memcpy2DUnaligned, "cuMemcpy2DUnaligned_v2", "_ptds", (const CUDA_MEMCPY2D*)) \
  GPUMEM_WITH_TWIN(X, Memcpy3D, "cuMemcpy3D_v2", "_ptds", (const CUDA_MEMCPY3D*))                   \
  GPUMEM_WITH_TWIN(X, Memcpy3DAsync, "cuMemcpy3DAsync_v2", "_ptsz",                                 \
    (const CUDA_MEMCPY3D*, CUstream))                                                               \
  GPUMEM_WITH_TWIN(X, Memcpy3DPeer, "cuMemcpy3DPeer", "_ptds", (const CUDA_MEMCPY3D_PEER*))         \
  X(Memcpy3DPeerAsync, "cuMemcpy3DPeerAsync", (const CUDA_MEMCPY3D_PEER*, CUstream))                \
  GPUMEM_WITH_TWIN(X, MemcpyAsync, "cuMemcpyAsync", "_ptsz",                                        \
    (CUdeviceptr, CUdeviceptr, size_t, CUstream))                                                   \
  GPUMEM_WITH_TWIN(X, MemcpyDtoD, "cuMemcpyDtoD_v2", "_ptds", (CUdeviceptr, CUdeviceptr, size_t))   \
  GPUMEM_WITH_TWIN(X, MemcpyDtoDAsync, "cuMemcpyDtoDAsync_v2", "_ptsz",                             \
    (CUdeviceptr, CUdeviceptr, size_t, CUstream))                                                   \
  X(MemcpyDtoHAsync, "cuMemcpyDtoHAsync_v2", (void*, CUdeviceptr, size_t, CUstream))                \
  X(MemcpyHtoDAsync, "cuMemcpyHtoDAsync_v2", (CUdeviceptr, const void*, size_t, CUstream))          \
  GPUMEM_WITH_TWIN(X, MemcpyPeer, "cuMemcpyPeer", "_ptds",                                          \
    (CUdeviceptr, CUcontext, CUdeviceptr, CUcontext, size_t))                                       \
  X(MemcpyPeerAsync, "cuMemcpyPeerAsync",                                                           \
    (CUdeviceptr, CUcontext, CUdeviceptr, CUcontext, size_t, CUstream))                             \
  X(MipmappedArrayCreate, "cuMipmappedArrayCreate",                                                 \
    (CUmipmappedArray*, const CUDA_ARRAY3D_DESCRIPTOR*, unsigned))                                  \
  X(ModuleGetFunction, "cuModuleGetFunction", (CUfunction*, CUmodule, const char*))                 \
  X(ModuleGetGlobal, "cuModuleGetGlobal_v2", (CUdeviceptr*, size_t*, CUmodule, const char*))        \
  X(ModuleLoad, "cuModuleLoad", (CUmodule*, const char*))                                           \
  X(ModuleLoadData, "cuModuleLoadData", (CUmodule*, const void*))                                   \
  X(ModuleLoadDataEx, "cuModuleLoadDataEx",                                                         \
    (CUmodule*, const void*, unsigned, CUjit_option*, void**))                                      \
  X(ModuleLoadFatBinary, "cuModuleLoadFatBinary", (CUmodule*, const void*))                         \
  X(ModuleUnload, "cuModuleUnload", (CUmodule))                                                     \
  X(PointerGetAttribute, "cuPointerGetAttribute", (void*, CUpointer_attribute, CUdeviceptr))        \
  X(PointerGetAttributes, "cuPointerGetAttributes",                                                 \
    (unsigned, CUpointer_attribute*, void**, CUdeviceptr))                                          \
  X(PointerSetAttribute, "cuPointerSetAttribute", (const void*, CUpointer_attribute, CUdeviceptr))  \
  X(StreamBeginCapture, "cuStreamBeginCapture_v2", (CUstream, CUstreamCaptureMode))                 \
  X(StreamBeginCapturePerThread, "cuStreamBeginCapture_v2_ptsz", (CUstream, CUstreamCaptureMode))   \
  GPUMEM_WITH_TWIN(X, StreamBeginCaptureToCig, "cuStreamBeginCaptureToCig", "_ptsz",                \
    (CUstream, void*))                                                                              \
  X(StreamBeginCaptureToGraph, "cuStreamBeginCaptureToGraph",                                       \
    (CUstream, CUgraph, const CUgraphNode*, const CUgraphEdgeData*, size_t, CUstreamCaptureMode))   \
  X(StreamBeginCaptureToGraphPerThread, "cuStreamBeginCaptureToGraph_ptsz",                         \
    (CUstream, CUgraph, const CUgraphNode*, const CUgraphEdgeData*, size_t, CUstreamCaptureMode))   \
  GPUMEM_WITH_TWIN(X, StreamBeginCaptureV1, "cuStreamBeginCapture", "_ptsz", (CUstream))            \
  GPUMEM_WITH_TWIN(X, StreamBeginRecaptureToGraph, "cuStreamBeginRecaptureToGraph", "_ptsz",        \
    (CUstream, CUstreamCaptureMode, CUgraph, void*, void*))                                         \
  X(StreamCreate, "cuStreamCreate", (CUstream*, unsigned))                                          \
  X(StreamDestroy, "cuStreamDestroy_v2", (CUstream))                                                \
  X(StreamDestroyV1, "cuStreamDestroy", (CUstream))                                                 \
  X(StreamEndCapture, "cuStreamEndCapture", (CUstream, CUgraph*))                                   \
  X(StreamEndCapturePerThread, "cuStreamEndCapture_ptsz", (CUstream, CUgraph*))                     \
  GPUMEM_WITH_TWIN(X, StreamEndCaptureToCig, "cuStreamEndCaptureToCig", "_ptsz", (CUstream))        \
  X(StreamGetCtx, "cuStreamGetCtx", (CUstream, CUcontext*))                                         \
  X(StreamGetCtxV2, "cuStreamGetCtx_v2", (CUstream, CUcontext*, CUgreenCtx*))                       \
  X(StreamGetId, "cuStreamGetId", (CUstream, unsigned long long*))                                  \
  X(StreamIsCapturing, "cuStreamIsCapturing", (CUstream, CUstreamCaptureStatus*))                   \
  X(StreamSynchronize, "cuStreamSynchronize", (CUstream))                                           \
  GPUMEM_WITH_TWIN(X, StreamWaitEvent, "cuStreamWaitEvent", "_ptsz", (CUstream, CUevent, unsigned)) \
  X(ThreadExchangeStreamCaptureMode, "cuThreadExchangeStreamCaptureMode", (CUstreamCaptureMode*))
// clang-format on

// No pointer is null: a function that the driver lacks returns an error.
struct CudaApi {
// NOLINTNEXTLINE(bugprone-macro-parentheses): the arguments form a declarator.
#define GPUMEM_DECLARE(member, symbol, parameters) CUresult(*member) parameters;
  GPUMEM_CUDA_FUNCTIONS(GPUMEM_DECLARE)
#undef GPUMEM_DECLARE
};

inline constexpr const char* kDriverLibrary = "libcuda.so.1";

// A handle for dlsym. Null until the program has loaded the driver.
void* LoadedDriver();

// The driver's functions, or another preloaded library's wrappers of them; never the hooks. Loads
// the driver if the program has not.
const CudaApi& Cuda();

// An error reads "cuMemMap gave CUDA_ERROR_..." and keeps its code for ToCudaResult.
absl::Status Check(CUresult result, std::string_view function);
CUresult ToCudaResult(const absl::Status& status);
// Whether every later call will fail too, as after a kernel's bad access.
bool IsSticky(CUresult result);

}  // namespace gpumem
