// PyTorch's types as they cross its allocator's virtual calls. The library is built without
// PyTorch's headers, so that one binary serves every release.

#pragma once

#include <cuda.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

namespace gpumem::pytorch {

using DeviceIndex = int8_t;
using Deleter = void (*)(void*);

struct TorchDevice {
  static constexpr int8_t kCuda = 1;

  int8_t type;
  DeviceIndex index;
};

struct TorchStream {
  TorchDevice device;
  int64_t id;
};

struct PoolId {
  uint64_t first;
  uint64_t second;

  bool operator==(const PoolId&) const = default;
};

using PoolFilter = std::function<bool(CUstream)>;
using OutOfMemoryObserver =
    std::function<void(int64_t device, size_t size, size_t allowed, size_t free)>;

// Where a program was, as PyTorch records it for its history. Made and destroyed by PyTorch's code.
using Traceback = std::shared_ptr<void>;
using GatherTraceback = Traceback (*)();
// Each adds to the one before: for live blocks, for allocations in the trace, for frees.
enum class TracebackLevel : int { kNever, kState, kAllocations, kAll };

// A base for results that are written straight into the caller's object, as those of a type with a
// destructor are. The caller owns what they point to, so nothing is released here.
struct ReturnedInPlace {
  ~ReturnedInPlace() {}  // NOLINT(modernize-use-equals-default): must not be trivial.
};

struct DataPtr : ReturnedInPlace {
  void* data;
  Deleter deleter;
  void* context;
  TorchDevice device;
};

template <typename Element>
struct Vector {
  Element* begin;
  Element* end;
  Element* capacity;
};

struct CheckpointDelta : ReturnedInPlace {
  Vector<void*> freed;
  Vector<DataPtr> allocated;
};

struct ShareableHandle : ReturnedInPlace {
  // `construct` makes the program's kind of std::string at the address that it is given.
  template <typename Construct>
  ShareableHandle(ptrdiff_t offset, Construct construct) : offset(offset) {
    construct(&string);
  }

  ptrdiff_t offset;
  void* string = nullptr;  // Its first word. The caller has room for the rest, if there is any.
};

struct NativeAllocator {
  void** virtual_table;
};

// The virtual methods that gpumem takes over or calls. A class passed by value arrives as a
// pointer. The strings are only read, and only in releases that have this library's std::string.
struct AllocatorMethods {
  using Self = NativeAllocator*;

  DataPtr (*allocate)(Self, size_t);
  Deleter (*raw_deleter)(Self);
  void* (*raw_alloc)(Self, size_t);
  void* (*raw_alloc_with_stream)(Self, size_t, CUstream);
  void (*raw_delete)(Self, void*);
  void (*record_stream)(Self, const DataPtr&, TorchStream);
  void (*empty_cache)(Self);
  void (*empty_pool_cache)(Self, PoolId);  // Later releases' form of empty_cache.
  void (*cache_info)(Self, DeviceIndex, size_t*);
  void* (*get_base_allocation)(Self, void*, size_t*);
  void (*reset_peak_stats)(Self, DeviceIndex);
  void (*reset_accumulated_stats)(Self, DeviceIndex);
  void (*begin_allocate_to_pool)(Self, DeviceIndex, PoolId, PoolFilter*);
  void (*end_allocate_to_pool)(Self, DeviceIndex, PoolId);
  CheckpointDelta (*set_checkpoint_pool_state)(Self, DeviceIndex, void*);
  ShareableHandle (*share_ipc_handle)(Self, void*);
  int (*memcpy_async)(Self, void*, int, const void*, int, size_t, CUstream, bool);
  void (*enable)(Self, bool);
  void (*set_memory_fraction)(Self, double, DeviceIndex);
  double (*get_memory_fraction)(Self, DeviceIndex);
  void (*attach_out_of_memory_observer)(Self, OutOfMemoryObserver*);
  // Each of these has a form for earlier releases, and one or two for later ones.
  void (*lend_pool)(Self, DeviceIndex, PoolId);
  void (*lend_pool_or_stop)(Self, DeviceIndex, PoolId, bool);
  void (*record_history)(Self, bool, GatherTraceback, size_t, TracebackLevel);
  void (*record_history_clearing)(Self, bool, GatherTraceback, size_t, TracebackLevel, bool);
  void (*record_history_skipping)(Self, bool, GatherTraceback, size_t, TracebackLevel, bool,
                                  const std::vector<std::string>&);
  void (*set_user_metadata)(Self, const std::string&);
  void (*push_compile_context)(Self, std::string&);
  void (*pop_compile_context)(Self);
};

}  // namespace gpumem::pytorch
