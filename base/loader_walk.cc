#include "base/loader_walk.h"

#include <pthread.h>

#include "base/mutex.h"

namespace gpumem {
namespace {

constinit Mutex walk_mutex;

void BeginWalk() { walk_mutex.lock(); }
void EndWalk() { walk_mutex.unlock(); }

}  // namespace

LoaderWalk::LoaderWalk() {
  [[maybe_unused]] static const int registered = pthread_atfork(BeginWalk, EndWalk, EndWalk);
  BeginWalk();
}

LoaderWalk::~LoaderWalk() { EndWalk(); }

}  // namespace gpumem
