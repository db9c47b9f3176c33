#pragma once

#include <cstdint>
#include <memory>

#include "absl/status/statusor.h"
#include "base/units.h"
#include "driver/context_table.h"
#include "driver/cuda_device.h"
#include "sharing/client.h"

namespace gpumem {

// Another process's block, with its pages mapped at addresses of their own. Destroying it unmaps
// them without waiting for work, and returns the block. Thread-safe.
class ImportedBlock {
 public:
  // For use by `device`. Nothing can reach it until Grant.
  static absl::StatusOr<std::shared_ptr<ImportedBlock>> Map(
      ContextTable& contexts, int device, std::shared_ptr<sharing::Client> exporter,
      const sharing::BlockName& name);

  ImportedBlock(const ImportedBlock&) = delete;
  ImportedBlock& operator=(const ImportedBlock&) = delete;
  ~ImportedBlock();

  Range range() const { return block_; }

  // Opens it to the devices whose bits are set, too.
  absl::Status Grant(uint64_t devices);
  // Waits for all the work of those devices. kUnavailable during a graph capture.
  absl::Status WaitForUsers();

 private:
  ImportedBlock(ContextTable& contexts, int device, std::shared_ptr<sharing::Client> exporter,
                uint64_t loan)
      : driver_(contexts, device, {}), exporter_(std::move(exporter)), loan_(loan) {}

  absl::Status MapPages(const sharing::Layout& layout);

  CudaDevice driver_;
  const std::shared_ptr<sharing::Client> exporter_;
  const uint64_t loan_;
  Range reserved_;
  Range mapped_;
  Range block_;
  Mutex mutex_;
  uint64_t granted_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace gpumem
