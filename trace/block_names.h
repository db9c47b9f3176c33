#pragma once

#include <optional>
#include <unordered_map>
#include <vector>

#include "absl/strings/str_cat.h"
#include "trace/event.h"
#include "trace/input.h"

namespace gpumem::trace {

// Turns a format's own names for its blocks into BlockIds.
template <typename Name, typename Hash = std::hash<Name>>
class BlockNames {
 public:
  // Nothing if a block has that name already. Throws BadTrace beyond kMostBlocks.
  std::optional<BlockId> Add(const Name& name) {
    if (ids_.size() >= kMostBlocks) {
      throw BadTrace(absl::StrCat("more than ", kMostBlocks, " blocks are live at once"));
    }
    const BlockId id = spare_.empty() ? static_cast<BlockId>(ids_.size()) : spare_.back();
    if (!ids_.try_emplace(name, id).second) return std::nullopt;
    if (!spare_.empty()) spare_.pop_back();
    return id;
  }

  std::optional<BlockId> Find(const Name& name) const {
    const auto found = ids_.find(name);
    return found == ids_.end() ? std::nullopt : std::optional(found->second);
  }

  std::optional<BlockId> Remove(const Name& name) {
    const auto node = ids_.extract(name);
    if (node.empty()) return std::nullopt;
    return spare_.emplace_back(node.mapped());
  }

 private:
  std::unordered_map<Name, BlockId, Hash> ids_;
  std::vector<BlockId> spare_;
};

struct DeviceAddress {
  int device = 0;
  uint64_t address = 0;

  bool operator==(const DeviceAddress&) const = default;

  struct Hash {
    size_t operator()(const DeviceAddress& key) const { return key.address + key.device; }
  };
};

using BlockAddresses = BlockNames<DeviceAddress, DeviceAddress::Hash>;

}  // namespace gpumem::trace
