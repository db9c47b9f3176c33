// How the runtime and the libraries above it reach the driver: as NVIDIA's do, by one dlsym and
// then cuGetProcAddress for each function at the version of its ABI. So whatever hooks those
// routes sees these libraries' calls too.

#pragma once

#include <cuda.h>

#include "simulator/common/exports.h"

// X(name, ABI version), with STREAM in place of X where there is a per-thread variant.
#define GPUSIM_DRIVER_FUNCTIONS(X, STREAM)             \
  X(cuInit, 2000)                                      \
  X(cuDriverGetVersion, 2020)                          \
  X(cuDeviceGetCount, 2000)                            \
  X(cuDeviceGetAttribute, 2000)                        \
  X(cuDeviceGetName, 2000)                             \
  X(cuDeviceGetUuid, 11040)                            \
  X(cuDeviceGetPCIBusId, 4010)                         \
  X(cuDeviceTotalMem, 3020)                            \
  X(cuDeviceCanAccessPeer, 4000)                       \
  X(cuDevicePrimaryCtxRetain, 7000)                    \
  X(cuDevicePrimaryCtxRelease, 7000)                   \
  X(cuDevicePrimaryCtxReset, 7000)                     \
  X(cuDevicePrimaryCtxGetState, 7000)                  \
  X(cuDevicePrimaryCtxSetFlags, 11000)                 \
  X(cuCtxGetCurrent, 4000)                             \
  X(cuCtxSetCurrent, 4000)                             \
  X(cuCtxGetDevice, 2000)                              \
  X(cuCtxSynchronize, 2000)                            \
  X(cuCtxSetLimit, 3010)                               \
  X(cuCtxGetStreamPriorityRange, 5050)                 \
  X(cuCtxEnablePeerAccess, 4000)                       \
  X(cuCtxDisablePeerAccess, 4000)                      \
  X(cuMemGetInfo, 3020)                                \
  X(cuMemAlloc, 3020)                                  \
  X(cuMemAllocPitch, 3020)                             \
  X(cuMemAllocManaged, 6000)                           \
  X(cuMemFree, 3020)                                   \
  X(cuMemHostAlloc, 2020)                              \
  X(cuMemFreeHost, 2000)                               \
  X(cuMemHostRegister, 6050)                           \
  X(cuMemHostUnregister, 4000)                         \
  X(cuMemHostGetDevicePointer, 3020)                   \
  X(cuPointerGetAttributes, 7000)                      \
  X(cuIpcGetMemHandle, 4010)                           \
  X(cuIpcOpenMemHandle, 11000)                         \
  X(cuIpcCloseMemHandle, 4010)                         \
  X(cuIpcGetEventHandle, 4010)                         \
  X(cuIpcOpenEventHandle, 4010)                        \
  STREAM(cuMemAllocAsync, 11020)                       \
  STREAM(cuMemAllocFromPoolAsync, 11020)               \
  STREAM(cuMemFreeAsync, 11020)                        \
  X(cuDeviceGetDefaultMemPool, 11020)                  \
  X(cuDeviceGetMemPool, 11020)                         \
  X(cuDeviceSetMemPool, 11020)                         \
  X(cuMemPoolCreate, 11020)                            \
  X(cuMemPoolDestroy, 11020)                           \
  X(cuMemPoolTrimTo, 11020)                            \
  X(cuMemPoolGetAttribute, 11020)                      \
  X(cuMemPoolSetAttribute, 11020)                      \
  X(cuMemPoolGetAccess, 11020)                         \
  X(cuMemPoolSetAccess, 11020)                         \
  STREAM(cuMemcpy, 4000)                               \
  STREAM(cuMemcpyAsync, 4000)                          \
  STREAM(cuMemcpyHtoD, 3020)                           \
  STREAM(cuMemcpyHtoDAsync, 3020)                      \
  STREAM(cuMemcpyDtoH, 3020)                           \
  STREAM(cuMemcpyDtoHAsync, 3020)                      \
  STREAM(cuMemcpyDtoD, 3020)                           \
  STREAM(cuMemcpyDtoDAsync, 3020)                      \
  STREAM(cuMemcpyPeer, 4000)                           \
  STREAM(cuMemcpyPeerAsync, 4000)                      \
  STREAM(cuMemcpy2DUnaligned, 3020)                    \
  STREAM(cuMemcpy2DAsync, 3020)                        \
  STREAM(cuMemsetD8, 3020)                             \
  STREAM(cuMemsetD8Async, 3020)                        \
  STREAM(cuMemsetD2D8, 3020)                           \
  STREAM(cuMemsetD2D8Async, 3020)                      \
  X(cuStreamCreateWithPriority, 5050)                  \
  X(cuStreamDestroy, 4000)                             \
  STREAM(cuStreamGetId, 12000)                         \
  STREAM(cuStreamGetDevice, 12080)                     \
  STREAM(cuStreamGetFlags, 5050)                       \
  STREAM(cuStreamGetPriority, 5050)                    \
  STREAM(cuStreamQuery, 2000)                          \
  STREAM(cuStreamSynchronize, 2000)                    \
  STREAM(cuStreamWaitEvent, 3020)                      \
  STREAM(cuStreamAddCallback, 5000)                    \
  STREAM(cuLaunchHostFunc, 10000)                      \
  X(cuEventCreate, 2000)                               \
  X(cuEventDestroy, 4000)                              \
  STREAM(cuEventRecord, 2000)                          \
  STREAM(cuEventRecordWithFlags, 11010)                \
  X(cuEventQuery, 2000)                                \
  X(cuEventSynchronize, 2000)                          \
  X(cuEventElapsedTime, 2000)                          \
  STREAM(cuStreamBeginCapture, 10010)                  \
  STREAM(cuStreamEndCapture, 10000)                    \
  STREAM(cuStreamIsCapturing, 10000)                   \
  STREAM(cuStreamGetCaptureInfo, 12030)                \
  X(cuThreadExchangeStreamCaptureMode, 10010)          \
  X(cuGraphGetNodes, 10000)                            \
  X(cuGraphDestroy, 10000)                             \
  X(cuGraphInstantiateWithFlags, 11040)                \
  X(cuGraphExecDestroy, 10000)                         \
  STREAM(cuGraphLaunch, 10000)                         \
  X(cuFuncGetAttribute, 2020)                          \
  X(cuFuncSetAttribute, 9000)                          \
  X(cuFuncSetCacheConfig, 3000)                        \
  X(cuOccupancyMaxActiveBlocksPerMultiprocessor, 6050) \
  STREAM(cuLaunchKernel, 4000)

namespace gpusim {

template <typename Pointer>
struct DriverFunction;

template <typename... Parameters>
struct DriverFunction<CUresult (*)(Parameters...)> {
  CUresult operator()(Parameters... arguments) const {
    void* function =
        per_thread != nullptr && PerThreadDefaultStream::IsActive() ? per_thread : ordinary;
    // The runtime knows this code as cudaErrorCallRequiresNewerDriver.
    if (function == nullptr) return static_cast<CUresult>(36);
    return reinterpret_cast<CUresult (*)(Parameters...)>(function)(arguments...);
  }

  void* ordinary = nullptr;
  void* per_thread = nullptr;
};

struct DriverLink {
// NOLINTNEXTLINE(bugprone-macro-parentheses): it declares a member.
#define GPUSIM_MEMBER(name, version) DriverFunction<decltype(&::name)> name;
  GPUSIM_MEMBER(cuGetProcAddress, 12000)
  GPUSIM_DRIVER_FUNCTIONS(GPUSIM_MEMBER, GPUSIM_MEMBER)
#undef GPUSIM_MEMBER
};

// Looks every function up at its first call. Does not call cuInit.
const DriverLink& Driver();

}  // namespace gpusim
