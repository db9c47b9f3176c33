#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "allocator/page_sizes.h"
#include "base/units.h"

namespace gpumem {

// Notices state being made. Weights, an optimizer's state and a batch of results come as a long run
// of large allocations with no free between them, early in a stage of the program: before its first
// step has ended, and again after it has emptied its cache. Such blocks may outlive all of their
// neighbours, so it matters which pages they share. Not thread-safe.
class RunDetector {
 public:
  // For each large block. Returns whether it belongs to such a run.
  bool NoteAllocation(Bytes size, Bytes held) {
    // A loop without steps has runs for ever, and placing them with care takes time.
    if (++length_ <= kLongestAccident || stepped_ || total_ >= held * 2) return false;
    if (length_ == kLongestAccident + 1) slabs_.clear();
    total_ += size;
    return true;
  }
  void NoteFree() { length_ = 0; }
  void NoteStep() { stepped_ = true; }
  void NoteEmptiedCache() { *this = {}; }

  // Blocks that share pages, and whose size keeps coming back in a run, get pages to themselves:
  // one size is one role, such as an adapter beside a base matrix, and they tend to die together.
  struct Slab {
    Bytes size;
    Bytes seen;
    Range rest;  // Of its latest page.
  };
  // Counts a block of the run. Null if its size gets no such pages.
  Slab* SlabFor(Bytes size) {
    if (size >= PageSizes::kLeastAlone) return nullptr;
    auto slab = std::ranges::find(slabs_, size, &Slab::size);
    if (slab == slabs_.end()) {
      if (slabs_.size() == kMostSizes)
        slabs_.erase(std::ranges::min_element(slabs_, {}, &Slab::seen));
      slab = slabs_.insert(slabs_.end(), {size});
    }
    slab->seen += size;
    return slab->seen > size * 2 ? &*slab : nullptr;
  }
  // Whether a span that ends there is kept for one size.
  bool IsRestOfSlab(Address end) const {
    return std::ranges::any_of(slabs_, [&](const Slab& slab) {
      return slab.rest.end == end && slab.rest.size() >= slab.size;
    });
  }
  void SetRest(Bytes size, Range rest) {
    const auto slab = std::ranges::find(slabs_, size, &Slab::size);
    if (slab != slabs_.end()) slab->rest = rest;
  }

 private:
  static constexpr int64_t kLongestAccident = 8;
  static constexpr size_t kMostSizes = 8;

  int64_t length_ = 0;
  Bytes total_;
  bool stepped_ = false;
  std::vector<Slab> slabs_;
};

}  // namespace gpumem
