#include "allocator/block_table.h"

#include <utility>

namespace gpumem {

void BlockTable::Grow() {
  const std::vector<LiveBlock*> old =
      std::exchange(buckets_, std::vector<LiveBlock*>(buckets_.size() * 2));
  --shift_;
  most_ *= 2;
  for (LiveBlock* block : old) {
    while (block != nullptr) Link(*std::exchange(block, block->next_in_bucket));
  }
}

LiveBlock* BlockTable::SearchFor(Address address) const {
  if (newest_ != nullptr && newest_->range.Contains(address)) return newest_;
  for (LiveBlock* block : buckets_) {
    for (; block != nullptr; block = block->next_in_bucket) {
      if (block->range.Contains(address)) return block;
    }
  }
  return nullptr;
}

std::vector<LiveBlock*> BlockTable::All() const {
  std::vector<LiveBlock*> blocks;
  blocks.reserve(count_);
  if (newest_ != nullptr) blocks.push_back(newest_);
  for (LiveBlock* block : buckets_) {
    for (; block != nullptr; block = block->next_in_bucket) blocks.push_back(block);
  }
  return blocks;
}

}  // namespace gpumem
