#include "policies/free_cache.h"

#include <gtest/gtest.h>

namespace gpumem {
namespace {

// Allocates and frees a block, for which the arena grows by `growth`. Returns what went back.
Bytes Cycle(FreeCache& cache, Bytes size, Bytes growth) {
  cache.NoteAllocated(size, growth);
  cache.NoteFreed(size);
  const Bytes excess = cache.excess();
  cache.NoteGivenBack(excess);
  return excess;
}

TEST(FreeCache, GivesALargeBlockBackAtOnceAndKeepsASmallOne) {
  FreeCache cache;
  EXPECT_EQ(Cycle(cache, GiB(15), GiB(15)), GiB(15));
  FreeCache other;
  EXPECT_EQ(Cycle(other, MiB(16), MiB(16)), Bytes());
  EXPECT_FALSE(other.keeps_much());
}

TEST(FreeCache, KeepsOnlyAsMuchAsWasTakenAgain) {
  FreeCache cache;
  Cycle(cache, GiB(1), GiB(1));
  EXPECT_EQ(Cycle(cache, GiB(1), GiB(1)), Bytes());
  EXPECT_TRUE(cache.keeps_much());
  EXPECT_EQ(Cycle(cache, GiB(4), GiB(4)), GiB(4));
}

TEST(FreeCache, EndsAfterAWholePeriodWithoutUse) {
  FreeCache cache;
  Cycle(cache, GiB(1), GiB(1));
  Cycle(cache, GiB(1), GiB(1));
  for (int period = 0; period < 5; ++period) {
    cache.EndPeriod();
    EXPECT_EQ(Cycle(cache, GiB(1), Bytes()), Bytes());
  }
  cache.EndPeriod();
  EXPECT_EQ(cache.excess(), Bytes());
  cache.EndPeriod();
  EXPECT_EQ(cache.excess(), GiB(1));
  EXPECT_FALSE(cache.keeps_much());
}

}  // namespace
}  // namespace gpumem
