#include "sharing/descriptor.h"

#include <fcntl.h>
#include <pthread.h>
#include <unistd.h>

#include <cerrno>

#include "absl/container/flat_hash_set.h"
#include "base/mutex.h"

namespace gpumem::sharing {
namespace {

// Never destroyed.
struct OpenDescriptors {
  Mutex mutex;
  absl::flat_hash_set<int> numbers;
};

OpenDescriptors& AllDescriptors() {
  static OpenDescriptors* const all = [] {
    pthread_atfork([] { AllDescriptors().mutex.lock(); }, [] { AllDescriptors().mutex.unlock(); },
                   [] {
                     for (const int number : AllDescriptors().numbers) close(number);
                     AllDescriptors().numbers.clear();
                     AllDescriptors().mutex.unlock();
                   });
    return new OpenDescriptors;
  }();
  return *all;
}

}  // namespace

absl::StatusOr<Descriptor> Descriptor::Open(std::string_view action,
                                            absl::FunctionRef<int()> open) {
  OpenDescriptors& all = AllDescriptors();
  Descriptor descriptor;
  {
    const MutexLock lock(all.mutex);
    descriptor.number_ = open();
    if (!descriptor.valid()) return absl::ErrnoToStatus(errno, action);
    fcntl(descriptor.number_, F_SETFD, FD_CLOEXEC);
    all.numbers.insert(descriptor.number_);
  }
  return descriptor;
}

Descriptor::~Descriptor() {
  if (!valid()) return;
  OpenDescriptors& all = AllDescriptors();
  const MutexLock lock(all.mutex);
  if (all.numbers.erase(number_) > 0) close(number_);
}

}  // namespace gpumem::sharing
