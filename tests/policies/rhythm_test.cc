#include "policies/rhythm.h"

#include <gtest/gtest.h>

namespace gpumem {
namespace {

class RhythmTest : public testing::Test {
 protected:
  bool Launch(const char* function, Bytes allocated, Bytes kept = {}) {
    const bool turns = rhythm_.TurnsAtLaunch(function, live_);
    rhythm_.NoteLaunched(function, live_, allocated);
    live_ += kept;
    return turns;
  }

  const char* const step_ = "step";
  const char* const other_ = "other";
  Rhythm rhythm_;
  Bytes live_ = GiB(1);
};

TEST_F(RhythmTest, TheLoopTurnsAtItsWeightiestFunctionAlone) {
  for (int pass = 0; pass < 4; ++pass) {
    EXPECT_FALSE(Launch(other_, MiB(512)));
    EXPECT_EQ(Launch(step_, GiB(2), /*kept=*/Bytes(4)), pass > 0);
  }
}

TEST_F(RhythmTest, NeitherSetUpNorSmallOperationsAreALoop) {
  for (int weight = 0; weight < 4; ++weight) EXPECT_FALSE(Launch(step_, GiB(1), /*kept=*/GiB(1)));
  for (int call = 0; call < 4; ++call) EXPECT_FALSE(Launch(other_, MiB(1)));
}

TEST_F(RhythmTest, StepsThatAgreeWithTheLaunchesAddNoTurn) {
  for (int pass = 0; pass < 8; ++pass) Launch(step_, GiB(2));
  for (int late_step = 0; late_step < 8; ++late_step) EXPECT_FALSE(rhythm_.TurnsAtStep());
  EXPECT_TRUE(Launch(step_, GiB(2)));
  EXPECT_FALSE(rhythm_.TurnsAtStep());
}

TEST_F(RhythmTest, ALongLoopOfSmallLaunchesTurnsSeldomAndEvenly) {
  live_ = MiB(1);
  for (int pass = 0; pass <= StepPacer::kFirstRuns; ++pass) {
    EXPECT_EQ(Launch(step_, MiB(1)), pass > 0);
  }
  for (int pass = 1; pass <= 1000; ++pass) EXPECT_EQ(Launch(step_, MiB(1)), pass % 128 == 0);
}

TEST_F(RhythmTest, StepsThatComeFirstAreFollowed) {
  Launch(step_, GiB(2));
  EXPECT_TRUE(rhythm_.TurnsAtStep());
  EXPECT_FALSE(Launch(step_, GiB(2)));
}

TEST_F(RhythmTest, StepsTakeOverFromALoopThatHasEnded) {
  for (int pass = 0; pass < 3; ++pass) Launch(step_, GiB(2));
  for (int step = 0; step < 4; ++step) EXPECT_FALSE(rhythm_.TurnsAtStep());
  EXPECT_TRUE(rhythm_.TurnsAtStep());
}

TEST_F(RhythmTest, StepsTakeOverFromAnInnerLoop) {
  for (int micro_batch = 0; micro_batch < 64; ++micro_batch) Launch(step_, GiB(2));
  EXPECT_TRUE(rhythm_.TurnsAtStep());
}

}  // namespace
}  // namespace gpumem
