// Blocks that other processes map.

#include <gtest/gtest.h>

#include "tests/allocator/rig.h"

namespace gpumem {
namespace {

TEST(Lending, NamesOnlyThePagesThatTheBlockTouches) {
  Rig rig;
  rig.Allocate(kPage * 2 + kPage / 2);
  const Range block = rig.Allocate(kPage + kPage / 2).range;
  rig.Allocate(kPage);
  const uint64_t serial = rig.arena.Export(block.begin + kPage).value().serial;
  const LentBlock lent = rig.arena.Lend(block.begin, serial).value();
  EXPECT_EQ(lent.range, block);
  ASSERT_EQ(lent.pages.size(), 2);
  EXPECT_EQ(lent.pages.front().range.begin, block.begin);
  EXPECT_EQ(lent.pages.back().range.end, block.end + kPage / 2);
  EXPECT_NE(lent.pages.front().handle, lent.pages.back().handle);
}

TEST(Lending, NeedsAnExportOfThisVeryBlock) {
  Rig rig;
  const Rig::Block first = rig.Allocate(kPage);
  const Address address = first.range.begin;
  const uint64_t serial = rig.arena.BlockAround(address).value().serial;
  EXPECT_FALSE(rig.arena.Lend(address, serial));
  rig.arena.Export(address);
  EXPECT_FALSE(rig.arena.Lend(address + Bytes(512), serial));
  rig.Free(first);
  ASSERT_EQ(rig.Allocate(kPage).range.begin, address);
  rig.arena.Export(address);
  EXPECT_FALSE(rig.arena.Lend(address, serial));
}

TEST(Lending, AFreedBlockIsNeitherReusedNorTrimmedUntilTheLastLoanIsBack) {
  for (const Bytes size : {KiB(4), kPage}) {
    Rig rig;
    const Rig::Block block = rig.Allocate(size);
    const Address address = block.range.begin;
    const uint64_t serial = rig.arena.Export(address).value().serial;
    ASSERT_TRUE(rig.arena.Lend(address, serial) && rig.arena.Lend(address, serial));
    rig.Free(block);
    EXPECT_FALSE(rig.arena.Free(address));
    EXPECT_EQ(rig.arena.lent(), size);
    EXPECT_FALSE(rig.arena.Export(address));
    EXPECT_FALSE(rig.arena.Lend(address, serial));

    rig.arena.TakeBack(address);
    const Rig::Block next = rig.Allocate(size);
    EXPECT_NE(next.range.begin, address);
    rig.Free(next);
    rig.arena.Trim(Bytes());
    EXPECT_EQ(rig.arena.held(), kPage);
    rig.ExpectSound();

    rig.arena.TakeBack(address);
    rig.arena.Trim(Bytes());
    EXPECT_EQ(rig.arena.held(), Bytes());
    EXPECT_EQ(rig.arena.lent(), Bytes());
    rig.ExpectSound();
  }
}

}  // namespace
}  // namespace gpumem
