// The objects behind the driver's handles. They refer to one another, so they are declared
// together; contexts.h, scheduler.h and captures.h hold their behaviour.

#pragma once

#include <cuda.h>

#include <chrono>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <vector>

#include "simulator/model/address_space.h"
#include "simulator/model/clock.h"
#include "simulator/model/devices.h"

namespace gpusim {

struct Capture;
struct Context;
struct Stream;

// Work as the program asked for it, by address. A graph issues it anew at each launch.
using Command = std::function<void(Stream&)>;

struct Node {
  CUgraphNodeType type;
  Command command;  // Empty for no work.
};

struct Graph {
  // The graphs that one node owns.
  struct Nested {
    std::vector<CUgraph> graphs;
    bool runs = false;
  };

  std::vector<Node> nodes;  // In the order of their making, which respects their dependencies.
  std::map<size_t, Nested> nested;  // By the node's number, from 1.
  std::vector<size_t> roots;        // The numbers of the nodes that depend on none.
  bool is_nested = false;
  uint64_t conditions = 0;
};

// A position in a capture: for each stream's id, the number (from 1) of its latest node so far.
using Frontier = std::map<uint64_t, size_t>;

struct Stream {
  Context* context = nullptr;
  unsigned flags = CU_STREAM_DEFAULT;
  int priority = 0;
  std::shared_ptr<Timeline> timeline;
  Clock clock;    // What its next operation will follow.
  int polls = 0;  // Queries since its last operation.

  std::shared_ptr<Capture> capture;
  Frontier frontier;
  std::vector<CUgraphNode> reported_dependencies;  // Backs cuStreamGetCaptureInfo's array.

  uint64_t id() const { return timeline->stream_id; }
  bool is_legacy() const;
  bool is_blocking() const { return (flags & CU_STREAM_NON_BLOCKING) == 0; }
};

struct Event {
  Context* context = nullptr;
  unsigned flags = CU_EVENT_DEFAULT;
  bool is_shared = false;  // With another process. See legacy_ipc.h.
  std::optional<std::chrono::steady_clock::time_point> recorded_at;
  Clock clock;
  int polls = 0;  // Queries since it was recorded.

  std::shared_ptr<Capture> capture;  // Set if it was last recorded in one.
  Frontier frontier;
};

struct Capture {
  uint64_t id = 0;
  CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
  uint64_t thread = 0;
  std::vector<Stream*> streams;  // The origin first. Empty once the capture has ended.
  bool invalidated = false;
  CUgraph graph_handle = nullptr;
  std::shared_ptr<Graph> graph;
  bool owns_graph = true;      // False if the program supplied it.
  bool follows_nodes = false;  // Whether it began behind some of that graph's.
};

// Never deleted, since any thread may still have it current.
struct Context {
  CUcontext handle = nullptr;
  int device = 0;
  bool is_primary = false;
  int retains = 0;  // Of a primary context; or how often another has been attached to.
  unsigned flags = 0;
  // A green context is a share of `primary`, with streams and events of its own.
  CUgreenCtx green = nullptr;
  Context* primary = nullptr;

  // The rest is renewed when a primary context comes back after a reset.
  uint64_t id = 0;
  std::optional<Lease> overhead;  // Present while the context is alive.
  std::shared_ptr<Stream> legacy_stream;
  std::map<uint64_t, std::shared_ptr<Stream>> thread_streams;
  Clock all_work;
  Clock blocking_work;             // What the legacy stream's next operation will follow.
  std::shared_ptr<Grants> grants;  // For its cuMemAlloc memory.
  std::set<Context*> accessors;    // The contexts that enabled peer access to it.

  bool is_alive() const { return overhead.has_value(); }
  Context& whole() { return primary == nullptr ? *this : *primary; }
};

inline bool Stream::is_legacy() const { return this == context->legacy_stream.get(); }

// A number for the calling thread that no other thread will ever have.
uint64_t ThreadNumber();

}  // namespace gpusim
