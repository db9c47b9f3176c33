#include "simulator/model/devices.h"

#include <algorithm>
#include <cstdlib>
#include <numeric>
#include <optional>
#include <utility>

#include "simulator/common/text.h"
#include "simulator/machine/card.h"
#include "simulator/model/refusal.h"

namespace gpusim {
namespace {

// `name` is a number, or a prefix of exactly one card's UUID.
std::optional<int> FindCard(std::string_view name, int card_count) {
  while (name.starts_with(' ')) name.remove_prefix(1);
  while (name.ends_with(' ')) name.remove_suffix(1);
  if (const std::optional<int> card = ParseInt(name)) {
    return *card >= 0 && *card < card_count ? card : std::nullopt;
  }
  std::optional<int> found;
  for (int card = 0; card < card_count; ++card) {
    if (!name.starts_with("GPU-") || !CardUuidText(card).starts_with(name)) continue;
    if (found) return std::nullopt;
    found = card;
  }
  return found;
}

// The list ends at its first invalid entry; one that repeats a card is invalid as a whole.
std::vector<int> VisibleCards(int card_count) {
  std::vector<int> cards;
  const char* list = std::getenv("CUDA_VISIBLE_DEVICES");
  if (list == nullptr) {
    cards.resize(card_count);
    std::iota(cards.begin(), cards.end(), 0);
    return cards;
  }
  for (const std::string_view name : Split(list, ',')) {
    const std::optional<int> card = FindCard(name, card_count);
    if (!card) break;
    if (std::ranges::count(cards, *card) > 0) return {};
    cards.push_back(*card);
  }
  return cards;
}

}  // namespace

void RequirePlausibleSize(uint64_t size) {
  Require(size <= uint64_t{1} << 56, CUDA_ERROR_OUT_OF_MEMORY);
}

Lease::Lease(Lease&& other) noexcept
    : machine_(other.machine_),
      card_(other.card_),
      purpose_(other.purpose_),
      bytes_(std::exchange(other.bytes_, 0)) {}

bool Lease::TryResize(uint64_t bytes) {
  if (bytes > bytes_ && !machine_->Take(card_, purpose_, bytes - bytes_)) return false;
  if (bytes < bytes_) machine_->Give(card_, purpose_, bytes_ - bytes);
  bytes_ = bytes;
  return true;
}

void Lease::Resize(uint64_t bytes) { Require(TryResize(bytes), CUDA_ERROR_OUT_OF_MEMORY); }

Share Lease::MakeShare(uint64_t size, uint64_t charged) {
  const std::optional<Share> share = machine_->MakeShare(card_, size, charged);
  if (!share) Refuse(CUDA_ERROR_OPERATING_SYSTEM);
  bytes_ -= charged;
  return *share;
}

Devices::Devices(Machine& machine)
    : machine_(machine), cards_(VisibleCards(machine.config().device_count)) {}

int Devices::Checked(int device) const {
  Require(device >= 0 && device < count(), CUDA_ERROR_INVALID_DEVICE);
  return device;
}

int Devices::OrdinalOf(int card) const {
  const auto found = std::ranges::find(cards_, card);
  if (found == cards_.end()) RefuseUnmodelled("importing the memory of a hidden device");
  return static_cast<int>(found - cards_.begin());
}

Lease Devices::Take(int device, uint64_t bytes, Purpose purpose) const {
  Lease lease(machine_, Card(device), purpose);
  lease.Resize(bytes);
  return lease;
}

}  // namespace gpusim
