#include "simulator/model/legacy_ipc.h"

#include <unistd.h>

#include <array>
#include <bit>
#include <utility>
#include <vector>

#include "simulator/model/checker.h"
#include "simulator/model/refusal.h"

namespace gpusim {
namespace {

// What the bytes of either kind of handle mean.
struct IpcContents {
  enum class Kind : uint64_t { kMemory = 0x6d656d2d6d697367, kEvent = 0x7476652d6d697367 };

  Kind kind;
  int64_t exporter;
  uint64_t share = 0;
  std::array<uint64_t, 5> zeros{};
};

// The header leaves out a handle that is opened where it was made. Drivers give this error.
template <typename Handle>
IpcContents ForeignContents(const Handle& handle, IpcContents::Kind kind) {
  const auto contents = std::bit_cast<IpcContents>(handle);
  Require(contents.kind == kind);
  Require(contents.exporter != getpid(), CUDA_ERROR_INVALID_CONTEXT);
  return contents;
}

}  // namespace

CUipcMemHandle LegacyIpc::Export(uint64_t base) {
  return std::bit_cast<CUipcMemHandle>(
      IpcContents{IpcContents::Kind::kMemory, getpid(), allocations_.MakeShareable(base).id});
}

uint64_t LegacyIpc::Open(Context& context, const CUipcMemHandle& handle) {
  const uint64_t share = ForeignContents(handle, IpcContents::Kind::kMemory).share;
  for (auto& [base, import] : imports_) {
    if (import.share != share || import.context->device != context.device) continue;
    Require(import.context == &context, CUDA_ERROR_ALREADY_MAPPED);
    ++import.opens;
    return base;
  }
  Require(devices_.machine().WithShares([&](Shares& shares) { return shares.IsWithMaker(share); }),
          CUDA_ERROR_INVALID_HANDLE);
  std::shared_ptr<Memory> memory = Memory::OfShare(devices_.machine(), share);
  const int device = devices_.OrdinalOf(memory->share()->card);
  std::shared_ptr<Grants> grants = context.grants;
  if (device != context.device) {
    grants = Grants::ForDevice(device);
    grants->Set(context.device, CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
  }
  const uint64_t base = space_.Allocate(memory->size());
  space_.Add({base, RegionKind::kAllocation, device, std::move(memory), std::move(grants)});
  imports_.emplace(base, Import{&context, share});
  return base;
}

void LegacyIpc::Close(uint64_t base) {
  const auto import = imports_.find(base);
  Require(import != imports_.end());
  if (--import->second.opens == 0) Unmap(base);
}

void LegacyIpc::CloseAllOf(const Context& context) {
  std::vector<uint64_t> bases;
  for (const auto& [base, import] : imports_) {
    if (import.context == &context) bases.push_back(base);
  }
  for (const uint64_t base : bases) Unmap(base);
}

void LegacyIpc::Unmap(uint64_t base) {
  const Context& context = *imports_.extract(base).mapped().context;
  context.all_work.Finish();
  for (const Context* accessor : context.accessors) accessor->all_work.Finish();
  const Region& region = *space_.Find(base);
  CheckNothingPending("free", *region.memory, base);
  space_.Free(base, region.size());
  space_.Remove(base);
}

CUipcEventHandle LegacyIpc::Export(Event& event) {
  Require((event.flags & CU_EVENT_INTERPROCESS) != 0, CUDA_ERROR_INVALID_HANDLE);
  event.is_shared = true;
  event.clock.Finish();
  return std::bit_cast<CUipcEventHandle>(IpcContents{IpcContents::Kind::kEvent, getpid()});
}

Event LegacyIpc::Open(Context& context, const CUipcEventHandle& handle) {
  ForeignContents(handle, IpcContents::Kind::kEvent);
  return {.context = &context, .flags = CU_EVENT_DISABLE_TIMING, .is_shared = true};
}

}  // namespace gpusim
