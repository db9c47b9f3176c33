#include "policies/rhythm.h"

#include <algorithm>

namespace gpumem {
namespace {

// A function that takes less than this part of the live memory says nothing about the loop.
constexpr int64_t kLeastPart = 16;
constexpr size_t kMostRemembered = 64;
// How many turns diagnosis may need before it believes in a loop.
constexpr int64_t kStepsLag = 32;

}  // namespace

bool Rhythm::TurnsAtLaunch(Function function, Bytes live) {
  const auto last = std::ranges::find(unbeaten_, function, &Launch::function);
  if (follows_steps_ || last == unbeaten_.end() || last->allocated * kLeastPart < live)
    return false;
  // Set-up calls one function for many weights too, but keeps what each call returns.
  if ((live - last->live_before) * 2 >= last->allocated) return false;
  if (!pacer_.EndsRun()) return false;
  ++turns_;
  return true;
}

void Rhythm::NoteLaunched(Function function, Bytes live_before, Bytes allocated) {
  pacer_.NoteAllocated(allocated);
  std::erase_if(unbeaten_, [&](const Launch& launch) {
    return launch.function == function || launch.allocated <= allocated;
  });
  if (unbeaten_.size() < kMostRemembered) unbeaten_.push_back({function, live_before, allocated});
}

bool Rhythm::TurnsAtStep() {
  ++steps_;
  follows_steps_ |= turns_ == 0 || steps_ > turns_ + 2 || turns_ > steps_ + kStepsLag;
  return follows_steps_;
}

}  // namespace gpumem
