// Contexts, each thread's stack of them, and the streams and events that live in them.

#pragma once

#include <memory>
#include <vector>

#include "simulator/model/devices.h"
#include "simulator/model/handle_table.h"
#include "simulator/model/objects.h"

namespace gpusim {

class Contexts {
 public:
  explicit Contexts(const Devices& devices);

  Context& Create(int device, unsigned flags);
  // The primary context must be alive.
  Context& CreateGreen(Context& primary);
  Context& Primary(int device) { return *primaries_[devices_.Checked(device)]; }
  void Activate(Context& context);  // Does nothing if it is alive.
  // Destroys its events, and its streams unless it is green. Its work must have finished.
  void Deactivate(Context& context);

  // These refuse a context that is missing or destroyed.
  static Context& Current();
  Context& Alive(CUcontext handle) const;
  Context& AliveOrCurrent(CUcontext handle) const;

  // The calling thread's stack, where a destroyed context may remain.
  static Context* Top();
  void Push(CUcontext handle);
  static Context* Pop();  // Null if the stack is empty.
  void SetCurrent(CUcontext handle);

  // The work of all this process's contexts on `device`.
  Clock WorkOn(int device) const;

  static void EnablePeerAccess(Context& accessor, Context& owner);
  static void DisablePeerAccess(Context& accessor, Context& owner);

  CUstream CreateStream(Context& context, unsigned flags, int priority);
  // Accepts the null, legacy and per-thread handles, which refer to the current context.
  Stream& GetStream(CUstream handle);
  HandleTable<CUstream, Stream>& streams() { return streams_; }
  HandleTable<CUevent, Event>& events() { return events_; }
  HandleTable<CUgreenCtx, Context>& greens() { return greens_; }

 private:
  Context& Add(int device);
  std::shared_ptr<Stream> NewStream(Context& context, unsigned flags);

  const Devices& devices_;
  HandleTable<CUcontext, Context> contexts_{HandleKind::kContext, "context"};
  HandleTable<CUstream, Stream> streams_{HandleKind::kStream, "stream"};
  HandleTable<CUevent, Event> events_{HandleKind::kEvent, "event"};
  HandleTable<CUgreenCtx, Context> greens_{HandleKind::kGreenContext, "green context"};
  std::vector<Context*> all_;
  std::vector<Context*> primaries_;
  uint64_t last_context_id_ = 0;
  uint64_t last_stream_id_ = 0;
};

}  // namespace gpusim
