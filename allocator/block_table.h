#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include "allocator/free_space.h"
#include "allocator/node_pool.h"
#include "allocator/step_recorder.h"
#include "base/units.h"

namespace gpumem {

// A live block, in one cache line. Its range includes its padding.
struct alignas(64) LiveBlock : Cut {
  uint32_t padding : 21 = 0;   // What alignment added to the request.
  bool small : 1 = false;      // Whether it lies among the small blocks.
  bool shared : 1 = false;     // Whether it has other users.
  bool described : 1 = false;  // Whether the arena keeps its BlockFacts.
  Ticket ticket = 0;
  StreamId stream;
  LiveBlock* next_in_bucket = nullptr;

  Bytes requested() const { return range.size() - Bytes(padding); }
};
static_assert(sizeof(LiveBlock) == 64);

// The live blocks, by their first address. Chained, since the blocks cannot move, and since an
// insertion then needs no search. Not thread-safe.
class BlockTable {
 public:
  // A block is neither listed nor in the table when it is made, or when it is deleted.
  LiveBlock& New() { return pool_.New(); }
  void Delete(LiveBlock& block) { pool_.Delete(block); }

  void Insert(LiveBlock& block) {
    if (++count_ > most_) Grow();
    if (crowded()) [[unlikely]] {
      __builtin_prefetch(&buckets_[BucketOf(block.range.begin)], /*for writing*/ 1);
      LinkNewest();
      newest_ = &block;
    } else {
      Link(block);
    }
  }

  // Whether the blocks have outgrown the processor's caches. It then pays to ask for memory during
  // one call, and to use it during the next.
  bool crowded() const { return count_ >= kCrowd; }

  // These are null if no block starts there.
  LiveBlock* Find(Address address) const {
    if (IsNewest(address)) return newest_;
    LiveBlock* block = buckets_[BucketOf(address)];
    while (block != nullptr && block->range.begin != address) block = block->next_in_bucket;
    return block;
  }
  LiveBlock* Extract(Address address) {
    if (IsNewest(address)) LinkNewest();
    LiveBlock** place = &buckets_[BucketOf(address)];
    while (*place != nullptr && (*place)->range.begin != address) place = &(*place)->next_in_bucket;
    LiveBlock* block = *place;
    if (block == nullptr) return nullptr;
    *place = block->next_in_bucket;
    --count_;
    return block;
  }

  // These visit every block. The first is null if none has `address`.
  LiveBlock* SearchFor(Address address) const;
  std::vector<LiveBlock*> All() const;

 private:
  size_t BucketOf(Address address) const {
    // Addresses come in even strides, which one multiplication alone can fold onto few buckets.
    constexpr uint64_t kOdd = 0x9e3779b97f4a7c15;
    const uint64_t mixed = address.value() * kOdd;
    return ((mixed ^ (mixed >> 32)) * kOdd) >> shift_;
  }

  void Link(LiveBlock& block) {
    LiveBlock*& bucket = buckets_[BucketOf(block.range.begin)];
    block.next_in_bucket = bucket;
    bucket = &block;
  }

  bool IsNewest(Address address) const {
    return newest_ != nullptr && newest_->range.begin == address;
  }
  void LinkNewest() {
    if (newest_ != nullptr) Link(*std::exchange(newest_, nullptr));
  }

  void Grow();

  static constexpr int kFirstBits = 12;
  static constexpr size_t kCrowd = 32'768;

  NodePool<LiveBlock> pool_;
  std::vector<LiveBlock*> buckets_ = std::vector<LiveBlock*>(size_t{1} << kFirstBits);
  int shift_ = 64 - kFirstBits;
  LiveBlock* newest_ = nullptr;  // Counted, but not yet in its bucket.
  size_t count_ = 0;
  size_t most_ = buckets_.size() / 2;
};

}  // namespace gpumem
