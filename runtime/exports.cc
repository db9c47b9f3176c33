#include "runtime/exports.h"

#include <utility>

#include "absl/strings/str_cat.h"
#include "driver/cuda_device.h"
#include "runtime/at_exit.h"
#include "runtime/runtime.h"
#include "sharing/server.h"

namespace gpumem {
namespace {

class ArenaLoan final : public sharing::Loan {
 public:
  ArenaLoan(Arena& arena, LentBlock block) : arena_(arena), block_(std::move(block)) {}
  ArenaLoan(const ArenaLoan&) = delete;
  ArenaLoan& operator=(const ArenaLoan&) = delete;
  ~ArenaLoan() override { arena_.TakeBack(block_.range.begin); }

  sharing::Layout layout() const override {
    const Address first = block_.pages.front().range.begin;
    return {block_.range.begin - first, block_.range.size(), block_.pages.back().range.end - first};
  }

  std::optional<Bytes> PageSize(uint64_t page) const override {
    if (page >= block_.pages.size()) return std::nullopt;
    return block_.pages[page].range.size();
  }

  absl::StatusOr<sharing::Descriptor> ExportPage(uint64_t page) override {
    const absl::StatusOr<int> number = OpenPageDescriptor(block_.pages[page].handle);
    if (!number.ok()) return number.status();
    return sharing::Descriptor::Open("cannot export a page", [&] { return *number; });
  }

 private:
  Arena& arena_;
  const LentBlock block_;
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
  const Device* device = runtime_.OwnerOf(name.address);
  if (device == nullptr) return nullptr;
  std::optional<LentBlock> block = device->arena()->Lend(name.address, name.serial);
  return block ? std::make_unique<ArenaLoan>(*device->arena(), *std::move(block)) : nullptr;
}

absl::Status Exports::Complain(const absl::Status& failure) {
  complaints_.Say(absl::StrCat("cannot share memory with another process: ", failure.message()));
  return {absl::IsUnimplemented(failure) ? failure.code() : absl::StatusCode::kInternal,
          failure.message()};
}

}  // namespace gpumem
