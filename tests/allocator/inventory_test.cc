#include <gtest/gtest.h>

#include "tests/allocator/rig.h"

namespace gpumem {
namespace {

TEST(Inventory, UsageSaysWhereEveryHeldByteIs) {
  Rig rig;
  rig.Allocate(Bytes(100));
  const Rig::Block shared = rig.Allocate(kPage * 2);
  rig.Free(rig.Allocate(kPage * 3));
  rig.AlsoUse(shared, kB);
  rig.Free(shared);
  const ArenaUsage usage = rig.arena.Usage();
  EXPECT_EQ(usage.held, kPage * 6);
  EXPECT_EQ(usage.requested, Bytes(100));
  EXPECT_EQ(usage.rounding, kPage - Bytes(100));
  EXPECT_EQ(usage.in_flight, kPage * 2);
  EXPECT_EQ(usage.idle, kPage * 3);
}

TEST(Inventory, CountsFollowTheDriversCalls) {
  Rig rig;
  rig.Free(rig.Allocate(kPage * 10, kA));
  const Rig::Block shared = rig.Allocate(kPage * 12, kB);
  rig.AlsoUse(shared, kC);
  rig.Free(shared);
  EXPECT_EQ(rig.arena.counts().in_flight_blocks, 1);
  rig.arena.Trim(kPage * 5);
  const ArenaCounts counts = rig.arena.counts();
  EXPECT_EQ(counts.pages_created, 12);
  EXPECT_EQ(counts.pages_released, 7);
  EXPECT_EQ(counts.retries, 1);
  EXPECT_EQ(counts.waits, 2);
  EXPECT_EQ(counts.in_flight_blocks, 0);
}

TEST(Inventory, ABlockIsFoundFromAnyOfItsAddresses) {
  Rig rig;
  // One that is cut from a span, and ones that need new pages or moved ones.
  std::vector<Rig::Block> blocks = {rig.Allocate(Bytes(100)), rig.Allocate(Bytes(700))};
  const Rig::Block hole = rig.Fragment();
  EXPECT_FALSE(rig.arena.BlockAround(hole.range.begin + KiB(1)).has_value());
  blocks.push_back(rig.Allocate(kPage * 3));
  EXPECT_FALSE(rig.arena.BlockAround(hole.range.begin + KiB(1)).has_value());
  for (const Rig::Block& block : blocks) {
    for (const Address address : {block.range.end - Bytes(1), block.range.begin}) {
      const BlockFacts facts = rig.arena.BlockAround(address).value_or(BlockFacts());
      EXPECT_EQ(facts.range.begin, block.range.begin);
      EXPECT_EQ(facts.requested, block.range.size());
    }
  }
  rig.ExpectSound();
}

TEST(Inventory, ASerialAndAFlagEndWithTheirBlock) {
  Rig rig;
  const Rig::Block first = rig.Allocate(kPage);
  const auto facts = [&] {
    return rig.arena.BlockAround(first.range.begin).value_or(BlockFacts());
  };
  const uint64_t serial = facts().serial;
  rig.arena.SetFlag(first.range.begin, true);
  EXPECT_EQ(facts().serial, serial);
  EXPECT_TRUE(facts().flagged);

  rig.Free(first);
  EXPECT_TRUE(facts().range.empty());
  ASSERT_EQ(rig.Allocate(kPage).range, first.range);
  EXPECT_GT(facts().serial, serial);
  EXPECT_FALSE(facts().flagged);
}

TEST(Inventory, RangesListTheirBlocksInOrder) {
  Rig rig;
  const Rig::Block first = rig.Allocate(kPage, kA);
  const Rig::Block gone = rig.Allocate(kPage, kA);
  const Rig::Block shared = rig.Allocate(kPage, kA);
  const Rig::Block last = rig.Allocate(kPage - Bytes(1), kB);
  rig.Free(gone);
  rig.arena.Trim(Bytes());
  rig.AlsoUse(shared, kB);
  rig.AlsoUse(shared, kC);
  rig.Free(shared);

  const std::vector<MappedRange> ranges = rig.arena.ListRanges();
  ASSERT_EQ(ranges.size(), 2U);
  EXPECT_EQ(ranges[1].range, first.range);
  ASSERT_EQ(ranges[1].blocks.size(), 1U);
  EXPECT_EQ(ranges[1].blocks[0].stream, kA);
  EXPECT_EQ(ranges[0].in_flight, std::vector{shared.range});
  ASSERT_EQ(ranges[0].blocks.size(), 1U);
  EXPECT_EQ(ranges[0].blocks[0].range, (Range{ranges[0].range.begin, shared.range.begin}));
  EXPECT_EQ(ranges[0].blocks[0].range.begin, last.range.begin);
  EXPECT_EQ(ranges[0].blocks[0].requested, kPage - Bytes(1));
  EXPECT_EQ(ranges[0].blocks[0].stream, kB);
}

}  // namespace
}  // namespace gpumem
