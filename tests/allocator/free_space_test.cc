#include "allocator/free_space.h"

#include <gtest/gtest.h>
#include <malloc.h>

#include <list>
#include <random>
#include <vector>

#include "driver/bookkeeping_device.h"
#include "tests/allocator/rig.h"

namespace gpumem {
namespace {

constexpr Address kStart(uint64_t{1} << 40);

TEST(FreeSpace, FindsTheOnlyFitInACrowdedBin) {
  FreeSpace space;
  for (int i = 0; i < 100; ++i) {
    const Address begin = kStart + GiB(i);
    space.Insert({{begin, begin + MiB(64) + KiB(i == 50 ? 2 : 1)}, kA});
  }
  Cut cut;
  EXPECT_FALSE(space.TakeBestFit(MiB(64) + KiB(3), kA, cut));
  ASSERT_TRUE(space.TakeBestFit(MiB(64) + KiB(2), kA, cut));
  EXPECT_EQ(cut.range.begin, kStart + GiB(50));
}

TEST(FreeSpace, CutsReturnWholeWhetherOrNotTheyKeptTheirPlace) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): must be repeatable.
  FreeSpace space;
  const Range all{kStart, kStart + GiB(64)};
  space.Insert({all, kA});
  std::list<Cut> cuts;
  for (int i = 0; i < 5000; ++i) {
    if (random() % 5 < 3 || cuts.empty()) {
      Cut& cut = random() % 2 == 0 ? cuts.emplace_back() : cuts.emplace_front();
      ASSERT_TRUE(space.TakeBestFit(KiB(static_cast<int64_t>(1 + random() % 5000)), kA, cut));
      if (random() % 4 == 0) space.Unlist(cut);
    } else {
      space.Return(cuts.front(), kA, i / 100);
      cuts.pop_front();
    }
    ASSERT_TRUE(i % 50 != 0 || space.CheckInvariants().ok()) << i;
  }
  for (Cut& cut : cuts) space.Return(cut, kA, 100);
  ASSERT_EQ(space.All().size(), 1U);
  EXPECT_EQ(space.All()[0].range, all);
}

TEST(FreeSpace, TheSettledPartOfASpanLeavesOutWhatWasCutSince) {
  FreeSpace space;
  space.Insert({{kStart, kStart + GiB(1)}, kA, 1});
  for (const auto& [size, epoch] : {std::pair(MiB(10), Epoch{2}), std::pair(MiB(50), Epoch{3})}) {
    Cut cut;
    ASSERT_TRUE(space.TakeBestFit(size, kA, cut));
    space.Return(cut, kA, epoch);
  }
  EXPECT_TRUE(space.ShareSettled(1, kB));
  EXPECT_EQ(space.Largest(kAnyStream), (Range{kStart, kStart + GiB(1) - MiB(50)}));
}

TEST(Bookkeeping, AmongACrowdOfBlocksEveryFreedByteStillServes) {
  constexpr Bytes kCapacity = MiB(40);
  BookkeepingDevice device(kCapacity);
  Arena arena(device, kCapacity);
  std::vector<Address> blocks(kCapacity / KiB(1));
  for (Address& block : blocks) block = arena.Allocate(KiB(1), kA).value();
  EXPECT_EQ(arena.RequestedSize(blocks.back()), KiB(1));
  for (const Address block : {blocks.back(), blocks.front()}) {
    EXPECT_EQ(arena.Free(block), KiB(1));
    EXPECT_EQ(arena.CheckInvariants(), absl::OkStatus());
    EXPECT_EQ(arena.Allocate(KiB(1), kA).value(), block);
  }
  for (const Address block : blocks) ASSERT_EQ(arena.Free(block), KiB(1));
  EXPECT_EQ(arena.Trim(Bytes()), kCapacity);
}

// Diagnosis needs the rest of 200 bytes. Just past a power of two, the table is at its emptiest.
TEST(Bookkeeping, TakesAtMost120BytesABlock) {
  const auto in_use = [] { return mallinfo2().uordblks + mallinfo2().hblkhd; };
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): must be repeatable.
  std::vector<Address> blocks(140'000);
  const size_t before = in_use();
  BookkeepingDevice device(GiB(80));
  Arena arena(device, GiB(80));
  const auto allocate = [&] {
    return arena.Allocate(Bytes::FromSize(1 + random() % 16'000), kA).value();
  };
  for (Address& block : blocks) block = allocate();
  for (size_t i = 0; i < blocks.size(); ++i) {
    Address& block = blocks[random() % blocks.size()];
    arena.Free(block);
    block = allocate();
  }
  EXPECT_LE((in_use() - before) / blocks.size(), 120U);
}

}  // namespace
}  // namespace gpumem
