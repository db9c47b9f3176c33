#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <utility>

#include "absl/status/statusor.h"
#include "base/mutex.h"
#include "sharing/descriptor.h"
#include "sharing/messages.h"

namespace gpumem::sharing {

// One connection to an exporter, for all the blocks that the process has of it. Destroying it
// returns them. Thread-safe. kAborted means that the exporter has gone.
class Client {
 public:
  struct Borrowed {
    uint64_t loan;
    Layout layout;
    uint64_t digest;  // Of its pages.
    bool cached;
  };
  struct Page {
    Descriptor descriptor;
    Bytes size;
    uint64_t id;
  };

  // `patience` is how long to wait for an exporter that is stopped, as in a debugger.
  static absl::StatusOr<std::shared_ptr<Client>> Connect(const ExporterId& exporter,
                                                         std::chrono::milliseconds patience);

  Client(Descriptor socket, std::chrono::milliseconds patience)
      : socket_(std::move(socket)), patience_(patience) {}

  // kNotFound if the exporter has freed the block.
  absl::StatusOr<Borrowed> Borrow(const BlockName& block);
  // The page has no descriptor if its id is `known_id`. Otherwise it counts as ours until DropPage.
  absl::StatusOr<Page> FetchPage(uint64_t loan, uint64_t page, uint64_t known_id = 0);
  void DropPage(uint64_t id);
  // Waits, briefly, until the exporter knows: its next free of the block then takes effect at once.
  void Return(uint64_t loan);
  // Needs a connection of its own. The first call returns at once, and no recall is missed after
  // it.
  absl::Status AwaitRecall(std::chrono::milliseconds patience);

 private:
  struct Answer {
    Reply reply;
    Descriptor attached;
  };

  absl::StatusOr<Answer> Ask(Request request, std::chrono::milliseconds patience)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // For a request whose answer is of no use.
  void Tell(const Request& request) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const Descriptor socket_;
  const std::chrono::milliseconds patience_;
  Mutex mutex_;
  uint64_t last_number_ ABSL_GUARDED_BY(mutex_) = 0;
  bool answers_ ABSL_GUARDED_BY(mutex_) = true;  // Whether the last request was answered in time.
};

}  // namespace gpumem::sharing
