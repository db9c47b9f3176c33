#include "trace/retell.h"

#include <memory>
#include <utility>

namespace gpumem::trace {

Findings Retell(Diagnosis& diagnosis, const Event& event) {
  using Kind = Event::Kind;
  const Address address(uint64_t{event.block} + 1);
  switch (event.kind) {
    case Kind::kAllocate: {
      if (event.retired) break;
      const std::unique_ptr<Findings> findings =
          diagnosis.OnAllocate({event.device, address, event.size, event.stream, event.origin});
      return findings ? std::move(*findings) : Findings();
    }
    case Kind::kRetire:
    case Kind::kFree:
      diagnosis.OnFree(event.device, address, [&] { return event.origin.site; });
      break;
    case Kind::kFailure:
      return diagnosis.OnOutOfMemory(*event.failure);
    case Kind::kBackward:
      return diagnosis.OnBackward(event.origin);
    case Kind::kOptimizerMade:
      diagnosis.OnOptimizerMade();
      break;
    case Kind::kOptimizerBegin:
      return diagnosis.OnOptimizerBegin(event.optimizer, event.origin);
    case Kind::kOptimizerEnd:
      return diagnosis.OnOptimizerEnd(event.optimizer, event.origin, event.new_state);
    case Kind::kLaunch:
      diagnosis.OnLaunch();
      break;
    case Kind::kCompile:
      diagnosis.OnCompile();
      break;
    case Kind::kExplicitStep:
      return diagnosis.OnExplicitStep(event.origin);
    case Kind::kPause:
      return diagnosis.OnPause(event.origin);
    case Kind::kHolderFinder:
      diagnosis.OnHolderFinder();
      break;
    case Kind::kHolder:
      return diagnosis.OnHolder(static_cast<uint32_t>(event.count),
                                {event.found, event.text, event.advice});
    case Kind::kProgramEnd:
      return diagnosis.OnProgramEnd();
    case Kind::kStop:
      return diagnosis.OnStop();
    case Kind::kIgnore:
      diagnosis.Ignore(
          {event.text, event.count > 0 ? std::optional<int>(event.count) : std::nullopt});
      break;
    case Kind::kExplicitOnly:
      diagnosis.ExpectExplicitSteps(event.text);
      break;
    case Kind::kStart:
    case Kind::kProcess:
    case Kind::kRecordStream:
    case Kind::kSteps:
    case Kind::kHeld:
    case Kind::kUsable:
      break;
  }
  return {};
}

}  // namespace gpumem::trace
