// The functions of PyTorch's core libraries that the adapter calls.

#pragma once

#include <cuda.h>

#include <array>
#include <atomic>
#include <string_view>

#include "absl/status/statusor.h"
#include "shim/pytorch/abi.h"

// A macro, since it is also the hook's assembler name.
#define GPUMEM_REPORT_MEMORY_USAGE "_ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE"

namespace gpumem::pytorch {

using ReportMemoryUsageFunction = void(void*, int64_t, size_t, size_t, TorchDevice);

// The allocator that PyTorch is about to use, or null. `library` is libc10_cuda's handle.
NativeAllocator* CurrentAllocator(void* library);

// Turns PyTorch's streams into CUDA's. Apart from the rest, since observing needs it too.
struct StreamFunctions {
  // Fails, naming it, if a function is missing.
  static absl::StatusOr<StreamFunctions> Bind(void* library);

  CUstream Current(DeviceIndex device) const {
    const TorchStream stream = get_current(device);
    return handle_of(&stream);
  }

  TorchStream (*get_current)(DeviceIndex) = nullptr;
  CUstream (*handle_of)(const TorchStream*) = nullptr;
};

class Libc10 {
 public:
  // Fails, naming it, if a function is missing.
  static absl::StatusOr<Libc10> Bind(void* library);

  int (*get_device)(DeviceIndex*) = nullptr;
  StreamFunctions streams;
  int (*memcpy_peer_async)(void*, int, const void*, int, size_t, CUstream) = nullptr;
  ReportMemoryUsageFunction* report_memory_usage = nullptr;
  void (*report_out_of_memory)(int64_t, size_t, size_t, TorchDevice) = nullptr;

  // Makes a std::string that the program's own C++ runtime can destroy.
  void ConstructString(void* place, std::string_view text) const;

  enum class Error { kRuntime, kOutOfMemory };
  // Throws c10::Error or c10::OutOfMemoryError, built and thrown by the program's own C++ runtime:
  // it is that runtime that will catch, count and free it.
  [[noreturn]] void Throw(Error kind, std::string_view message) const;

 private:
  struct SourceLocation {
    const char* function;
    const char* file;
    uint32_t line;
  };
  using String = std::array<void*, 4>;  // Room for a std::string.
  using ErrorConstructor = void(void* self, SourceLocation, String* message);

  void (*construct_string_)(void*, const char*, size_t, const void* allocator) = nullptr;
  void (*destroy_string_)(String*) = nullptr;
  void* (*allocate_exception_)(size_t) = nullptr;
  void (*throw_exception_)(void*, void* type, void* destructor) = nullptr;
  ErrorConstructor* construct_error_ = nullptr;
  void** out_of_memory_table_ = nullptr;
};

}  // namespace gpumem::pytorch
