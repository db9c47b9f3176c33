#include "base/diversion.h"

#include <atomic>

namespace gpumem {
namespace {

constinit std::atomic<Diversion*> the_diversion = nullptr;

}  // namespace

void DivertStandardError(Diversion& diversion) { the_diversion = &diversion; }

bool OfferToDiversion(std::string_view lines) {
  Diversion* diversion = the_diversion;
  return diversion != nullptr && diversion->Take(lines);
}

void DrainDiversion() {
  if (Diversion* diversion = the_diversion) diversion->Drain();
}

}  // namespace gpumem
