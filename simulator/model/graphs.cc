#include "simulator/model/graphs.h"

#include <utility>

namespace gpusim {
namespace {

// A node's handle is its graph's, shifted past its number, which drops the handle's kind.
constexpr int kNumberBits = 24;

size_t NumberOf(CUgraphNode node) {
  return reinterpret_cast<uintptr_t>(node) & ((uintptr_t{1} << kNumberBits) - 1);
}

CUgraph GraphOf(CUgraphNode node) {
  return reinterpret_cast<CUgraph>(FirstHandle(HandleKind::kGraph) +
                                   (reinterpret_cast<uintptr_t>(node) >> kNumberBits));
}

}  // namespace

void Executable::Append(CUgraphNode origin, Node node, bool reached) {
  indices_[origin] = steps_.size();
  steps_.push_back({std::move(node), reached});
}

void Executable::Run(Stream& stream) const {
  for (const Step& step : steps_) {
    if (step.reached && step.enabled && step.node.command) step.node.command(stream);
  }
}

void Executable::Replace(CUgraphNode origin, Node node) {
  Step& step = Find(origin);
  Require(step.node.type == node.type);
  step.node = std::move(node);
}

Executable::Step& Executable::Find(CUgraphNode origin) {
  const auto index = indices_.find(origin);
  Require(index != indices_.end());
  return steps_[index->second];
}

CUgraphNode Graphs::NodeHandle(CUgraph graph, size_t number) {
  return reinterpret_cast<CUgraphNode>((reinterpret_cast<uintptr_t>(graph) << kNumberBits) +
                                       number);
}

// NOLINTNEXTLINE(misc-no-recursion): graphs nest.
void Graphs::Destroy(CUgraph handle) {
  const std::shared_ptr<Graph> graph = table_.Remove(handle, CUDA_ERROR_INVALID_VALUE);
  for (const auto& [number, nested] : graph->nested) {
    for (CUgraph child : nested.graphs) Destroy(child);
  }
}

void Graphs::CheckDependencies(CUgraph graph, const CUgraphNode* dependencies, size_t count) const {
  const size_t nodes = Get(graph)->nodes.size();
  Require(count == 0 || dependencies != nullptr);
  for (CUgraphNode node : std::span(dependencies, count)) {
    Require(GraphOf(node) == graph && NumberOf(node) >= 1 && NumberOf(node) <= nodes);
  }
}

CUgraphNode Graphs::Add(CUgraph graph, const CUgraphNode* dependencies, size_t count, Node node) {
  CheckDependencies(graph, dependencies, count);
  std::vector<Node>& nodes = table_.Get(graph)->nodes;
  nodes.push_back(std::move(node));
  if (count == 0) table_.Get(graph)->roots.push_back(nodes.size());
  return NodeHandle(graph, nodes.size());
}

CUgraphNodeType Graphs::TypeOf(CUgraphNode node) const {
  Require(node != nullptr);
  CheckDependencies(GraphOf(node), &node, 1);
  return Get(GraphOf(node))->nodes[NumberOf(node) - 1].type;
}

Graph::Nested& Graphs::NestedIn(CUgraphNode node) {
  return table_.Get(GraphOf(node))->nested[NumberOf(node)];
}

void Graphs::Adopt(CUgraphNode node, CUgraph child, bool runs) {
  Get(child)->is_nested = true;
  Graph::Nested& nested = NestedIn(node);
  nested.graphs.push_back(child);
  nested.runs = runs;
}

CUgraph* Graphs::AddBodies(CUgraphNode node, unsigned count) {
  for (unsigned body = 0; body < count; ++body) Adopt(node, Create(), /*runs=*/false);
  return NestedIn(node).graphs.data();
}

Executable Graphs::Instantiate(CUgraph graph) const {
  Executable executable;
  LayOut(graph, /*reached=*/true, executable);
  return executable;
}

// NOLINTNEXTLINE(misc-no-recursion): graphs nest.
void Graphs::LayOut(CUgraph handle, bool reached, Executable& executable) const {
  const Graph& graph = *Get(handle);
  for (size_t number = 1; number <= graph.nodes.size(); ++number) {
    executable.Append(NodeHandle(handle, number), graph.nodes[number - 1], reached);
    const auto nested = graph.nested.find(number);
    if (nested == graph.nested.end()) continue;
    for (CUgraph child : nested->second.graphs) {
      LayOut(child, reached && nested->second.runs, executable);
    }
  }
}

}  // namespace gpusim
