#include "allocator/page_sizes.h"

#include <algorithm>

#include "allocator/mapping_budget.h"

namespace gpumem {
namespace {

Bytes PageAtMost(Bytes size) { return RoundDown(std::max(size, Page::kSmallest), Page::kSmallest); }

}  // namespace

Bytes PageSizes::FairShare(Bytes block) {
  const Bytes segment = block < kLeastAlone ? kSharedSegment : RoundUp(block, Page::kSmallest);
  return segment + segment / 20;
}

// The divisors are those that did best over the workloads of scripts/benchmark.
PageSizes PageSizes::For(Bytes block, Bytes held, bool thrifty) {
  // The largest blocks are the ones that gather pages, and pages that will move should be few.
  const Bytes part = std::min(block / 8, (held + block) / 256);
  PageSizes sizes{.largest = PageAtMost(std::clamp(part, MiB(32), kLargest))};
  if (thrifty && block < MappingBudget::kBreakEvenPage) {
    sizes.smallest = kSharedSegment;
  } else if (block < kLeastAlone) {
    // Blocks are packed across pages, so on average one pins a page and its own size.
    sizes.smallest = PageAtMost(FairShare(block) - block);
    sizes.largest_shared = kSharedSegment;
  } else {
    // A page that two blocks share saves the rounding, and is pinned by both.
    sizes.bridges = !thrifty && RoundUp(block, Page::kSmallest) - block > block / 128 &&
                    block + Page::kSmallest <= FairShare(block);
    sizes.largest_shared = sizes.bridges ? Page::kSmallest : Bytes();
    if (thrifty) sizes.smallest = MappingBudget::kBreakEvenPage;
  }
  return sizes;
}

PageSizes PageSizes::ForSlabOf(Bytes block) {
  const Bytes page = RoundUp(RoundDown(kSharedSegment, block), Page::kSmallest);
  return {.largest = page, .smallest = page, .largest_shared = Bytes()};
}

void PageSizes::LimitTo(Bytes page) {
  largest = std::min(largest, PageAtMost(page));
  LimitSpareTo(page);
}

void PageSizes::LimitSpareTo(Bytes page) { smallest = std::min(smallest, PageAtMost(page)); }

Bytes PageSizes::Next(Bytes needed, bool first) const {
  if (first && needed <= smallest) return smallest;
  Bytes whole = RoundUp(needed, Page::kSmallest);
  if (bridges && whole != needed && whole > Page::kSmallest) whole -= Page::kSmallest;
  return RoundUp(whole / (RoundUp(whole, largest) / largest), Page::kSmallest);
}

}  // namespace gpumem
