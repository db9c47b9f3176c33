#include "runtime/runtime.h"

#include <fcntl.h>
#include <pthread.h>
#include <unistd.h>

#include <bit>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "base/diversion.h"
#include "base/text.h"
#include "base/write_signals.h"
#include "driver/cuda_api.h"
#include "runtime/at_exit.h"

namespace gpumem {
namespace {

constinit std::atomic<Runtime*> running = nullptr;
constinit std::atomic<bool> decided = false;
constinit Mutex start_mutex;

// Exit handlers are skipped: the caller may be inside the driver or a framework, holding its locks.
[[noreturn]] void Stop(std::string_view reason) {
  std::fflush(nullptr);
  Log(LineFile::StandardError(), LogLevel::kWarning).Warning(reason);
  DrainDiversion();
  _exit(2);
}

// `gpumem run` warns if no process leaves a mark in this file.
void LeaveUseMark() {
  const char* path = std::getenv("LIBGPUMEM_USE_MARKER");
  const int file = path == nullptr ? -1 : open(path, O_WRONLY | O_APPEND | O_CLOEXEC | O_NOFOLLOW);
  if (file < 0) return;
  WriteWithoutSignals([&] { return write(file, ".", 1); });
  close(file);
}

}  // namespace

Runtime* Runtime::IfStarted() { return running.load(std::memory_order_acquire); }

Runtime* Runtime::Start(absl::FunctionRef<void(Runtime&)> prepare) {
  if (decided) return IfStarted();
  const MutexLock lock(start_mutex);
  if (decided) return IfStarted();
  if (IsSwitchedOff()) {
    decided = true;
    return nullptr;
  }

  // A child that is forked from here on may find start_mutex locked.
  pthread_atfork(nullptr, nullptr, [] {
    running = nullptr;
    decided = true;
  });
  LeaveUseMark();
  absl::StatusOr<Settings> settings = ParseSettings(environ);
  if (!settings.ok()) Stop(settings.status().message());
  auto* runtime = new Runtime(*std::move(settings));
  prepare(*runtime);
  AtExit([](Runtime& started) { started.monitor().Finish(); });
  running = runtime;
  decided = true;
  return runtime;
}

Runtime::Runtime(Settings settings)
    : settings_(std::move(settings)),
      process_(ProcessIdentity::Current()),
      log_(OpenLog(settings_, process_)),
      monitor_(settings_, process_, log_, *this),
      mode_(settings_.mode) {
  for (const std::string& warning : settings_.warnings) {
    log_.Once(LogLevel::kWarning, warning, warning);
  }
}

void Runtime::FallBack(std::string_view reason, std::string_view consequence) {
  if (settings_.strict) Stop(absl::StrCat(reason, "; stopping, since GPUMEM_STRICT is set"));
  log_.Once(LogLevel::kWarning, reason, absl::StrCat(reason, "; ", consequence));
}

void Runtime::StepAside(std::string_view reason) {
  if (mode_.exchange(Mode::kObserve) == Mode::kReplace) FallBack(reason, "only observing");
}

bool Runtime::StepAsideAfter(const Device& device, const absl::Status& failure) {
  if (absl::IsResourceExhausted(failure) || IsSticky(ToCudaResult(failure))) return false;
  StepAside(
      absl::StrCat("the arena of GPU ", device.ordinal(), " has failed: ", failure.message()));
  return true;
}

Device* Runtime::device(int ordinal) {
  if (ordinal < 0 || ordinal >= kMaxDevices) return nullptr;
  std::atomic<Device*>& slot = devices_[ordinal];
  Device* existing = slot.load(std::memory_order_acquire);
  if (existing != nullptr) return existing;
  auto created = std::make_unique<Device>(contexts_, ordinal, settings_.limit);
  return slot.compare_exchange_strong(existing, created.get()) ? created.release() : existing;
}

Device* Runtime::OwnerOf(Address address) const {
  for (uint64_t bits = devices_with_arenas_; bits != 0; bits &= bits - 1) {
    Device* device = devices_[std::countr_zero(bits)];
    if (device->arena() != nullptr && device->arena()->Contains(address)) return device;
  }
  return nullptr;
}

Device* Runtime::MappedOn(Address address) {
  if (Device* owner = OwnerOf(address)) return owner;
  const std::optional<Imports::Found> imported = imports_.Find(address);
  return imported ? device(imported->device) : nullptr;
}

absl::Status Runtime::AddPeer(Device& device, int peer) {
  if (device.IsOpenTo(peer)) return absl::OkStatus();
  absl::Status status = imports_.AddPeer(device.ordinal(), peer);
  status.Update(device.AddPeer(peer));
  return status;
}

absl::StatusOr<Arena*> Runtime::ArenaFor(CudaContext& context) {
  Device* found = device(context.device());
  if (found == nullptr) return nullptr;

  absl::StatusOr<bool> opened = false;
  if (mode() == Mode::kReplace && found->arena() == nullptr && !found->refused()) {
    devices_with_arenas_ |= uint64_t{1} << found->ordinal();  // Before any block can exist.
    opened = found->OpenArena(context);
  }
  if (!opened.ok() && !absl::IsResourceExhausted(opened.status())) {
    const std::string reason = absl::StrCat("GPU ", found->ordinal(),
                                            " cannot hold the arena: ", opened.status().message());
    if (announced_) {
      FallBack(reason, "passing its allocations through");
    } else {
      StepAside(reason);
    }
    opened = false;
  }
  Announce(*found);
  if (!opened.ok()) return opened.status();
  if (*opened) {
    log_.Debug(absl::StrCat(found->Describe(), " passed the probe, and has an arena"));
    ApplyPolicy(*found);
  }
  if (mode() == Mode::kReplace) return found->arena();
  // The usual allocator is about to grow, and nothing will reuse the arena's idle pages.
  if (Arena* abandoned = found->arena()) abandoned->TrimSettled(Bytes());
  return nullptr;
}

void Runtime::ApplyPolicy(Device& device) {
  if (const absl::Status status = steward_.Adopt(device); !status.ok()) Stop(status.message());
  if (!steward_.needs_thread()) return;
  // Registered this late so that it runs before the CUDA runtime's own handler.
  AtExit([](Runtime& started) { started.steward().StopThread(); });
}

void Runtime::Announce(Device& device) {
  explainer_.NoteUse(device);
  if (announced_) return;
  const MutexLock lock(announce_mutex_);
  if (announced_) return;
  log_.Once(LogLevel::kInfo, absl::StrCat("start ", ModeName(mode())), StartLine(device));
  monitor_.Start(mode());
  announced_ = true;
}

std::string Runtime::StartLine(const Device& device) const {
  std::string line = absl::StrCat("version " GPUMEM_VERSION " on ", device.Describe(), ", mode ",
                                  ModeName(mode()));
  if (mode() != Mode::kReplace) return line;
  absl::StrAppend(&line, ", ", DescribeMemorySettings(settings_, device.total()));
  if (!replaced_.empty()) absl::StrAppend(&line, "; replaces ", absl::StrJoin(replaced_, " and "));
  return line;
}

void Runtime::NoteReplaced(std::string_view what) {
  const MutexLock lock(announce_mutex_);
  if (announced_) log_.Info(absl::StrCat("replaces ", what, " too"));
  replaced_.emplace_back(what);
}

void Runtime::set_tensors(Tensors tensors) {
  if (tensors_.exchange(tensors) != tensors && tensors == Tensors::kServed) {
    NoteReplaced("PyTorch's caching allocator");
  }
}

Bytes Runtime::UnclaimedIdle(const Device& device) const {
  const Arena* arena = device.arena();
  return arena == nullptr || tensors() == Tensors::kServed ? Bytes() : arena->idle();
}

Bytes Runtime::Held(int ordinal) const {
  const Device* found = devices_[ordinal];
  return found == nullptr ? Bytes() : found->Held();
}

Bytes Runtime::PeakHeld(int ordinal) const {
  const Device* found = devices_[ordinal];
  return found == nullptr ? Bytes() : found->PeakHeld();
}

std::optional<Bytes> Runtime::Usable(int ordinal) {
  const std::optional<Bytes> usable = device(ordinal)->Usable();
  return usable ? std::optional(*usable - explainer_.HeldBesideTensors(ordinal)) : std::nullopt;
}

}  // namespace gpumem
