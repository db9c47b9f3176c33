#pragma once

#include <array>
#include <bit>
#include <cstdint>

#include "allocator/address_list.h"
#include "base/units.h"

namespace gpumem {

// Ranges by size, for best fit in constant time: 32 bins to each doubling, and a bitmap of those
// that hold any. A bin is in order of size and address while it is short. A crowded one is so only
// roughly, and a fit may then be a few percent from the best. Not thread-safe.
class SizeBins {
 public:
  struct Entry : AddressList::Link {
    uint32_t bin = 0;
    Entry* next_in_bin = nullptr;
    Entry** pointed_from = nullptr;
  };

  bool empty() const { return used_words_ == 0; }

  void Add(Entry& entry) { AddTo(BinOf(entry.range.size()), entry); }

  void Remove(Entry& entry) {
    *entry.pointed_from = entry.next_in_bin;
    if (entry.next_in_bin != nullptr) {
      entry.next_in_bin->pointed_from = entry.pointed_from;
    } else if (heads_[entry.bin] == nullptr) {
      const uint32_t word = entry.bin / 64;
      used_[word] &= ~(uint64_t{1} << entry.bin % 64);
      used_words_ &= ~(static_cast<uint64_t>(used_[word] == 0) << word);
    }
  }

  // Call when its size has changed.
  void Update(Entry& entry) {
    const uint32_t bin = BinOf(entry.range.size());
    if (bin == entry.bin && heads_[bin] == &entry && entry.next_in_bin == nullptr) return;
    Remove(entry);
    AddTo(bin, entry);
  }

  // Null if none holds `size`.
  Entry* BestFit(Bytes size) const {
    const uint32_t bin = BinOf(size);
    Entry* entry = heads_[bin];
    for (int tried = 0; entry != nullptr && tried < kOrdered; ++tried, entry = entry->next_in_bin) {
      if (entry->range.size() >= size) return entry;
    }
    if (Entry* larger = FirstAbove(bin)) return larger;
    while (entry != nullptr && entry->range.size() < size) entry = entry->next_in_bin;
    return entry;
  }

  // Empty if there is none.
  Range Largest() const {
    const Entry* entry = FirstBelow(kWords * 64 - 1);
    if (entry == nullptr) return {};
    for (int tried = 0; entry->next_in_bin != nullptr && tried < kOrdered; ++tried) {
      entry = entry->next_in_bin;
    }
    return entry->range;
  }

  // Visits the entries of at least `size`, smallest first. `visit` changes none.
  template <typename Visit>
  void ForEach(Bytes size, Visit visit) const {
    const uint32_t first = BinOf(size);
    const Entry* entry = heads_[first] != nullptr ? heads_[first] : FirstAbove(first);
    while (entry != nullptr) {
      if (entry->range.size() >= size) visit(*entry);
      entry = entry->next_in_bin != nullptr ? entry->next_in_bin : FirstAbove(entry->bin);
    }
  }

  // Visits the entries of at least `size` in the highest bins, but no more than `most`.
  template <typename Visit>
  void ForLargest(size_t most, Bytes size, Visit visit) const {
    for (const Entry* entry = FirstBelow(kWords * 64 - 1);
         entry != nullptr && entry->bin >= BinOf(size) && most > 0; --most) {
      if (entry->range.size() >= size) visit(*entry);
      entry = entry->next_in_bin != nullptr ? entry->next_in_bin : FirstBelow(entry->bin);
    }
  }

 private:
  static constexpr int kOrdered = 8;
  static constexpr size_t kWords = 26;  // Enough for any size.

  static uint32_t BinOf(Bytes size) {
    const uint64_t units = size.size() / 512;
    const auto shift = static_cast<uint32_t>(std::bit_width(units | 32) - 6);
    return shift * 32 + static_cast<uint32_t>(units >> shift);
  }

  static bool Precedes(Range a, Range b) {
    return a.size() != b.size() ? a.size() < b.size() : a.begin > b.begin;
  }

  void AddTo(uint32_t bin, Entry& entry) {
    Entry** place = &heads_[bin];
    for (int passed = 0;
         *place != nullptr && passed < kOrdered && Precedes((*place)->range, entry.range);
         ++passed) {
      place = &(*place)->next_in_bin;
    }
    entry.bin = bin;
    entry.pointed_from = place;
    entry.next_in_bin = *place;
    if (*place != nullptr) (*place)->pointed_from = &entry.next_in_bin;
    *place = &entry;
    used_[bin / 64] |= uint64_t{1} << bin % 64;
    used_words_ |= uint64_t{1} << bin / 64;
  }

  Entry* FirstAbove(uint32_t bin) const {
    uint32_t word = bin / 64;
    uint64_t bins = used_[word] & (~uint64_t{1} << bin % 64);
    if (bins == 0) {
      const uint64_t words = used_words_ & (~uint64_t{1} << word);
      if (words == 0) return nullptr;
      word = std::countr_zero(words);
      bins = used_[word];
    }
    return heads_[word * 64 + std::countr_zero(bins)];
  }

  Entry* FirstBelow(uint32_t bin) const {
    uint32_t word = bin / 64;
    uint64_t bins = used_[word] & ((uint64_t{1} << bin % 64) - 1);
    if (bins == 0) {
      const uint64_t words = used_words_ & ((uint64_t{1} << word) - 1);
      if (words == 0) return nullptr;
      word = std::bit_width(words) - 1;
      bins = used_[word];
    }
    return heads_[word * 64 + std::bit_width(bins) - 1];
  }

  uint64_t used_words_ = 0;
  std::array<uint64_t, kWords> used_{};
  std::array<Entry*, kWords * 64> heads_{};
};

}  // namespace gpumem
