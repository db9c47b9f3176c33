#pragma once

#include <algorithm>
#include <memory>
#include <vector>

#ifdef GPUMEM_ADDRESS_SANITIZER
#include <sanitizer/asan_interface.h>
#endif

namespace gpumem {

// Storage for the nodes of linked structures: they never move, cost no header, and come and go in
// a few instructions. A node that is used again keeps its old contents. `Node` has a member `next`,
// which the pool uses while the node is spare. Not thread-safe.
template <typename Node>
class NodePool {
 public:
  Node& New() {
    if (spare_ == nullptr) Grow();
    Node& node = *spare_;
#ifdef GPUMEM_ADDRESS_SANITIZER
    __asan_unpoison_memory_region(&node, sizeof(node));
#endif
    spare_ = static_cast<Node*>(node.next);
    return node;
  }

  void Delete(Node& node) {
    node.next = spare_;
    spare_ = &node;
#ifdef GPUMEM_ADDRESS_SANITIZER
    __asan_poison_memory_region(&node, sizeof(node));
#endif
  }

 private:
  [[gnu::noinline]] void Grow() {
    const size_t count = size_t{16} << std::min<size_t>(chunks_.size(), 8);
    std::vector<Node>& chunk = chunks_.emplace_back(count);
    for (size_t i = count; i > 0; --i) Delete(chunk[i - 1]);
  }

  Node* spare_ = nullptr;
  std::vector<std::vector<Node>> chunks_;
};

}  // namespace gpumem
