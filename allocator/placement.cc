#include "allocator/placement.h"

#include <algorithm>
#include <iterator>
#include <map>
#include <ranges>
#include <span>
#include <utility>

namespace gpumem {
namespace {

// A block laid against one side of a vacancy, overlapping the usable span there.
struct Candidate {
  Range block;
  Range vacancy;
  bool upwards = false;  // Whether pages go in from the vacancy's low end.

  Bytes Unmapped() const { return Intersection(block, vacancy).size(); }
};

// Lays a block of one size, for one stream, against vacancies.
struct Surveyor {
  // How much of `span`, which touches a vacancy, the block may have.
  Bytes Usable(Range span) const {
    if (span.empty()) return {};
    const Range page = pages.Around(span.begin);
    const bool is_remainder = span.size() < page.size() && span.end <= page.end;
    const bool is_fair = is_remainder && page.size() <= supply.sizes.largest_shared;
    // A block on moved or idle pages has none of its own anyway.
    const bool is_choosy = supply.new_pages_only || (is_remainder && grows);
    return is_choosy && !is_fair ? Bytes() : span.size();
  }

  Range WithSurroundings(Range vacancy) const {
    // Only one owner has each neighbour.
    Bytes below;
    Bytes above;
    for (const StreamId owner : {stream, Shared(stream)}) {
      below = std::max(below, Usable(space.Below(vacancy, owner)));
      above = std::max(above, Usable(space.Above(vacancy, owner)));
    }
    return {vacancy.begin - below, vacancy.end + above};
  }

  void Add(Range vacancy, std::vector<Candidate>& candidates) const {
    if (vacancy.empty() || std::ranges::count(candidates, vacancy, &Candidate::vacancy) > 0) return;
    const Range gap = WithSurroundings(vacancy);
    if (gap.size() < size) return;
    candidates.push_back({{gap.end - size, gap.end}, vacancy});
    if (gap.begin != vacancy.begin) {
      candidates.push_back({{gap.begin, gap.begin + size}, vacancy, /*upwards=*/true});
    }
  }

  // Trying each is linear in the idle pages, so these are only the most promising.
  std::vector<Candidate> FindCandidates() const {
    constexpr size_t kSpansTried = 32;
    constexpr size_t kMostBesideSpans = 6;
    std::vector<Candidate> candidates;
    for (const StreamId owner : {stream, Shared(stream)}) {
      for (const Range span : space.LargestOf(owner, Bytes(), kSpansTried)) {
        Add(space.Below(span, kUnmapped), candidates);
        Add(space.Above(span, kUnmapped), candidates);
      }
    }
    std::ranges::stable_sort(candidates, {}, &Candidate::Unmapped);
    candidates.resize(std::min(candidates.size(), kMostBesideSpans));
    Add(space.BestFit(size, kUnmapped), candidates);
    Add(space.Largest(kUnmapped), candidates);  // A page of any size fits there.
    return candidates;
  }

  const FreeSpace& space;
  const PageTable& pages;
  const Bytes size;
  const StreamId stream;
  const Supply& supply;
  const bool grows = TotalSize(supply.idle) < size;
};

// Idle pages by size, each list with its first choice last.
using Donors = std::map<Bytes, std::vector<Address>>;

// One page that ends the job if there is one; else the largest that fits.
Donors::iterator ChooseDonor(Donors& donors, Bytes needed, Bytes room) {
  const auto covering = donors.lower_bound(needed);
  if (covering != donors.end() && covering->first <= room) return covering;
  return covering == donors.begin() ? donors.end() : std::prev(covering);
}

Placement Fill(const Candidate& candidate, const Supply& supply) {
  Donors donors;
  for (const Range page : std::views::reverse(supply.idle)) {
    if (Intersection(page, candidate.block).empty()) donors[page.size()].push_back(page.begin);
  }

  Placement placement{candidate.block};
  Range room = candidate.vacancy;
  for (Bytes needed = candidate.Unmapped(); needed > Bytes();) {
    Bytes size = std::min(supply.sizes.Next(needed, placement.created == Bytes()), room.size());
    std::optional<Address> donor;
    const auto chosen = ChooseDonor(donors, needed, room.size());
    if (chosen != donors.end() && placement.moved < supply.most_moves) {
      size = chosen->first;
      donor = chosen->second.back();
      chosen->second.pop_back();
      if (chosen->second.empty()) donors.erase(chosen);
      ++placement.moved;
    } else {
      placement.created += size;
    }
    const Address begin = candidate.upwards ? room.begin : room.end - size;
    placement.pieces.push_back({{begin, begin + size}, donor});
    room = candidate.upwards ? Range{begin + size, room.end} : Range{room.begin, begin};
    needed -= size;
  }
  if (!candidate.upwards) std::ranges::reverse(placement.pieces);
  return placement;
}

}  // namespace

std::vector<Range> FindIdlePages(const FreeSpace& space, const PageTable& pages, StreamId stream,
                                 Search search) {
  std::vector<Range> idle;
  const auto collect = [&](StreamId owner) {
    std::vector<Range> spans = space.LargestOf(owner, Page::kSmallest, search.spans());
    std::ranges::stable_sort(spans, {}, &Range::size);
    // Blocks are cut from a span's end, so its first pages are missed least.
    for (const Range span : spans) {
      pages.ForEachWithin(span, [&](Range page) { idle.push_back(page); });
    }
  };
  collect(stream);
  if (stream != Shared(stream)) collect(Shared(stream));
  return idle;
}

Bytes TotalSize(std::span<const Range> pages) {
  Bytes total;
  for (const Range page : pages) total += page.size();
  return total;
}

Placement PlaceAt(Range range, const Supply& supply) { return Fill({range, range}, supply); }

Placement PlaceWithin(Range room, Range needed, const Supply& supply) {
  Placement placement = room.begin < needed.begin ? Fill({needed, {room.begin, needed.end}}, supply)
                                                  : Fill({needed, room, /*upwards=*/true}, supply);
  placement.block = {placement.pieces.front().range.begin, placement.pieces.back().range.end};
  return placement;
}

std::optional<Placement> PlaceAtFrontier(const FreeSpace& space, const PageTable& pages, Bytes size,
                                         StreamId stream, const Supply& supply) {
  const Range vacancy = space.Largest(kUnmapped);
  if (vacancy.size() < size) return std::nullopt;
  const Address end = Surveyor{space, pages, size, stream, supply}.WithSurroundings(vacancy).end;
  return Fill({{end - size, end}, vacancy}, supply);
}

std::optional<Placement> Place(const FreeSpace& space, const PageTable& pages, Bytes size,
                               StreamId stream, const Supply& supply) {
  const auto cost = [](const Placement& way) { return std::pair(way.created, way.pieces.size()); };
  std::optional<Placement> best;
  for (const Candidate& candidate : Surveyor{space, pages, size, stream, supply}.FindCandidates()) {
    Placement placement = Fill(candidate, supply);
    if (!best || cost(placement) < cost(*best)) best = std::move(placement);
  }
  return best;
}

}  // namespace gpumem
