#include "allocator/arena.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <future>
#include <random>
#include <thread>

#include "absl/functional/function_ref.h"
#include "tests/allocator/rig.h"

namespace gpumem {
namespace {

// NOLINTNEXTLINE(misc-multiple-inheritance): other tests use a Rig with no fixture.
class ArenaTest : public testing::Test, public Rig {
 protected:
  void TearDown() override { ExpectSound(); }
};

TEST_F(ArenaTest, PacksBlocksTightlyOnAlignedAddresses) {
  const Block first = Allocate(kPage + Bytes(1));
  const Block second = Allocate(kPage);
  EXPECT_EQ(first.range.begin.value() % 4096, 0U);
  EXPECT_EQ(second.range.end, first.range.begin);
  EXPECT_EQ(arena.allocated(), kPage * 2 + Bytes(512));
  EXPECT_EQ(arena.held(), kPage * 3);
}

TEST(Arena, SmallBlocksThatOutliveLargeOnesPinNoLargePages) {
  Rig rig(GiB(80));
  std::vector<Rig::Block> logits;
  for (int batch = 0; batch < 40; ++batch) {
    logits.push_back(rig.Allocate(MiB(600) + KiB(100)));
    rig.Allocate(KiB(100));
  }
  for (const Rig::Block& block : logits) rig.Free(block);
  rig.arena.Trim(Bytes());
  EXPECT_EQ(rig.arena.held(), MiB(4));
  rig.ExpectSound();
}

TEST(Arena, PagesFollowTheSizeOfTheBlock) {
  Rig rig(GiB(80));
  rig.Allocate(MiB(22));
  EXPECT_EQ(rig.arena.held(), MiB(22));
  EXPECT_EQ(rig.arena.counts().pages_created, 1);
  rig.Allocate(GiB(20));
  EXPECT_LT(rig.device.calls["CreatePage"], 340);
  EXPECT_EQ(rig.arena.held(), GiB(20) + MiB(22));
  rig.ExpectSound();
}

TEST_F(ArenaTest, OnAFullDeviceSmallAndLargeBlocksUseEachOthersRoom) {
  Free(Allocate(Bytes(1)));
  Allocate(kPage * 16 - KiB(4));
  Allocate(KiB(4));
}

TEST(Arena, MemoryLongIdleOnABusyStreamServesAnother) {
  Rig rig(GiB(8));
  rig.Free(rig.Allocate(GiB(1), kA));
  rig.device.FinishAll();
  // From here on the device is always behind, and the first stream nibbles at the idle span.
  for (int i = 0; i < 10; ++i) rig.Free(rig.Allocate(MiB(10), kA));
  rig.Allocate(MiB(900), kB);
  EXPECT_LE(rig.arena.held(), GiB(1));
  EXPECT_EQ(rig.device.calls["Wait"], 0);
  rig.ExpectSound();
}

TEST_F(ArenaTest, ChoosesTheSmallestSpanThatFits) {
  const Block large = Allocate(KiB(64));
  Allocate(KiB(1));
  const Block small = Allocate(KiB(16));
  Allocate(KiB(1));
  Free(large);
  Free(small);
  EXPECT_EQ(Allocate(KiB(10)).range.end, small.range.end);
}

TEST_F(ArenaTest, CoalescesWithBothNeighbours) {
  const std::array parts{Allocate(MiB(3)), Allocate(MiB(3)), Allocate(MiB(3)), Allocate(MiB(3))};
  for (const int part : {0, 2, 1}) Free(parts.at(part));
  EXPECT_EQ(Allocate(MiB(9)).range.end, parts[0].range.end);
  EXPECT_EQ(arena.held(), MiB(12));
}

TEST_F(ArenaTest, ReuseOnOneStreamMakesNoDriverCall) {
  Free(Allocate(MiB(12)));
  device.calls.clear();
  for (int i = 2; i <= 12; ++i) Free(Allocate(MiB(i)));
  EXPECT_TRUE(device.calls.empty());
}

TEST_F(ArenaTest, MovesIdlePagesRatherThanGrowOrWait) {
  Fragment();
  Allocate(kPage * 2);
  EXPECT_EQ(arena.held(), kPage * 4);
  EXPECT_EQ(device.calls["Wait"], 0);
}

TEST_F(ArenaTest, AMovedPagesOldAddressStaysMappedAndUnusedUntilItsWorkEnds) {
  const Block old = Fragment();
  Allocate(kPage * 2);
  for (int i = 0; i < 3; ++i) EXPECT_NE(Allocate(kPage).range.begin, old.range.begin);
  EXPECT_EQ(device.calls["Unmap"], 0);

  // It stays for as long as the block below it, which may be read past its end.
  device.FinishAll();
  EXPECT_NE(Allocate(kPage).range.begin, old.range.begin);
  arena.Free(old.range.begin - kPage);
  device.FinishAll();
  arena.Trim(Bytes());
  EXPECT_TRUE(
      std::ranges::none_of(device.MappedPages(), [&](Range page) { return page == old.range; }));
}

TEST_F(ArenaTest, GrowsRatherThanGiveBusyMemoryToAnotherStream) {
  Free(Allocate(kPage * 2, kA));
  Allocate(kPage, kB);
  EXPECT_EQ(arena.held(), kPage * 3);
  EXPECT_EQ(device.calls["Wait"], 0);
}

TEST_F(ArenaTest, GivesSettledMemoryToAnotherStreamInPlace) {
  const Block freed = Allocate(kPage * 2, kA);
  Free(freed);
  device.FinishAll();
  EXPECT_EQ(Allocate(kPage * 2, kB).range, freed.range);
}

// FSDP2 reads gradients on a second stream and frees them without recording it.
TEST_F(ArenaTest, MemoryLeavesItsStreamOnlyBehindEveryStream) {
  const Block gradient = Allocate(kPage, kA);
  device.Use(gradient.id, gradient.range, kB);
  Free(gradient);
  device.Finish(kA);
  for (int i = 0; i < 3; ++i)
    EXPECT_FALSE(device.Overlap(Allocate(kPage, kC).range, gradient.range));
}

TEST_F(ArenaTest, AFenceDoesNotCoverALaterFree) {
  const Block early = Allocate(kPage, kA);
  const Block late = Allocate(kPage, kA);
  Free(early);
  Allocate(kPage, kB);  // Sets a fence.
  device.FinishAll();
  device.Use(late.id, late.range, kA);
  Free(late);
  EXPECT_FALSE(device.Overlap(Allocate(kPage * 2, kB).range, late.range));
}

TEST_F(ArenaTest, ARecordedStreamHoldsAFreedBlockBack) {
  const Block shared = Allocate(kPage, kA);
  AlsoUse(shared, kB);
  AlsoUse(shared, kC);
  Free(shared);
  device.Finish(kB);
  EXPECT_NE(Allocate(kPage, kA).range, shared.range);
  EXPECT_EQ(arena.in_flight(), kPage);
  device.Finish(kC);
  EXPECT_EQ(Allocate(kPage, kA).range, shared.range);
}

TEST_F(ArenaTest, ASharedBlockFreedDuringACaptureWaitsForAFenceAfterIt) {
  const Block shared = Allocate(kPage, kA);
  AlsoUse(shared, kB);
  device.capturing = true;
  Free(shared);
  device.FinishAll();
  EXPECT_NE(Allocate(kPage, kA).range, shared.range);
  device.capturing = false;
  device.FinishAll();
  EXPECT_EQ(Allocate(kPage, kA).range, shared.range);
}

TEST_F(ArenaTest, WaitsOnlyWhenTheDeviceIsFull) {
  Free(Allocate(kPage * 10, kA));
  Allocate(kPage * 6, kB);
  EXPECT_EQ(device.calls["Wait"], 0);
  Allocate(kPage * 10, kB);
  EXPECT_EQ(device.calls["Wait"], 1);
}

TEST_F(ArenaTest, ARequestThatCannotFitTakesNothing) {
  Allocate(kPage * 8);
  device.calls.clear();
  for (const Bytes size : {kPage * 9, Bytes::FromSize(UINT64_MAX)}) {
    EXPECT_TRUE(absl::IsResourceExhausted(TryAllocate(size).status()));
  }
  EXPECT_EQ(device.calls["CreatePage"], 0);
  Allocate(kPage * 8);
}

TEST_F(ArenaTest, RefusesToFreeWhatIsNotABlock) {
  const Block block = Allocate(MiB(1));
  EXPECT_FALSE(arena.Free(block.range.begin + Bytes(512)));
  Free(block);
  EXPECT_FALSE(arena.Free(block.range.begin));
  EXPECT_FALSE(arena.RecordStream(block.range.begin, {kB}));
  EXPECT_TRUE(arena.Contains(block.range.begin));
  EXPECT_FALSE(arena.Contains(Address(4096)));
}

TEST_F(ArenaTest, TrimReleasesIdlePagesDownToTheFloor) {
  Allocate(Bytes(1));
  Free(Allocate(kPage * 6, kB));
  arena.Trim(kPage * 3);
  EXPECT_EQ(arena.held(), kPage * 3);
  arena.Trim(Bytes());
  EXPECT_EQ(arena.held(), kPage);
}

TEST_F(ArenaTest, PrefilledMemoryServesEveryStreamWithNoDriverCall) {
  ASSERT_TRUE(arena.Prefill(kPage * 7).ok());
  device.calls.clear();
  for (const StreamId stream : {kA, kB, kC}) Free(Allocate(kPage * 2, stream));
  Allocate(Bytes(1));
  EXPECT_TRUE(device.calls.empty());
}

// Runs `second` on another thread once `first` has created its pages, and gives it time to get as
// far as it can before they are opened.
void Interleave(FakeDevice& device, absl::FunctionRef<void()> first,
                absl::FunctionRef<void()> second) {
  std::future<void> other;
  std::atomic<bool> started = false;
  device.before_call = [&](const std::string& call) {
    if (call == "GrantAccess" && !started.exchange(true)) {
      other = std::async(std::launch::async, second);
      other.wait_for(std::chrono::milliseconds(100));
    }
    return absl::OkStatus();
  };
  first();
  other.get();
  device.before_call = nullptr;
}

TEST_F(ArenaTest, PrefillCountsThePagesThatAnotherThreadIsMapping) {
  Interleave(
      device, [&] { Allocate(kPage * 12); },
      [&] { EXPECT_EQ(arena.Prefill(kPage * 8), absl::OkStatus()); });
  EXPECT_EQ(arena.held(), kPage * 12);
}

TEST_F(ArenaTest, PagesThatAnotherThreadIsMappingAreNotMissingFromTheDevice) {
  Interleave(
      device, [&] { Allocate(kPage * 12); }, [&] { EXPECT_EQ(arena.HeldAndFree(), kPage * 16); });
}

TEST_F(ArenaTest, AnotherThreadTakesPrefilledPagesRatherThanTheRoomForThem) {
  Interleave(
      device, [&] { EXPECT_EQ(arena.Prefill(kPage * 8), absl::OkStatus()); },
      [&] { Allocate(kPage * 9); });
  EXPECT_LE(arena.held(), kPage * 10);
}

TEST_F(ArenaTest, MakesDoWithSmallReservations) {
  device.largest_reservation = kPage * 6;
  for (int i = 0; i < 4; ++i) Allocate(kPage * 4);
  EXPECT_EQ(arena.held(), kPage * 16);
}

TEST(Arena, LeavesMostOfALimitedAddressSpaceToTheHost) {
  Rig rig(GiB(80));
  rig.device.address_limit = GiB(16);
  rig.Allocate(MiB(1));
  EXPECT_GE(*rig.device.SpareAddresses(), GiB(14));
}

TEST(Arena, ExchangesItsReservationsWhenAddressesRunOut) {
  Rig rig(GiB(1));
  rig.device.address_limit = kPage * 401;
  for (int pages = 1; pages <= 400; ++pages) rig.Free(rig.Allocate(kPage * pages));
  EXPECT_TRUE(IsOutOfAddresses(rig.TryAllocate(kPage * 401).status()));
  rig.Allocate(kPage);
  rig.ExpectSound();
}

TEST(Arena, RollsBackWhicheverDriverCallFails) {
  for (int failing = 1, made = 1; failing <= made; ++failing) {
    SCOPED_TRACE(failing);
    Rig rig;
    rig.Fragment();
    rig.Free(rig.Allocate(kPage * 2));
    rig.device.FinishAll();
    made = 0;
    rig.device.before_call = [&](const std::string& /*call*/) {
      return ++made == failing ? absl::InternalError("injected") : absl::OkStatus();
    };
    const Bytes held = rig.arena.held();
    if (const auto block = rig.TryAllocate(kPage * 5); !block.ok()) {
      EXPECT_EQ(block.status().message(), "injected");
      EXPECT_EQ(rig.arena.held(), held);
    }
    rig.device.before_call = nullptr;
    rig.Allocate(kPage * 5);
    rig.ExpectSound();
  }
}

// A collective on one thread can be waiting for a launch, and so an allocation, on another.
TEST(Arena, OtherThreadsAllocateWhileADriverCallBlocks) {
  for (const std::string blocked : {"CreatePage", "GrantAccess", "Unmap", "Mark", "Wait"}) {
    SCOPED_TRACE(blocked);
    Rig rig;
    rig.Free(rig.Allocate(kPage * 2));
    std::future<void> other;
    std::atomic<bool> started = false;
    rig.device.before_call = [&](const std::string& call) {
      if (call == blocked && !started.exchange(true)) {
        other = std::async(std::launch::async, [&] { rig.Free(rig.Allocate(kPage * 3, kC)); });
        EXPECT_EQ(other.wait_for(std::chrono::seconds(20)), std::future_status::ready);
      }
      return absl::OkStatus();
    };
    rig.Allocate(kPage, kB);
    rig.arena.Trim(Bytes());
    ASSERT_TRUE(started);
    other.get();
    rig.ExpectSound();
  }
}

}  // namespace
}  // namespace gpumem
