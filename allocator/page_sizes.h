#pragma once

#include "base/units.h"
#include "driver/device_driver.h"

namespace gpumem {

// How new pages are laid under a large block. A driver call costs about the same for a page of any
// size, but a block that outlives its neighbours keeps every page that it touches. So, as in
// PyTorch's default allocator, a block of 10 MiB or more gets pages of its own, and lesser ones
// share about 20 MiB.
struct PageSizes {
  static constexpr Bytes kLeastAlone = MiB(10);
  static constexpr Bytes kSharedSegment = MiB(20);
  // Of those that other blocks may come to use.
  static constexpr Bytes kLargest = MiB(128);

  // With `thrifty`, none is so small that it costs more time than growth earns; see MappingBudget.
  static PageSizes For(Bytes block, Bytes held, bool thrifty);
  // One page for a whole number of such blocks, which are less than kLeastAlone.
  static PageSizes ForSlabOf(Bytes block);
  // The most that the pages under such a block may add up to, if it is to pin no more than under
  // the default allocator.
  static Bytes FairShare(Bytes block);

  // The first limits every page; the second, how far a page may exceed what a block needs.
  void LimitTo(Bytes page);
  void LimitSpareTo(Bytes page);
  // The size of the next page, where `needed` is still to be covered: any multiple of the smallest.
  Bytes Next(Bytes needed, bool first) const;

  Bytes largest = Page::kSmallest;
  Bytes smallest = Page::kSmallest;  // If one page does.
  // The largest page, in use by other blocks, whose rest the block may take as well.
  Bytes largest_shared = kLargest;
  // Whether a block that ends within a page ends on a smallest one, for the next block to share.
  bool bridges = false;
};

}  // namespace gpumem
