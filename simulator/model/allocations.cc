#include "simulator/model/allocations.h"

#include <cinttypes>
#include <utility>
#include <vector>

#include "simulator/common/text.h"
#include "simulator/model/checker.h"
#include "simulator/model/costs.h"
#include "simulator/model/refusal.h"

namespace gpusim {

namespace {

bool IsPacked(uint64_t size) { return size <= kGranularity / 2; }

}  // namespace

void Allocations::Charge(const Context& context, uint64_t size, int sign) {
  Account& account =
      accounts_.try_emplace(&context, Account{devices_.Take(context.device, 0)}).first->second;
  uint64_t small_bytes = account.small_bytes;
  uint64_t large_bytes = account.large_bytes;
  if (IsPacked(size)) {
    small_bytes += sign * RoundUp(size, kAlignment);
  } else {
    large_bytes += sign * RoundUp(size, kGranularity);
  }
  const uint64_t before = account.lease.bytes();
  account.lease.Resize(RoundUp(small_bytes, kGranularity) + large_bytes);
  if (account.lease.bytes() != before) {
    devices_.machine().AddDriverTime(sign > 0 ? kAllocateCost : kFreeCost);
  }
  account.small_bytes = small_bytes;
  account.large_bytes = large_bytes;
}

uint64_t Allocations::Add(Context& context, Region region) {
  owners_.emplace(region.base, &context);
  return space_.Add(std::move(region)).base;
}

uint64_t Allocations::Allocate(Context& context, uint64_t size) {
  Require(size > 0);
  RequirePlausibleSize(size);
  Charge(context, size, 1);
  try {
    auto memory = Memory::OnDevice(size);
    return Add(context, {space_.Allocate(size), RegionKind::kAllocation, context.device,
                         std::move(memory), context.grants});
  } catch (...) {
    Charge(context, size, -1);
    throw;
  }
}

uint64_t Allocations::AllocateOnHost(Context& context, RegionKind kind, uint64_t size) {
  Require(size > 0);
  const auto memory = Memory::OnHost(size);
  return Add(context, {reinterpret_cast<uint64_t>(memory->host()), kind, context.device, memory,
                       Grants::ForAll()});
}

void Allocations::Register(Context& context, void* bytes, uint64_t size) {
  const auto base = reinterpret_cast<uint64_t>(bytes);
  Require(bytes != nullptr && size > 0 && base + size > base && !space_.IsDeviceAddress(base));
  Require(space_.IsVacant(base, size), CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED);
  Add(context, {base, RegionKind::kRegistered, context.device, Memory::Borrowed(bytes, size),
                Grants::ForAll()});
}

Context* Allocations::Owner(uint64_t base) const {
  const auto owner = owners_.find(base);
  return owner == owners_.end() ? nullptr : owner->second;
}

Share Allocations::MakeShareable(uint64_t base) {
  const Context& owner = Deref(Owner(base));
  const Region& region = *space_.Find(base);
  Require(region.kind == RegionKind::kAllocation);
  if (const Share* share = region.memory->share()) return *share;
  Account& account = accounts_.at(&owner);
  const Share share = account.lease.MakeShare(
      region.size(), IsPacked(region.size()) ? 0 : RoundUp(region.size(), kGranularity));
  account.large_bytes -= share.charged;
  region.memory->MoveTo(devices_.machine(), share);
  return share;
}

void Allocations::WaitAndFree(uint64_t base) {
  const Context& owner = Deref(Owner(base));
  owner.all_work.Finish();
  for (const Context* accessor : owner.accessors) accessor->all_work.Finish();
  CheckNothingPending("free", *space_.Find(base)->memory, base);
  Free(base);
}

void Allocations::Free(uint64_t base) {
  const Region& region = *space_.Find(base);
  if (region.kind == RegionKind::kAllocation) {
    const Share* share = region.memory->share();
    if (share != nullptr && devices_.machine().WithShares(
                                [&](Shares& shares) { return shares.IsHeldElsewhere(*share); })) {
      ReportViolation(Format("free at %#" PRIx64 " while another process has it open", base));
    }
    if (share == nullptr || IsPacked(region.size())) {
      Charge(*Owner(base), region.size(), -1);
    } else {
      devices_.machine().AddDriverTime(kFreeCost);
    }
    space_.Free(base, region.size());
  }
  space_.Remove(base);
  owners_.erase(base);
}

void Allocations::FreeAllOf(const Context& context) {
  std::vector<uint64_t> bases;
  for (const auto& [base, owner] : owners_) {
    if (owner == &context) bases.push_back(base);
  }
  for (const uint64_t base : bases) WaitAndFree(base);
  accounts_.erase(&context);
}

}  // namespace gpusim
