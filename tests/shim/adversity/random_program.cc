// A seeded program that uses the driver's allocators in every legal way, on two GPUs.
// Usage: random_program SEED OPERATIONS THREADS varying|repeating
//
// It knows only which blocks are alive and what they hold. It passes without the library too.

#include <array>
#include <atomic>
#include <iterator>
#include <map>
#include <mutex>
#include <random>
#include <string>
#include <thread>
#include <utility>

#include "include/gpumem.h"
#include "tests/shim/adversity/patterns.h"

namespace scenarios {
namespace {

constexpr int kDevices = 2;
constexpr int kStreamsPerDevice = 3;

using Dice = std::mt19937_64;
size_t Below(Dice& dice, size_t limit) { return dice() % limit; }
bool OneIn(Dice& dice, size_t chances) { return Below(dice, chances) == 0; }

// What the threads share.
struct Model {
  void NoteAlive(const Block& block) {
    const std::scoped_lock lock(mutex);
    const auto [entry, added] = alive.emplace(block.address, block.size);
    CHECK(added);
    const auto is_clear = [&](auto lower) {
      return lower->first + lower->second <= std::next(lower)->first;
    };
    CHECK(entry == alive.begin() || is_clear(std::prev(entry)));
    CHECK(std::next(entry) == alive.end() || is_clear(entry));
  }
  void NoteDead(const Block& block) {
    const std::scoped_lock lock(mutex);
    alive.erase(block.address);
  }

  // No other thread may be running.
  void CompareWithTheLibrary() const {
    if (gpumem_stats == nullptr || gpumem_is_active() == 0) return;
    std::array<gpumem_device_stats, kDevices> devices{};
    gpumem_stats(devices.data(), kDevices);
    int64_t unexplained = devices[0].live_bytes + devices[1].live_bytes;
    for (const auto& [address, size] : alive) unexplained -= static_cast<int64_t>(size);
    CHECK(unexplained == 0);
  }

  int64_t operations_wanted = 0;
  bool repeating = false;
  bool alone = false;
  size_t capacity = 0;
  std::array<CUcontext, kDevices> contexts{};
  std::atomic<bool> peers = false;
  std::atomic<int64_t> operations = 0;
  std::atomic<int64_t> refusals = 0;
  std::atomic<int64_t> captures = 0;

  std::mutex mutex;
  std::map<CUdeviceptr, size_t> alive;
};

// One thread. `shape_` decides what a step does, and `luck_` what befalls it.
class Worker {
 public:
  Worker(Model& model, uint64_t seed, bool leads)
      : model_(model), leads_(leads), luck_(seed), shape_seed_(luck_()), shape_(shape_seed_) {
    for (int stream = 0; stream < std::ssize(streams_); ++stream) {
      Enter(stream);
      streams_[stream] = NewStream();
    }
  }

  void Run() {
    while (model_.operations < model_.operations_wanted) Step();
    while (!lasting_.empty()) FreeOne(lasting_, luck_);
    Verify();
  }

 private:
  struct Owned {
    Block block;
    int home = 0;  // Streams are numbered across the devices.
    bool stream_ordered = true;
    std::vector<int> readers;
  };

  static int DeviceOf(int stream) { return stream / kStreamsPerDevice; }
  static int StreamOn(int device, Dice& dice) {
    const size_t index = OneIn(dice, 2) ? 0 : Below(dice, kStreamsPerDevice);
    return device * kStreamsPerDevice + static_cast<int>(index);
  }
  // A repeating program does unusual things rarely, or it would never get a plan.
  size_t Rarity() const { return model_.repeating ? 40 : 1; }
  CUstream Enter(int stream) {
    OK(cuCtxSetCurrent(model_.contexts[DeviceOf(stream)]));
    return streams_[stream];
  }

  void Step();
  void Surprise();
  void Allocate(std::vector<Owned>& into, Dice& dice);
  void ReadElsewhere(Owned& owned);
  void FreeOne(std::vector<Owned>& blocks, Dice& dice);
  void Capture(int stream);
  void EnablePeers();
  void Verify();

  Model& model_;
  const bool leads_;
  Dice luck_;
  uint64_t shape_seed_;
  Dice shape_;
  Inbox inbox_;
  std::array<CUstream, kDevices * kStreamsPerDevice> streams_{};
  std::vector<Owned> temporary_;
  std::vector<Owned> lasting_;
};

void Worker::Step() {
  if (!model_.repeating || OneIn(luck_, 30)) shape_seed_ = luck_();
  shape_.seed(shape_seed_);
  for (size_t left = 20 + Below(shape_, 100); left > 0; --left, ++model_.operations) {
    const size_t roll = Below(shape_, 100);
    if (roll < 50 || temporary_.empty()) {
      Allocate(temporary_, shape_);
    } else if (roll < 85) {
      FreeOne(temporary_, shape_);
    } else {
      ReadElsewhere(temporary_[Below(shape_, temporary_.size())]);
    }
    if (OneIn(luck_, 12 * Rarity())) Surprise();
    if (inbox_.nearly_full()) Verify();
  }
  if (model_.alone) model_.CompareWithTheLibrary();
  for (; !temporary_.empty(); ++model_.operations) FreeOne(temporary_, shape_);
  if (leads_ && gpumem_step != nullptr) gpumem_step();
}

void Worker::Surprise() {
  const int stream = static_cast<int>(Below(luck_, streams_.size()));
  CUstream handle = Enter(stream);
  CUmemoryPool pool = DefaultPool(DeviceOf(stream));
  cuuint64_t amount = Below(luck_, model_.capacity);
  switch (Below(luck_, 10)) {
    case 0:
      OK(cuMemPoolTrimTo(pool, OneIn(luck_, 2) ? 0 : amount));
      break;
    case 1:
      OK(cuMemPoolSetAttribute(pool, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &amount));
      break;
    case 2:
      if (gpumem_release != nullptr) gpumem_release();
      break;
    case 3:
      OK(cuStreamSynchronize(handle));
      break;
    case 4:  // The new stream may well get the old one's handle.
      OK(cuStreamSynchronize(handle));
      OK(cuStreamDestroy(handle));
      streams_[stream] = NewStream();
      break;
    case 5:
      Capture(stream);
      break;
    case 6:
      if (leads_ && !model_.peers && OneIn(luck_, 3)) EnablePeers();
      break;
    default:
      if (lasting_.size() > Below(luck_, 6)) {
        FreeOne(lasting_, luck_);
      } else {
        Allocate(lasting_, luck_);
      }
  }
}

void Worker::Allocate(std::vector<Owned>& into, Dice& dice) {
  Owned owned{.home = StreamOn(OneIn(dice, 4) ? 1 : 0, dice),
              .stream_ordered = !OneIn(dice, 8 * Rarity())};
  Block& block = owned.block;
  const std::array<size_t, 4> largest{4096, kMiB, 4 * kMiB,
                                      model_.capacity / (model_.repeating ? 16 : 5)};
  block.size = 1 + Below(dice, largest[Below(dice, largest.size())]);
  block.pattern = static_cast<uint8_t>(luck_());

  CUstream stream = Enter(owned.home);
  const CUresult result = owned.stream_ordered ? cuMemAllocAsync(&block.address, block.size, stream)
                                               : cuMemAlloc(&block.address, block.size);
  if (result == CUDA_ERROR_OUT_OF_MEMORY) {
    ++model_.refusals;
    return;
  }
  OK(result);
  CHECK(block.address % 256 == 0);
  model_.NoteAlive(block);
  // Unlike a copy to the host, a peer's write needs access to every page.
  const bool by_peer = OneIn(dice, 4) && model_.peers;
  CUstream first_user = by_peer ? streams_[StreamOn(1 - DeviceOf(owned.home), luck_)] : stream;
  WaitFor(first_user, stream);
  WritePattern(block, first_user);
  WaitFor(stream, first_user);
  into.push_back(std::move(owned));
}

void Worker::ReadElsewhere(Owned& owned) {
  const bool on_peer = OneIn(shape_, 3) && model_.peers;
  const int reader = StreamOn(DeviceOf(owned.home) ^ (on_peer ? 1 : 0), shape_);
  WaitFor(Enter(reader), streams_[owned.home]);
  inbox_.Read(owned.block, streams_[reader]);
  owned.readers.push_back(reader);

  CUdeviceptr base = 0;
  size_t size = 0;
  OK(cuMemGetAddressRange(&base, &size, owned.block.address + Below(luck_, owned.block.size)));
  CHECK(base == owned.block.address && size >= owned.block.size);
}

void Worker::FreeOne(std::vector<Owned>& blocks, Dice& dice) {
  const auto chosen = blocks.begin() + static_cast<ptrdiff_t>(Below(dice, blocks.size()));
  Owned owned = std::move(*chosen);
  blocks.erase(chosen);
  inbox_.Read(owned.block, Enter(owned.home));
  owned.readers.push_back(owned.home);
  model_.NoteDead(owned.block);

  const int last =
      OneIn(dice, 6 * Rarity()) ? static_cast<int>(Below(dice, streams_.size())) : owned.home;
  if (owned.stream_ordered) {
    for (const int reader : owned.readers) WaitFor(streams_[last], streams_[reader]);
    OK(cuMemFreeAsync(owned.block.address, Enter(last)));
  } else {  // It waits for the readers, on peers too.
    OK(cuMemFree(owned.block.address));
  }
}

// The other streams, and the other threads, go on as usual meanwhile.
void Worker::Capture(int stream) {
  CUstream captured = NewStream();
  CUgraph graph = nullptr;
  CUdeviceptr own = 0;
  OK(cuStreamBeginCapture(captured, CU_STREAM_CAPTURE_MODE_RELAXED));
  if (cuMemAllocAsync(&own, kMiB, captured) == CUDA_SUCCESS) OK(cuMemFreeAsync(own, captured));
  std::vector<Owned> meanwhile;
  for (size_t left = Below(luck_, 8); left > 0; --left) Allocate(meanwhile, luck_);
  while (!meanwhile.empty()) FreeOne(meanwhile, luck_);
  Enter(stream);
  OK(cuStreamEndCapture(captured, &graph));
  OK(cuGraphDestroy(graph));
  OK(cuStreamDestroy(captured));
  ++model_.captures;
}

void Worker::EnablePeers() {
  for (int device = 0; device < kDevices; ++device) {
    const CUmemAccessDesc access{OnDevice(device), CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    Enter(device * kStreamsPerDevice);
    OK(cuCtxEnablePeerAccess(model_.contexts[1 - device], 0));
    OK(cuMemPoolSetAccess(DefaultPool(1 - device), &access, 1));
  }
  model_.peers = true;
}

void Worker::Verify() {
  for (CUstream stream : streams_) OK(cuStreamSynchronize(stream));
  inbox_.Verify();
}

// With no block alive, every byte must be there for one request.
void ExpectNothingLost(Model& model) {
  model.CompareWithTheLibrary();
  for (int device = 0; device < kDevices; ++device) {
    OK(cuCtxSetCurrent(model.contexts[device]));
    OK(cuCtxSynchronize());
    OK(cuMemPoolTrimTo(DefaultPool(device), 0));
    OK(cuMemFree(Allocate(model.capacity)));
  }
}

}  // namespace
}  // namespace scenarios

int main(int argc, char** argv) {
  using scenarios::Worker;
  if (argc != 5) return 64;
  const uint64_t seed = std::strtoull(argv[1], nullptr, 10);
  const uint64_t threads = std::strtoull(argv[3], nullptr, 10);
  scenarios::Model model{.operations_wanted = std::strtoll(argv[2], nullptr, 10),
                         .repeating = std::string_view(argv[4]) == "repeating",
                         .alone = threads == 1};
  for (int device = 0; device < scenarios::kDevices; ++device) {
    model.contexts[device] = scenarios::UsePrimaryContext(device);
  }
  OK(cuDeviceTotalMem(&model.capacity, 0));
  {
    std::vector<std::jthread> workers;
    workers.reserve(threads);
    for (uint64_t index = 0; index < threads; ++index) {
      workers.emplace_back([&model, seed, index] {
        OK(cuCtxSetCurrent(model.contexts[0]));
        Worker(model, seed * 64 + index, index == 0).Run();
      });
    }
  }
  scenarios::ExpectNothingLost(model);
  std::printf("{\"operations\": %ld, \"refusals\": %ld, \"captures\": %ld}\n",
              model.operations.load(), model.refusals.load(), model.captures.load());
}
