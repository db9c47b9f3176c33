#include "runtime/imports.h"

#include <algorithm>
#include <chrono>
#include <iterator>

#include "absl/strings/str_cat.h"
#include "driver/cuda_api.h"
#include "runtime/imported_block.h"
#include "sharing/client.h"

namespace gpumem {
namespace {

constexpr std::chrono::seconds kPatienceWithExporter(60);

// Processes number their devices differently.
std::optional<int> DeviceWith(const sharing::Handle::Uuid& uuid) {
  int count = 0;
  Cuda().DeviceGetCount(&count);
  for (int device = 0; device < std::min(count, kMaxDevices); ++device) {
    if (UuidOf(device) == uuid) return device;
  }
  return std::nullopt;
}

}  // namespace

CUresult Imports::Open(const sharing::Handle& handle, CUdeviceptr* address) {
  const auto context = contexts_.Current();
  if (!context.ok()) return ToCudaResult(context.status());
  Release({}).IgnoreError();
  const absl::StatusOr<Address> opened = OpenIn(**context, handle);
  if (opened.ok()) {
    *address = opened->value();
    return CUDA_SUCCESS;
  }
  const absl::Status& failure = opened.status();
  complaints_.Say(absl::StrCat("cannot open another process's memory: ", failure.message()));
  return absl::IsNotFound(failure) || absl::IsAborted(failure) ? CUDA_ERROR_INVALID_HANDLE
                                                               : CUDA_ERROR_MAP_FAILED;
}

absl::StatusOr<Address> Imports::OpenIn(const CudaContext& context, const sharing::Handle& handle) {
  if (context.device() >= kMaxDevices) return absl::OutOfRangeError("there are too many GPUs");
  const Key key{handle, context.id()};
  {
    const MutexLock lock(mutex_);
    if (const std::optional<Address> address = Reopen(key)) return *address;
  }
  const auto client = ClientOf(handle.exporter);
  if (!client.ok()) return client.status();
  const auto block = ImportedBlock::Map(contexts_, context.device(), *client, handle.block);
  if (!block.ok()) return block.status();

  const int device = DeviceWith(handle.gpu).value_or(context.device());
  const MutexLock lock(mutex_);
  for (std::optional<uint64_t> granted; granted != peers_[device];) {
    granted = peers_[device];
    const uint64_t users = *granted | uint64_t{1} << device | uint64_t{1} << context.device();
    absl::Status status = Unlocked(mutex_, [&] { return (*block)->Grant(users); });
    if (!status.ok()) return status;
  }
  // Another thread may have been faster.
  if (const std::optional<Address> address = Reopen(key)) return *address;
  const Address address = (*block)->range().begin;
  entries_.emplace(address, Entry{*block, key, device, ++last_serial_});
  addresses_.emplace(key, address);
  ever_opened_ = true;
  return address;
}

std::optional<Address> Imports::Reopen(const Key& key) {
  const auto known = addresses_.find(key);
  if (known == addresses_.end()) return std::nullopt;
  ++entries_.at(known->second).openings;
  return known->second;
}

absl::StatusOr<std::shared_ptr<sharing::Client>> Imports::ClientOf(
    const sharing::ExporterId& exporter) {
  const MutexLock lock(mutex_);
  std::erase_if(clients_, [](const auto& entry) { return entry.second.expired(); });
  if (std::shared_ptr<sharing::Client> known = clients_[exporter].lock()) return known;
  auto client =
      Unlocked(mutex_, [&] { return sharing::Client::Connect(exporter, kPatienceWithExporter); });
  if (client.ok()) clients_[exporter] = *client;
  return client;
}

std::optional<CUresult> Imports::Close(Address address) {
  Blocks closed;
  {
    const MutexLock lock(mutex_);
    const auto entry = entries_.find(address);
    if (entry == entries_.end()) return std::nullopt;
    if (--entry->second.openings > 0) return CUDA_SUCCESS;
    closed.push_back(std::move(entry->second.block));
    addresses_.erase(entry->second.key);
    entries_.erase(entry);
  }
  return ToCudaResult(Release(std::move(closed)));
}

absl::Status Imports::Release(Blocks blocks) {
  {
    const MutexLock lock(mutex_);
    std::ranges::move(put_off_, std::back_inserter(blocks));
    put_off_.clear();
  }
  absl::Status status;
  for (std::shared_ptr<ImportedBlock>& block : blocks) {
    if (const absl::Status waited = block->WaitForUsers(); !absl::IsUnavailable(waited)) {
      status.Update(waited);
    } else {
      const MutexLock lock(mutex_);
      put_off_.push_back(std::move(block));
    }
  }
  return status;
}

std::optional<Imports::Found> Imports::Find(Address address) const {
  if (!ever_opened_) return std::nullopt;
  const MutexLock lock(mutex_);
  const auto next = entries_.upper_bound(address);
  if (next == entries_.begin()) return std::nullopt;
  const Entry& entry = std::prev(next)->second;
  if (!entry.block->range().Contains(address)) return std::nullopt;
  return Found{entry.block->range(), entry.device, entry.key.second, entry.serial};
}

absl::Status Imports::AddPeer(int device, int peer) {
  const uint64_t bit = uint64_t{1} << peer;
  Blocks blocks;
  {
    const MutexLock lock(mutex_);
    peers_[device] |= bit;
    for (const auto& [address, entry] : entries_) {
      if (entry.device == device) blocks.push_back(entry.block);
    }
  }
  absl::Status status;
  for (const std::shared_ptr<ImportedBlock>& block : blocks) status.Update(block->Grant(bit));
  return status;
}

void Imports::ForgetContext(uint64_t context) {
  Blocks closed;
  {
    const MutexLock lock(mutex_);
    std::erase_if(addresses_, [&](const auto& known) { return known.first.second == context; });
    for (const auto& [address, entry] : entries_) {
      if (entry.key.second == context) closed.push_back(entry.block);
    }
    std::erase_if(entries_, [&](const auto& known) { return known.second.key.second == context; });
  }
  Release(std::move(closed)).IgnoreError();
}

}  // namespace gpumem
