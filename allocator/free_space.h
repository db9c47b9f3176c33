// The arena's addresses that hold no block, and who may use each of them.

#pragma once

#include <array>
#include <optional>
#include <vector>

#include "absl/container/node_hash_map.h"
#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "allocator/address_list.h"
#include "allocator/node_pool.h"
#include "allocator/size_bins.h"
#include "allocator/span.h"
#include "base/units.h"

namespace gpumem {

// A range that was cut from the free space. While it is listed it keeps its place among the spans,
// so that it can return to them without a search. It must not move meanwhile.
using Cut = AddressList::Link;

// Disjoint spans; neighbours with one owner are always coalesced. Not thread-safe.
class FreeSpace {
 public:
  // Cuts `size` from the start of the smallest of `owner`'s spans that holds it, and lists `cut`.
  bool TakeBestFit(Bytes size, StreamId owner, Cut& cut);
  // Makes a span of `cut`, listed or not. It ends up unlisted.
  void Return(Cut& cut, StreamId owner, Epoch epoch);
  // For a cut that will come back through Insert, if at all.
  void Unlist(Cut& cut) {
    if (cut.listed()) list_.Remove(cut);
  }

  void Insert(const Span& span);
  // Cuts out whatever lies within `range`, and returns it in address order.
  std::vector<Span> Take(Range range);
  // `range` as a span of its own, if it lies within one.
  std::optional<Span> Find(Range range) const;
  // The span or the listed cut that has `address`, or null.
  const Cut* Around(Address address) const {
    const Cut& link = list_.FirstEndingAfter(address);
    return link.range.Contains(address) ? &link : nullptr;
  }
  // The largest of `owner`'s spans, or an empty range.
  Range Largest(StreamId owner) const;

  // Gives the settled spans of every stream but `keeper`, small or large, to all streams. Returns
  // whether those streams have unsettled ones left.
  bool ShareSettled(Epoch settled, StreamId keeper);

  // Gives `stream` the shared spans that touch one of its own.
  void AdoptNeighbours(StreamId stream);

  // Visits `owner`'s spans of at least `size`, smallest first.
  void ForEach(StreamId owner, Bytes size, absl::FunctionRef<void(Range)> visit) const;
  // The same for all of them, each with as much as `stream` may use on either side.
  void ForEachWithSurroundings(StreamId owner, StreamId stream,
                               absl::FunctionRef<void(Range span, Range wider)> visit) const;

  // In address order.
  std::vector<Span> All() const;

  absl::Status CheckInvariants() const;

 private:
  struct Owner {
    StreamId id;
    SizeBins bins;
  };

  // See Span.
  struct Node : SizeBins::Entry {
    Owner* owner = nullptr;
    Epoch epoch = 0;
    Range core;  // May begin before the range, where that has been cut.
    Epoch core_epoch = 0;

    Span span() const;
    void OfferCore(Range part, Epoch its_epoch);
    void Widen(Range part, Epoch its_epoch);
  };

  // Null unless the neighbour is a span that touches it.
  static Node* Before(const AddressList::Link& link);
  static Node* After(const AddressList::Link& link);

  Owner& OwnerNamed(StreamId id);
  [[gnu::noinline]] Owner& FindOrAdd(StreamId id);
  // Turns a listed cut into a span, or into part of one.
  Node& Coalesce(Cut& cut, Owner& owner, Epoch epoch);
  void Delete(Node& node);
  void Visit(StreamId owner, Bytes size, absl::FunctionRef<void(const Node&)> visit) const;

  AddressList list_;
  NodePool<Node> nodes_;
  absl::node_hash_map<StreamId, Owner> owners_;
  std::array<Owner*, 4> recent_{};  // Small or large, a real stream or not.
};

}  // namespace gpumem
