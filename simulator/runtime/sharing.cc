// Sharing memory and events between processes.

#include <bit>

#include "simulator/runtime/call.h"

namespace gpusim {

GPUSIM_EXPORT cudaError_t cudaIpcGetMemHandle(cudaIpcMemHandle_t* handle, void* pointer) {
  return CallInContext(Driver().cuIpcGetMemHandle, reinterpret_cast<CUipcMemHandle*>(handle),
                       Address(pointer));
}

GPUSIM_EXPORT cudaError_t cudaIpcOpenMemHandle(void** pointer, cudaIpcMemHandle_t handle,
                                               unsigned flags) {
  return CallInContext(Driver().cuIpcOpenMemHandle, AddressOut(pointer),
                       std::bit_cast<CUipcMemHandle>(handle), flags);
}

GPUSIM_EXPORT cudaError_t cudaIpcCloseMemHandle(void* pointer) {
  return CallInContext(Driver().cuIpcCloseMemHandle, Address(pointer));
}

GPUSIM_EXPORT cudaError_t cudaIpcGetEventHandle(cudaIpcEventHandle_t* handle, cudaEvent_t event) {
  return Call(Driver().cuIpcGetEventHandle, reinterpret_cast<CUipcEventHandle*>(handle), event);
}

GPUSIM_EXPORT cudaError_t cudaIpcOpenEventHandle(cudaEvent_t* event, cudaIpcEventHandle_t handle) {
  return CallInContext(Driver().cuIpcOpenEventHandle, event,
                       std::bit_cast<CUipcEventHandle>(handle));
}

}  // namespace gpusim
