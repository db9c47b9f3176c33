#include "shim/pytorch/libc10.h"

#include <dlfcn.h>

#include <cstdlib>

#include "absl/strings/str_cat.h"
#include "base/dynamic_symbols.h"

namespace gpumem::pytorch {
namespace {

// Keeps the first failure.
struct Binder {
  template <typename Target>
  void operator()(Target*& target, const char* symbol) {
    if (BindSymbol(library, symbol, target)) return;
    status.Update(absl::NotFoundError(absl::StrCat("it lacks ", symbol)));
  }

  void* library;
  absl::Status status;
};

}  // namespace

NativeAllocator* CurrentAllocator(void* library) {
  std::atomic<NativeAllocator*>* allocator = nullptr;
  constexpr const char* kName = "_ZN3c104cuda20CUDACachingAllocator9allocatorE";
  // An executable that names the variable has its own copy, which the library then uses too.
  return BindSymbol(RTLD_DEFAULT, kName, allocator) || BindSymbol(library, kName, allocator)
             ? allocator->load()
             : nullptr;
}

absl::StatusOr<StreamFunctions> StreamFunctions::Bind(void* library) {
  StreamFunctions streams;
  Binder bind{library};
  bind(streams.get_current, "_ZN3c104cuda20getCurrentCUDAStreamEa");
  bind(streams.handle_of, "_ZNK3c104cuda10CUDAStream6streamEv");
  if (!bind.status.ok()) return bind.status;
  return streams;
}

absl::StatusOr<Libc10> Libc10::Bind(void* library) {
  const absl::StatusOr<StreamFunctions> streams = StreamFunctions::Bind(library);
  if (!streams.ok()) return streams.status();
  Libc10 c10;
  c10.streams = *streams;
  Binder bind{library};
  bind(c10.get_device, "_ZN3c104cuda9GetDeviceEPa");
  bind(c10.memcpy_peer_async, "cudaMemcpyPeerAsync");
  bind(c10.report_memory_usage, GPUMEM_REPORT_MEMORY_USAGE);
  bind(c10.report_out_of_memory, "_ZN3c1027reportOutOfMemoryToProfilerElmmNS_6DeviceE");
  // Wheels up to 2.6 are built for the std::string of before C++11.
  if (BindSymbol(library, "_ZN3c105ErrorC1ENS_14SourceLocationESs", c10.construct_error_)) {
    bind(c10.construct_string_, "_ZNSsC1EPKcmRKSaIcE");
    bind(c10.destroy_string_, "_ZNSsD1Ev");
  } else {
    bind(
        c10.construct_error_,
        "_ZN3c105ErrorC1ENS_14SourceLocationENSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE");
    bind(c10.construct_string_,
         "_ZNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEC1EPKcmRKS3_");
    bind(c10.destroy_string_, "_ZNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEED1Ev");
  }
  bind(c10.allocate_exception_, "__cxa_allocate_exception");
  bind(c10.throw_exception_, "__cxa_throw");
  bind(c10.out_of_memory_table_, "_ZTVN3c1016OutOfMemoryErrorE");
  if (!bind.status.ok()) return bind.status;
  return c10;
}

void Libc10::ConstructString(void* place, std::string_view text) const {
  const char stateless_allocator = 0;
  construct_string_(place, text.data(), text.size(), &stateless_allocator);
}

void Libc10::Throw(Error kind, std::string_view message) const {
  constexpr size_t kRoomForError = 2048;  // Over ten times its size in any known release.
  void* error = allocate_exception_(kRoomForError);
  String text{};
  ConstructString(&text, message);
  construct_error_(error, {"allocate", "libgpumem.so", 0}, &text);
  destroy_string_(&text);

  // OutOfMemoryError adds nothing to Error but its type. In a virtual table, the type's description
  // comes just before the slots, and the first slot is the destructor.
  void**& slots = *static_cast<void***>(error);
  if (kind == Error::kOutOfMemory) slots = out_of_memory_table_ + 2;
  throw_exception_(error, slots[-1], slots[0]);
  std::abort();
}

}  // namespace gpumem::pytorch
