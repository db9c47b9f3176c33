#include "simulator/model/scheduler.h"

#include <utility>

namespace gpusim {
namespace {

constexpr int kUnansweredPolls = 2;

// Lets the context know how far `stream` has got, even if the stream is destroyed next.
void Publish(const Stream& stream) {
  stream.context->all_work.Merge(stream.clock);
  if (Context* primary = stream.context->primary) primary->all_work.Merge(stream.clock);
  if (stream.is_blocking()) stream.context->blocking_work.Merge(stream.clock);
}

// Any action on a stream takes part in the legacy stream's implicit synchronization.
void BeginAction(Stream& stream) {
  const Context& context = *stream.context;
  if (stream.is_legacy()) {
    stream.clock.Merge(context.blocking_work);
  } else if (stream.is_blocking()) {
    stream.clock.Merge(context.legacy_stream->clock);
  }
}

}  // namespace

Moment Scheduler::Submit(Stream& stream, const Footprint& footprint, Effect effect) {
  if (!holds_back_) {
    if (effect) effect();
    return {stream.timeline, 0};
  }
  BeginAction(stream);
  const Moment moment = {stream.timeline, ++last_ticket_};
  stream.timeline->issued_ticket = moment.ticket;
  stream.clock.Add(moment);
  stream.polls = 0;
  Publish(stream);
  CheckAndRecord(footprint, moment, stream.clock);
  if (effect) stream.timeline->steps.push_back({moment.ticket, std::move(effect)});
  return moment;
}

const Clock& WorkBefore(Stream& stream) {
  BeginAction(stream);
  return stream.clock;
}

const Clock& WorkOf(const Stream& stream) {
  return stream.is_legacy() ? stream.context->blocking_work : stream.clock;
}

void OrderAfter(Stream& stream, const Clock& clock) {
  BeginAction(stream);
  stream.clock.Merge(clock);
  stream.polls = 0;
  Publish(stream);
}

void RecordEvent(Event& event, const Clock& clock) {
  event.clock = clock;
  if (event.is_shared) event.clock.Finish();
  event.polls = 0;
  event.capture.reset();
  // Reading the time is the dearest part of an untimed record.
  const bool is_timed = (event.flags & CU_EVENT_DISABLE_TIMING) == 0;
  event.recorded_at =
      is_timed ? std::chrono::steady_clock::now() : std::chrono::steady_clock::time_point();
}

void RecordEvent(Event& event, Stream& stream) { RecordEvent(event, WorkBefore(stream)); }

bool Poll(const Clock& clock, int& polls) {
  if (clock.finished()) return true;
  if (polls++ < kUnansweredPolls) return false;
  clock.Finish();
  polls = 0;
  return true;
}

}  // namespace gpusim
