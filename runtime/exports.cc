#include "runtime/exports.h"

#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "driver/cuda_device.h"
#include "runtime/at_exit.h"
#include "runtime/runtime.h"
#include "sharing/server.h"

namespace gpumem {
namespace {

class ArenaLoan final : public sharing::Loan {
 public:
  ArenaLoan(sharing::Server& server, Device& device, LentBlock block, bool cached)
      : device_(device), block_(std::move(block)), cached_(cached) {
    for (const LentBlock::Piece& page : block_.pages) {
      pages_.push_back(device.lent_pages().Note(server, page.handle, page.range.size()));
    }
  }
  ArenaLoan(const ArenaLoan&) = delete;
  ArenaLoan& operator=(const ArenaLoan&) = delete;
  ~ArenaLoan() override {
    if (cached_) device_.lent_pages().NoteKept();
    device_.arena()->TakeBack(block_.range.begin);
  }

  sharing::Layout layout() const override {
    const Address first = block_.pages.front().range.begin;
    return {block_.range.begin - first, block_.range.size(), block_.pages.back().range.end - first};
  }

  bool cached() const override { return cached_; }

  std::shared_ptr<const sharing::LentPage> PageAt(uint64_t page) const override {
    return page < pages_.size() ? pages_[page] : nullptr;
  }

  absl::StatusOr<sharing::Descriptor> ExportPage(uint64_t page) override {
    const absl::StatusOr<int> number = OpenPageDescriptor(block_.pages[page].handle);
    if (!number.ok()) return number.status();
    return sharing::Descriptor::Open("cannot export a page", [&] { return *number; });
  }

 private:
  Device& device_;
  const LentBlock block_;
  const bool cached_;
  std::vector<std::shared_ptr<const sharing::LentPage>> pages_;
};

}  // namespace

absl::StatusOr<std::string> Exports::HandleOf(const Device& device, Address address) {
  const std::optional<BlockFacts> block = device.arena()->Export(address);
  if (!block) return absl::NotFoundError("it is not a live block");
  if (!device.exportable()) {
    return Complain(
        absl::UnimplementedError(absl::StrCat("this platform cannot export the pages of GPU ",
                                              device.ordinal(), "; set GPUMEM_MODE=observe")));
  }
  const absl::StatusOr<sharing::ExporterId> id = StartServer();
  if (!id.ok()) return Complain(id.status());
  return Encode(
      sharing::Handle{*id, {block->range.begin, block->serial}, UuidOf(device.ordinal())});
}

bool Exports::IsOwn(const sharing::Handle& handle) {
  const MutexLock lock(mutex_);
  return server_ != nullptr && server_->id() == handle.exporter;
}

absl::StatusOr<sharing::ExporterId> Exports::StartServer() {
  const MutexLock lock(mutex_);
  if (server_ != nullptr) return server_->id();
  auto started = sharing::Server::Start(
      [this](const sharing::BlockName& name) { return Lend(name); },
      [this](const absl::Status& failure) { Complain(failure).IgnoreError(); });
  if (!started.ok()) return started.status();
  server_ = started->release();
  any_ = true;
  // Registered this late so that it runs before the CUDA runtime's own handler.
  AtExit([](Runtime& runtime) { runtime.exports().StopServer(); });
  return server_->id();
}

void Exports::StopServer() {
  const MutexLock lock(mutex_);
  server_->Stop();
}

std::unique_ptr<sharing::Loan> Exports::Lend(const sharing::BlockName& name) {
  Device* device = runtime_.OwnerOf(name.address);
  if (device == nullptr || !any_) return nullptr;
  // Only cuMemAlloc's blocks have a context. The others are tensors, or a pool's.
  const auto owner = runtime_.driver_blocks().OwnerOf(name.address);
  const bool cached = !owner || !owner->context;
  std::optional<LentBlock> block = device->arena()->Lend(name.address, name.serial);
  if (!block) return nullptr;
  return std::make_unique<ArenaLoan>(*server_, *device, *std::move(block), cached);
}

absl::Status Exports::Complain(const absl::Status& failure) {
  complaints_.Say(absl::StrCat("cannot share memory with another process: ", failure.message()));
  return {absl::IsUnimplemented(failure) ? failure.code() : absl::StatusCode::kInternal,
          failure.message()};
}

}  // namespace gpumem
