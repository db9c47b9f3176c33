#include "runtime/imported_block.h"

#include <bit>
#include <utility>

namespace gpumem {

absl::StatusOr<std::shared_ptr<ImportedBlock>> ImportedBlock::Map(
    ContextTable& contexts, int device, std::shared_ptr<sharing::Client> exporter,
    const sharing::BlockName& name) {
  const absl::StatusOr<sharing::Client::Borrowed> borrowed = exporter->Borrow(name);
  if (!borrowed.ok()) return borrowed.status();
  std::shared_ptr<ImportedBlock> block(
      new ImportedBlock(contexts, device, std::move(exporter), borrowed->loan));
  if (absl::Status status = block->MapPages(borrowed->layout); !status.ok()) return status;
  return block;
}

ImportedBlock::~ImportedBlock() {
  // These fail only once the driver has shut down.
  if (!mapped_.empty()) driver_.Unmap(mapped_).IgnoreError();
  if (!reserved_.empty()) driver_.FreeAddresses(reserved_);
  exporter_->Return(loan_);
}

absl::Status ImportedBlock::MapPages(const sharing::Layout& layout) {
  const absl::StatusOr<Range> reserved = driver_.ReserveAddresses(layout.span);
  if (!reserved.ok()) return reserved.status();
  reserved_ = *reserved;
  mapped_ = {reserved_.begin, reserved_.begin};
  block_ = {reserved_.begin + layout.offset, reserved_.begin + layout.offset + layout.size};

  for (uint64_t index = 0; mapped_.end < reserved_.end; ++index) {
    const absl::StatusOr<sharing::Client::Page> sent = exporter_->FetchPage(loan_, index);
    if (!sent.ok()) return sent.status();
    const Range place{mapped_.end, mapped_.end + sent->size};
    if (place.empty() || place.end > reserved_.end) {
      return absl::DataLossError("the other process sent a page that does not fit");
    }
    // The mapping alone keeps the memory, so neither the descriptor nor the handle is kept.
    const absl::StatusOr<Page> page = driver_.ImportPage(sent->descriptor.number(), sent->size);
    if (!page.ok()) return page.status();
    if (absl::Status status = driver_.Map(place, *page); !status.ok()) return status;
    mapped_.end = place.end;
  }
  return absl::OkStatus();
}

absl::Status ImportedBlock::Grant(uint64_t devices) {
  const MutexLock lock(mutex_);
  const uint64_t added = devices & ~granted_;
  if (added == 0) return absl::OkStatus();
  for (uint64_t rest = added; rest != 0; rest &= rest - 1) driver_.AddPeer(std::countr_zero(rest));
  absl::Status status = GrantAccessTo(added, mapped_);
  if (status.ok()) granted_ |= added;
  return status;
}

absl::Status ImportedBlock::WaitForUsers() {
  const absl::StatusOr<std::shared_ptr<Marker>> fence = driver_.MarkAllStreams();
  return fence.ok() ? (*fence)->Wait() : fence.status();
}

}  // namespace gpumem
