#pragma once

#include <chrono>

#include "absl/status/statusor.h"
#include "driver/device_driver.h"

namespace gpumem::cli {

// The host's time for each call on one page, as the median of several rounds.
struct PageCosts {
  using Time = std::chrono::duration<double, std::micro>;

  Time Move() const { return map + grant + unmap; }

  Time create;
  Time map;
  Time grant;
  Time unmap;
  Time release;
};

// Does to pages what the arena does: maps one, writes to it, moves it to another address behind a
// fence, and reads it back once the first address is gone. A context of `device` must be current.
absl::StatusOr<PageCosts> MoveAndTimePages(DeviceDriver& device);

}  // namespace gpumem::cli
