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
  Context& Primary(int device) { return *primaries_[devices_.Checked(device)]; }
  void Activate(Context& context);  // Does nothing if it is alive.
  // Destroys its streams and events. Its work must have finished.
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

  CUstream CreateStream(unsigned flags, int priority);
  // Accepts the null, legacy and per-thread handles, which refer to the current context.
  Stream& GetStream(CUstream handle);
  HandleTable<CUstream, Stream>& streams() { return streams_; }
  HandleTable<CUevent, Event>& events() { return events_; }

 private:
  Context& Add(int device);
  std::shared_ptr<Stream> NewStream(Context& context, unsigned flags);

  const Devices& devices_;
  HandleTable<CUcontext, Context> contexts_{HandleKind::kContext, "context"};
  HandleTable<CUstream, Stream> streams_{HandleKind::kStream, "stream"};
  HandleTable<CUevent, Event> events_{HandleKind::kEvent, "event"};
  std::vector<Context*> all_;
  std::vector<Context*> primaries_;
  uint64_t last_context_id_ = 0;
  uint64_t last_stream_id_ = 0;
};

}  // namespace gpusim
