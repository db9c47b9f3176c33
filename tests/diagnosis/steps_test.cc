#include <gtest/gtest.h>
#include <malloc.h>

#include <cstdlib>
#include <string>

#include "tests/diagnosis/program.h"

namespace gpumem {
namespace {

class Steps : public Program {
 protected:
  size_t CountAtExit() {
    Exit();
    return steps.size();
  }
};

TEST_F(Steps, EndWhenTheLoopComesRoundAndNotAtTheUpdate) {
  New(90);  // Set-up.
  Train(1, [](int) {}, [&](int) { New(kTail); });
  EXPECT_TRUE(steps.empty());
  New(kTop);
  ASSERT_EQ(steps.size(), 1);
  EXPECT_EQ(steps[0].number, 1);
}

TEST_F(Steps, EndWhenASiteRecursOnTheBackwardLineItself) {
  for (int step = 0; step < 2; ++step) {
    Temporary({kBackward, 5});
    EXPECT_EQ(steps.size(), step);
    Backward({kBackward, -1});
    Update();
  }
}

TEST_F(Steps, AreDefinedOnceByTheOptimizersLine) {
  Train(5, [](int) {});
  EXPECT_EQ(CountAtExit(), 5);
  ASSERT_EQ(definitions.size(), 1);
  EXPECT_EQ(definitions[0].line->line, kUpdate);
}

TEST_F(Steps, LeaveOutAPassThatDiedBeforeItsUpdate) {
  Train(2, [](int) {});
  New(kTop);
  Backward();
  EXPECT_EQ(CountAtExit(), 2);
}

TEST_F(Steps, SpanAccumulationAndSkippedUpdates) {
  for (int pass = 1; pass <= 16; ++pass) {
    Temporary(kTop);
    Backward();
    if (pass % 4 == 0 && pass != 8) Update();
  }
  EXPECT_EQ(CountAtExit(), 3);
}

TEST_F(Steps, SpanBothPassesOfAGanEvenAfterASkippedUpdate) {
  for (int step = 1; step <= 6; ++step) {
    Temporary({10, 100});
    const size_t ended = steps.size();
    Backward(11);
    if (step != 3) Update(12, 1);
    Temporary({20, 100});
    Backward(21);
    Update(22, 2);
    EXPECT_EQ(steps.size(), ended);
  }
  EXPECT_EQ(CountAtExit(), 5);
}

TEST_F(Steps, SpanOptimizersThatTakeTurnsOnTheSameLines) {
  for (int turn = 0; turn < 3 * 5; ++turn) {
    Temporary(kTop);
    Backward();
    Update(kUpdate, turn % 3);
  }
  EXPECT_EQ(CountAtExit(), 5);
}

TEST_F(Steps, SpanTwoUpdatesByOneOptimizer) {
  for (int step = 0; step < 4; ++step) {
    for (const int line : {10, 20}) {
      Temporary(line);
      Backward(line + 1);
      Update(line + 2);
    }
  }
  EXPECT_EQ(CountAtExit(), 4);
}

TEST_F(Steps, CountASubclassAndItsBaseAsOneUpdate) {
  for (int step = 0; step < 3; ++step) {
    Temporary(kTop);
    Backward();
    Begin();
    Update({kUpdate, 5});
    Temporary({kUpdate, 6});
    End();
  }
  EXPECT_EQ(CountAtExit(), 3);
}

TEST_F(Steps, HoldEveryCallOfAClosure) {
  for (int step = 0; step < 3; ++step) {
    Begin();
    for (int evaluation = 0; evaluation < 4; ++evaluation) {
      Temporary({kUpdate, -1, 10});
      Backward({kUpdate, -1, 11});
    }
    End();
  }
  EXPECT_EQ(CountAtExit(), 3);
}

TEST_F(Steps, IncludeAWarmUpBeforeTheLoop) {
  for (const int call : {5, 7, 7, 7}) {
    Temporary({call, kTop}, MiB(call));
    Backward({call, kBackward});
    Update({call, kUpdate});
  }
  ASSERT_EQ(CountAtExit(), 4);
  EXPECT_EQ(steps[0].devices[0].peak_live, MiB(5));
  EXPECT_EQ(steps[1].devices[0].peak_live, MiB(7));
}

TEST_F(Steps, StartAtALineThatStepOneNeverReached) {
  for (int step = 0; step < 3; ++step) {
    Temporary(step == 0 ? 10 : 12);
    EXPECT_EQ(steps.size(), step);
    Backward();
    Update();
  }
}

TEST_F(Steps, FollowTheNextOptimizerWhenTheFirstRetires) {
  for (int step = 0; step < 10; ++step) {
    Temporary(kTop);
    Backward();
    Update(kUpdate, step < 5 ? 1 : 2);
  }
  EXPECT_EQ(CountAtExit(), 9);  // Its first turn could have been part of a longer cycle.
}

TEST_F(Steps, AreFoundInALoopThatNoLongerAllocates) {
  New(kTop);
  for (int step = 0; step < 4; ++step) Update();
  EXPECT_EQ(CountAtExit(), 4);
}

TEST_F(Steps, AreNotEndedByAnotherThread) {
  const auto prefetch = [&](int) {
    thread = 2;
    Temporary(5);
    thread = 1;
  };
  Train(1, prefetch, prefetch);
  EXPECT_TRUE(steps.empty());
}

TEST_F(Steps, FollowExplicitBoundariesInsteadOfTheOptimizer) {
  Train(7, [](int) {}, [&](int step) { step % 3 == 1 ? ExplicitStep(kTail) : void(); });
  EXPECT_EQ(CountAtExit(), 3);
  ASSERT_EQ(definitions.size(), 1);
  EXPECT_EQ(definitions[0].basis, StepBasis::kExplicit);
}

TEST_F(Steps, MeasureEachDeviceAtTheUpdate) {
  Tensor last;
  Train(2, [&](int step) {
    Assign(last, 10, MiB(10));
    device = 2;
    Temporary(11, MiB(30 / step));
    device = 0;
  });
  Free(last);
  ASSERT_EQ(CountAtExit(), 2);
  const std::vector<DeviceUsage>& devices = steps[1].devices;
  ASSERT_EQ(devices.size(), 2);
  EXPECT_EQ(devices[0].live, MiB(10));
  EXPECT_EQ(devices[0].peak_live, MiB(20));
  EXPECT_EQ(devices[0].held, GiB(1));
  EXPECT_EQ(devices[1].device, 2);
  EXPECT_EQ(devices[1].peak_live, MiB(15));
}

TEST_F(Steps, LeaveNothingBehindInMemory) {
  Tensor output;
  const auto heap_after = [&](int count) {
    Train(count, [&](int) { Assign(output, 10); }, [&](int) { steps.clear(); });
    const struct mallinfo2 heap = mallinfo2();
    return heap.uordblks + heap.hblkhd;
  };
  const size_t settled = heap_after(100);
  const char* count = std::getenv("SOAK_STEPS");
  // Less than a byte a step.
  EXPECT_LT(heap_after(count == nullptr ? 20'000 : std::stoi(count)), settled + 10'000);
}

}  // namespace
}  // namespace gpumem
