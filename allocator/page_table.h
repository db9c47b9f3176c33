#pragma once

#include <utility>
#include <vector>

#include "absl/container/btree_map.h"
#include "absl/functional/function_ref.h"
#include "allocator/inventory.h"
#include "base/units.h"
#include "driver/device_driver.h"

namespace gpumem {

// The arena's pages, by the one address at which each can be allocated. Not thread-safe.
class PageTable {
 public:
  void Insert(Address address, Page page) { entries_.emplace(address, std::move(page)); }
  Page Extract(Address address) { return std::move(entries_.extract(address).mapped()); }

  // The page that has `address`, or an empty range.
  Range Around(Address address) const;
  // These two need every address of `range` to have a page. The first gives the pages that it
  // touches, and the second those that lie wholly in it, which may be none.
  Range Touched(Range range) const;
  Range Within(Range range) const;
  std::vector<LentBlock::Piece> Under(Range range) const;

  // Visits the pages that lie wholly in `range`, in address order.
  void ForEachWithin(Range range, absl::FunctionRef<void(Range)> visit) const;
  // The stretches of addresses that are mapped without a gap, in order.
  std::vector<Range> Runs() const;

 private:
  using Entries = absl::btree_map<Address, Page>;

  static Range RangeOf(const Entries::value_type& entry) {
    return {entry.first, entry.first + entry.second.size()};
  }

  Entries entries_;
};

}  // namespace gpumem
