#include "runtime/host_blocks.h"

#include <optional>

namespace gpumem {

void HostBlocks::Add(Address address, const Block& block) {
  const MutexLock lock(mutex_);
  blocks_.insert_or_assign(address, block);
}

CUresult HostBlocks::Free(Address address, absl::FunctionRef<CUresult()> forward) {
  // First, since another thread may be given the address as soon as the driver has it.
  std::optional<Block> block;
  {
    const MutexLock lock(mutex_);
    if (const auto node = blocks_.extract(address)) block = node.mapped();
  }
  const CUresult result = forward();
  if (block && result != CUDA_SUCCESS) Add(address, *block);
  return result;
}

void HostBlocks::ForgetContext(uint64_t context) {
  const MutexLock lock(mutex_);
  absl::erase_if(blocks_, [&](const auto& entry) { return entry.second.context == context; });
}

Bytes HostBlocks::Total(Kind kind) const {
  const MutexLock lock(mutex_);
  Bytes total;
  for (const auto& [address, block] : blocks_) {
    if (block.kind == kind) total += block.size;
  }
  return total;
}

}  // namespace gpumem
