#include "allocator/page_supplier.h"

#include <algorithm>
#include <iterator>
#include <utility>

namespace gpumem {

absl::Status PageSupplier::TakeWithRoom(const Request& request, Cut& cut) {
  const auto [size, stream, unused] = request;
  budget_.CollectEarnings();
  // Moving pages to save less than this is not worth the time.
  const bool may_gather = !IsSmall(stream) && unused > held() / 1024;
  const Bytes room = may_gather ? mapper_.QueryRoom() : mapper_.ceiling() - held();
  while (!TakeAnyIdle(request, {}, cut)) {
    const int64_t moves = may_gather ? budget_.AffordableMoves() : 0;
    const std::vector<Range> idle =
        moves > 0 ? FindIdlePages(free_, pages(), stream, {}) : std::vector<Range>();
    const std::optional<Placement> placement =
        IsSmall(stream) ? PlaceSmall(size, {})
                        : Place(free_, pages(), size, stream,
                                {SizesFor(request, room, /*is_state=*/false), idle, moves});
    if (!placement) {
      if (absl::Status status = mapper_.AddAddresses(size); !status.ok()) return status;
      continue;
    }
    if (!LeavesRoom(*placement, room)) return absl::ResourceExhaustedError("nearly full");
    return Back(*placement, stream, IsSmall(stream) ? Payer::kNobody : Payer::kBudget, cut);
  }
  return absl::OkStatus();
}

absl::Status PageSupplier::TakeWhenFull(const Request& request, Cut& cut) {
  const auto [size, stream, unused] = request;
  const Bytes room = std::max(mapper_.QueryRoom(), Bytes());
  // A small block would pin a large page, so one of those is exchanged for small ones.
  bool may_exchange = IsSmall(stream) && room < Page::kSmallest;
  Search search;
  while (!TakeAnyIdle(request, search, cut)) {
    std::vector<Range> idle = FindIdlePages(free_, pages(), Large(stream), search);
    PageSizes sizes = SizesFor(request, room, /*is_state=*/false);
    if (search.thorough) {
      // Small blocks will soon want their pages back, so those come last.
      std::ranges::copy(FindIdlePages(free_, pages(), Small(stream), search),
                        std::back_inserter(idle));
      sizes = {.largest = sizes.largest};
    }
    const std::optional<Placement> placement =
        IsSmall(stream) ? PlaceSmall(size, idle)
                        : Place(free_, pages(), size, stream, {.sizes = sizes, .idle = idle});
    if (!placement) {
      if (absl::Status status = mapper_.AddAddresses(size); !status.ok()) return status;
    } else if (placement->created > Bytes() && may_exchange) {
      may_exchange = false;
      ReleaseSettled(Page::kSmallest, Large(stream), search);
    } else if (placement->created > room && !search.thorough) {
      search.thorough = true;
    } else if (absl::Status status = Back(*placement, stream, Payer::kNobody, cut);
               !absl::IsResourceExhausted(status) || std::exchange(search.thorough, true)) {
      return status;
    }
  }
  return absl::OkStatus();
}

bool PageSupplier::FitsFairly(Bytes size, Range span) const {
  return span.size() >= size &&
         pages().Touched({span.end - size, span.end}).size() <= PageSizes::FairShare(size);
}

bool PageSupplier::TakeOnNewPages(const Request& request, bool as_slab, Cut& cut) {
  const auto [size, stream, unused] = request;
  const Bytes room = mapper_.QueryRoom();
  const Supply supply{
      .sizes = as_slab ? PageSizes::ForSlabOf(size) : SizesFor(request, room, /*is_state=*/true),
      .new_pages_only = true};
  const auto place = [&] { return PlaceAtFrontier(free_, pages(), size, stream, supply); };
  std::optional<Placement> placement = place();
  if (!placement || placement->pieces.empty() || !LeavesRoom(*placement, room)) return false;

  if (TotalSize(FindIdlePages(free_, pages(), stream, {})) >= PageSizes::kLeastAlone) {
    // On a crowded device, another process could take the memory before it is created again.
    if (!renews() || room < held() / 8 || !ReleaseAhead(placement->created, stream)) return false;
    placement = place();  // The lock was released.
  } else if (HasManyHoles(request)) {
    return false;
  }
  return placement && !placement->pieces.empty() &&
         Back(*placement, stream, Payer::kBudget, cut).ok();
}

bool PageSupplier::TakeOnOnePage(const Request& request, Cut& cut) {
  if (request.unused >= Page::kSmallest) {
    // The driver would have had the idle pages back already, so only a few stay beside a new one.
    const Bytes missing = request.size - mapper_.QueryRoom();
    const Bytes surplus = std::min(request.size, request.unused - TolerableWaste());
    const Search all{.thorough = true};
    const Bytes idle = TotalSize(FindIdlePages(free_, pages(), kAnyStream, all));
    const Bytes wanted = std::min(std::max(missing, surplus), idle);
    if (wanted > Bytes()) ReleaseSettled(wanted, kAnyStream, all);
  }
  if (free_.BestFit(request.size, kUnmapped).empty() && !mapper_.AddAddresses(request.size).ok()) {
    return false;
  }
  const Range vacancy = free_.BestFit(request.size, kUnmapped);
  if (vacancy.empty()) return false;
  Placement placement =
      PlaceAt({vacancy.end - request.size, vacancy.end}, {.sizes = {.largest = request.size}});
  placement.guarded = false;  // Nor has the driver's own block anything past its pages.
  return Back(placement, kAnyStream, Payer::kNobody, cut).ok();
}

bool PageSupplier::TakeAtFrontier(const Request& request, Cut& cut) {
  if (budget_.spent()) return false;
  const auto [size, stream, unused] = request;
  const Bytes room = mapper_.QueryRoom();
  free_.AdoptNeighbours(stream, Search().spans());
  const std::vector<Range> idle = FindIdlePages(free_, pages(), stream, {});
  const std::optional<Placement> placement = PlaceAtFrontier(
      free_, pages(), size, stream,
      {SizesFor(request, room, /*is_state=*/true), idle, budget_.AffordableMoves()});
  if (!placement || !LeavesRoom(*placement, room)) return false;
  if (placement->pieces.empty()) {
    cut.range = free_.Take(placement->block).front().range;
    return true;
  }
  if (placement->created > Bytes() && HasManyHoles(request)) return false;
  return Back(*placement, stream, Payer::kBudget, cut).ok();
}

absl::StatusOr<Range> PageSupplier::Fill(Range needed, Range room, StreamId stream) {
  const auto place = [&] {
    const std::vector<Range> idle = FindIdlePages(free_, pages(), stream, {.thorough = true});
    const PageSizes sizes = SizesFor({needed.size(), stream}, mapper_.ceiling() - held(), false);
    return PlaceWithin(room, needed, {sizes, idle});
  };
  Placement placement = place();
  // Where no idle page is small enough to close the gap, one makes way for the new one.
  if (placement.created > Bytes() && placement.created < PageSizes::kLargest && !has_spares_ &&
      ReleaseAhead(placement.created, stream)) {
    placement = place();
  }
  free_.Insert({placement.block, kUnmapped});
  Cut cut;
  absl::Status status = Back(placement, stream, Payer::kBudget, cut);
  if (status.ok()) return placement.block;
  free_.InsertAround(placement.block, {room, kUnmapped});
  return status;
}

absl::Status PageSupplier::AddSpare(Range range, StreamId owner) {
  has_spares_ = true;  // A neighbour must get no chance to take what has been reserved.
  free_.Insert({range, kUnmapped});
  // Blocks of any size will lie on these.
  PageSizes sizes{IsSmall(owner) ? Page::kSmallest : PageSizes::kSharedSegment};
  sizes.LimitTo(mapper_.ceiling() / 128);
  const absl::Status status = mapper_.Back(PlaceAt(range, {sizes}), owner);
  if (status.ok()) free_.Insert({range, owner});
  return status;
}

void PageSupplier::NoteStep() {
  starting_ = false;
  budget_.NoteStep();
}

void PageSupplier::NoteTrim(bool empties_cache) {
  starting_ = starting_ || empties_cache;
  was_trimmed_ = true;
  budget_.NoteTrimmed();
}

bool PageSupplier::HasManyHoles(const Request& request) const {
  const auto fits = [&](StreamId owner) { return !free_.BestFit(request.size, owner).empty(); };
  return request.unused > held() / 16 + MiB(64) &&
         (fits(request.stream) || fits(Shared(request.stream)));
}

// The driver takes some memory as kernels are launched, and cannot ask for idle pages back.
bool PageSupplier::LeavesRoom(const Placement& placement, Bytes room) const {
  return placement.created <= std::max(room - mapper_.ceiling() / 128, Bytes());
}

PageSizes PageSupplier::SizesFor(const Request& request, Bytes room, bool is_state) const {
  PageSizes sizes = PageSizes::For(request.size, held(), budget_.spent());
  if (!budget_.comfortable()) {
    // What is left of the budget goes to moves and exchanges, rather than to more pages.
    if (is_state) sizes.largest = std::max(sizes.largest, MiB(64));
    if (std::exchange(sizes.bridges, false)) sizes.largest_shared = Bytes();
  }
  // Temporaries are cut from one another's pages, and what that wastes decides whether a job fits
  // at its peak. So their pages shrink as the device fills, whatever the budget; but not in a job
  // that gives memory back and would pay for them again and again.
  if (room < mapper_.ceiling() / 2 && !is_state && !was_trimmed_) sizes.LimitTo(room / 1024);
  // Other pages shrink less, and only while there is time for it.
  if (is_state ? budget_.comfortable() : !budget_.spent()) sizes.LimitTo(room / 512);
  if (budget_.ample() && !is_state) sizes.LimitTo(std::max(MiB(16), request.size / 16));
  // Fine pages pin little, so there is no reason to leave the rest of one unused.
  if (!is_state && sizes.largest <= PageSizes::kLeastAlone) sizes = {sizes.largest, sizes.smallest};
  sizes.LimitSpareTo(request.stream == kAnyStream ? Bytes() : room / 16);
  return sizes;
}

bool PageSupplier::TakeAnyIdle(const Request& request, Search search, Cut& cut) {
  const auto take = [&] {
    return free_.TakeBestFit(request.size, request.stream, cut) ||
           free_.TakeBestFit(request.size, Shared(request.stream), cut);
  };
  if (take()) return true;
  if (search.thorough) free_.AdoptNeighbours(Small(request.stream), search.spans());
  if (search.thorough || !IsSmall(request.stream)) {
    free_.AdoptNeighbours(Large(request.stream), search.spans());
  }
  return take();
}

std::optional<Placement> PageSupplier::PlaceSmall(Bytes size, std::span<const Range> idle) {
  if (free_.Largest(Small(kUnmapped)).empty()) {
    // From the low end, which the large blocks reach last.
    const Range vacancy = free_.Largest(kUnmapped);
    if (vacancy.empty()) return std::nullopt;
    const Bytes share = std::min(RoundUp(vacancy.size() / 16, Page::kSmallest), GiB(4));
    const Range part = free_.Take({vacancy.begin, vacancy.begin + share}).front().range;
    free_.Insert({part, Small(kUnmapped)});
  }
  const Address end = free_.BestFit(Page::kSmallest, Small(kUnmapped)).end;
  Placement placement = PlaceAt({end - Page::kSmallest, end}, {.idle = idle});
  placement.block.begin = end - size;
  return placement;
}

absl::Status PageSupplier::Back(const Placement& placement, StreamId stream, Payer payer,
                                Cut& cut) {
  if (absl::Status status = mapper_.Back(placement, stream); !status.ok()) return status;
  cut.range = placement.block;
  pages_moved_ += placement.moved;
  created_ += placement.created;
  const int64_t guards_before = std::exchange(guards_seen_, mapper_.guards().added());
  if (payer == Payer::kNobody) return absl::OkStatus();
  // A guard is mapped and, in time, unmapped, as a page that moves is.
  budget_.NoteMoved(placement.moved + guards_seen_ - guards_before);
  for (const auto& [range, donor] : placement.pieces) {
    if (!donor) budget_.NoteCreated(range.size());
  }
  return absl::OkStatus();
}

bool PageSupplier::ReleaseAhead(Bytes size, StreamId stream) {
  const Bytes wanted = size - budget_.released_ahead();
  if (wanted <= Bytes()) return true;
  const int64_t before = mapper_.pages_released();
  const Bytes released = ReleaseSettled(wanted, stream, {});
  budget_.NoteReleasedAhead(released, mapper_.pages_released() - before);
  return released > Bytes();
}

Bytes PageSupplier::ReleaseSettled(Bytes wanted, StreamId stream, Search search) {
  const Epoch settled = timeline_.PollSettled();
  std::vector<Range> chosen;
  Bytes total;
  for (const Range page : FindIdlePages(free_, pages(), stream, search)) {
    const std::optional<Span> span = free_.Find(page);
    if (!span || !span->SettledBy(settled)) continue;
    chosen.push_back(page);
    total += page.size();
    if (total >= wanted) return mapper_.Release(chosen);
  }
  return {};
}

}  // namespace gpumem
