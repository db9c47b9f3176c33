// GPUs whose streams really run their work, but late and in any order that their events allow.

#pragma once

#include <array>
#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <random>
#include <string>
#include <vector>

#include "tests/allocator/fake_device.h"

namespace gpumem {

// Work writes a pattern over a block, or reads it back. Its addresses are translated only when it
// runs, so a page that was unmapped, moved or given away too early shows. Thread-safe.
class LazyGpus {
 public:
  static constexpr int kDevices = 2;
  static constexpr int kStreamsPerDevice = 4;
  static constexpr int kStreams = kDevices * kStreamsPerDevice;

  // Streams are numbered across the devices.
  static int DeviceOf(int stream) { return stream / kStreamsPerDevice; }
  static StreamId IdOf(int stream);

  struct Access {
    int device;
    Range range;
    uint64_t pattern;
  };

  LazyGpus(Bytes capacity, uint64_t seed);

  FakeDevice& device(int ordinal) { return *devices_.at(ordinal); }

  void Write(int stream, const Access& access);
  void Read(int stream, const Access& access);
  // Orders `stream`'s later work behind all that `other` has now.
  void WaitFor(int stream, int other);
  // The same, but the wait is queued only with `stream`'s next work, as FSDP2 does. An event that
  // is recorded on `stream` meanwhile does not cover `other`.
  void WaitLaterFor(int stream, int other);

  // Runs the first piece of work of a random stream. Some streams lag far behind the others.
  void RunSome();
  void Finish(int stream);

  // Breaches of the driver's rules, and patterns that did not read back. Call it when all is quiet.
  std::vector<std::string> Violations();

 private:
  class Device;
  class Fence;
  // What a stream has been given, up to some moment.
  struct Event {
    int stream;
    uint64_t queued;
  };
  struct Work {
    enum class Kind { kWrite, kRead, kWait } kind;
    Access access;
    Event awaited;
  };
  struct Queue {
    std::deque<Work> pending;
    uint64_t finished = 0;
    std::vector<Event> owed;
    int sloth = 1;  // It takes one of this many chances to run.
  };
  struct Fill {
    Address end;
    uint64_t pattern;
  };
  using Contents = std::map<Address, Fill>;  // By physical address.

  Event Record(int stream) const;
  void PayWaits(int stream);
  void Enqueue(int stream, const Work& work);
  void RunUntil(Event event);
  void Perform(int stream, const Work& work);

  std::mutex mutex_;
  std::mt19937_64 random_;
  std::array<std::unique_ptr<FakeDevice>, kDevices> devices_;
  std::array<Contents, kDevices> contents_;
  std::array<Queue, kStreams> queues_;
  std::vector<std::string> violations_;
};

}  // namespace gpumem
