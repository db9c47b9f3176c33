// What programs expect of CUDA's runtime, whoever serves their memory.

#include <cuda_runtime.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <thread>
#include <vector>

#include "tests/shim/cuda/programs/scenarios.h"

namespace {

using scenarios::kMiB;

__global__ void Touch(char* byte) { *byte = *byte; }

char* Malloc(size_t size) {
  char* block = nullptr;
  OK(cudaMalloc(&block, size));
  return block;
}

char* MallocAsync(size_t size, cudaStream_t stream) {
  char* block = nullptr;
  OK(cudaMallocAsync(&block, size, stream));
  return block;
}

cudaStream_t NewStream() {
  cudaStream_t stream = nullptr;
  OK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  return stream;
}

// Checks every byte, once all work has finished.
void ExpectFilled(const char* block, size_t size, char value) {
  std::vector<char> copy(size);
  OK(cudaDeviceSynchronize());
  OK(cudaMemcpy(copy.data(), block, size, cudaMemcpyDeviceToHost));
  CHECK(std::vector<char>(size, value) == copy);
}

size_t FreeMemory() {
  size_t free = 0;
  size_t total = 0;
  OK(cudaMemGetInfo(&free, &total));
  return free;
}

void BlocksKeepTheirBytes() {
  const size_t sizes[] = {1, 700, 3 * kMiB + 5, 40 * kMiB, 513};
  std::vector<char*> blocks;
  for (const size_t size : sizes) {
    blocks.push_back(Malloc(size));
    CHECK(reinterpret_cast<uintptr_t>(blocks.back()) % 256 == 0);
    OK(cudaMemset(blocks.back(), static_cast<int>(blocks.size()), size));
  }
  Touch<<<1, 1>>>(blocks[0]);
  OK(cudaGetLastError());
  for (size_t i = 0; i < blocks.size(); ++i) {
    ExpectFilled(blocks[i], sizes[i], static_cast<char>(i + 1));
    OK(cudaFree(blocks[i]));
  }
}

void PitchedBlocks() {
  char* block = nullptr;
  size_t pitch = 0;
  OK(cudaMallocPitch(&block, &pitch, 1000, 300));
  CHECK(pitch >= 1000 && pitch % 512 == 0);
  char* neighbour = Malloc(4096);
  OK(cudaMemset(neighbour, 1, 4096));
  OK(cudaMemset(block, 2, pitch * 300));
  ExpectFilled(neighbour, 4096, 1);
  OK(cudaFree(block));

  // Large enough for its rows to lie in several pages.
  constexpr size_t kWidth = 5000;
  constexpr size_t kHeight = 16000;
  const std::vector<char> written(kWidth * kHeight, 3);
  std::vector<char> read(written.size());
  OK(cudaMallocPitch(&block, &pitch, kWidth, kHeight));
  OK(cudaMemcpy2D(block, pitch, written.data(), kWidth, kWidth, kHeight, cudaMemcpyHostToDevice));
  OK(cudaMemcpy2D(read.data(), kWidth, block, pitch, kWidth, kHeight, cudaMemcpyDeviceToHost));
  CHECK(read == written);
}

void BadFreesAreRefused() {
  char* kept = Malloc(kMiB);
  char* freed = Malloc(kMiB);
  OK(cudaMemset(kept, 7, kMiB));
  OK(cudaFree(freed));
  char on_the_stack = 0;
  for (char* bad : {freed, kept + 512, &on_the_stack}) {
    GIVES(cudaErrorInvalidValue, cudaFree(bad));
    GIVES(cudaErrorInvalidValue, cudaGetLastError());
  }
  OK(cudaFree(nullptr));

  char* first = Malloc(kMiB);
  char* second = Malloc(kMiB);
  OK(cudaMemset(first, 8, kMiB));
  OK(cudaMemset(second, 9, kMiB));
  ExpectFilled(kept, kMiB, 7);
  ExpectFilled(first, kMiB, 8);
}

void TooMuchIsRefused() {
  char* block = nullptr;
  OK(cudaMalloc(&block, 0));
  for (const size_t size : {FreeMemory() + 1024 * kMiB, size_t{1} << 50}) {
    GIVES(cudaErrorMemoryAllocation, cudaMalloc(&block, size));
    cudaGetLastError();
  }
  OK(cudaFree(Malloc(kMiB)));
}

void FreedMemoryCountsAsFree() {
  OK(cudaFree(Malloc(1)));
  const size_t before = FreeMemory();
  char* block = Malloc(256 * kMiB);
  CHECK(FreeMemory() <= before - 256 * kMiB);
  OK(cudaFree(block));
  CHECK(FreeMemory() >= before - 8 * kMiB);
}

void FreeWaitsForTheDevice() {
  static std::atomic<bool> finished = false;
  char* block = Malloc(4 * kMiB);
  const cudaStream_t stream = NewStream();
  OK(cudaMemsetAsync(block, 1, 4 * kMiB, stream));
  const auto finish_slowly = [](void*) {
    usleep(100'000);
    finished = true;
  };
  OK(cudaLaunchHostFunc(stream, finish_slowly, nullptr));
  OK(cudaFree(block));
  CHECK(finished);
}

void StreamOrderedBlocks() {
  const cudaStream_t streams[] = {nullptr, NewStream(), NewStream()};
  std::vector<char*> kept;
  for (int round = 0; round < 12; ++round) {
    const cudaStream_t stream = streams[round % 3];
    const size_t size = (5 + 7 * round) * kMiB;
    char* scratch = MallocAsync(size, stream);
    kept.push_back(MallocAsync(4096, stream));
    OK(cudaMemsetAsync(scratch, -1, size, stream));
    OK(cudaMemsetAsync(kept.back(), round, 4096, stream));
    OK(cudaFreeAsync(scratch, stream));
  }
  for (size_t i = 0; i < kept.size(); ++i) ExpectFilled(kept[i], 4096, static_cast<char>(i));
  for (char* block : kept) OK(cudaFree(block));
}

void DefaultPoolIsServedAndTrimmed() {
  cudaMemPool_t pool = nullptr;
  OK(cudaDeviceGetDefaultMemPool(&pool, 0));
  char* block = nullptr;
  OK(cudaMallocFromPoolAsync(&block, 64 * kMiB, pool, nullptr));
  OK(cudaMemsetAsync(block, 3, 64 * kMiB, nullptr));
  OK(cudaFreeAsync(block, nullptr));
  OK(cudaStreamSynchronize(nullptr));
  OK(cudaMemPoolTrimTo(pool, 0));
  Touch<<<1, 1>>>(Malloc(1));
}

// A destroyed stream's work goes on, while its handle may come to name a new stream.
void StreamHandlesAreReused() {
  for (int round = 0; round < 4; ++round) {
    const cudaStream_t stream = NewStream();
    char* block = MallocAsync(8 * kMiB, stream);
    OK(cudaMemsetAsync(block, round, 8 * kMiB, stream));
    if (round == 3) ExpectFilled(block, 8 * kMiB, 3);
    OK(cudaFreeAsync(block, stream));
    OK(cudaStreamDestroy(stream));
  }
}

void ThreadsUseTheirDefaultStreams() {
  std::vector<std::thread> threads;
  for (int id = 1; id <= 4; ++id) {
    threads.emplace_back([id] {
      for (int round = 1; round <= 20; ++round) {
        const size_t size = round * id * 100'000;
        char* block = MallocAsync(size, nullptr);
        OK(cudaMemsetAsync(block, id, size, nullptr));
        if (round % 5 == 0) ExpectFilled(block, size, static_cast<char>(id));
        OK(cudaFreeAsync(block, nullptr));
      }
    });
  }
  for (std::thread& thread : threads) thread.join();
}

void AllocatingDoesNotSpoilACapture() {
  const cudaStream_t captured = NewStream();
  const cudaStream_t other = NewStream();
  char* target = Malloc(kMiB);
  OK(cudaFreeAsync(MallocAsync(40 * kMiB, other), other));

  OK(cudaStreamBeginCapture(captured, cudaStreamCaptureModeRelaxed));
  OK(cudaMemsetAsync(target, 5, kMiB, captured));
  Malloc(100 * kMiB);  // Another stream has idle memory, which tempts an allocator to a fence.
  cudaGraph_t graph = nullptr;
  OK(cudaStreamEndCapture(captured, &graph));

  cudaGraphExec_t runnable = nullptr;
  OK(cudaGraphInstantiate(&runnable, graph, 0));
  OK(cudaGraphLaunch(runnable, captured));
  ExpectFilled(target, kMiB, 5);
  FreeWaitsForTheDevice();
}

void ResetFreesEverything() {
  const size_t most = FreeMemory() / 10 * 6;
  for (int round = 0; round < 3; ++round) {
    char* block = Malloc(most);
    OK(cudaMemset(block, round, kMiB));
    ExpectFilled(block, kMiB, static_cast<char>(round));
    OK(cudaDeviceReset());
  }
}

void PeersReachOldAndNewBlocks() {
  int count = 0;
  int can_reach = 0;
  OK(cudaGetDeviceCount(&count));
  if (count > 1) OK(cudaDeviceCanAccessPeer(&can_reach, 1, 0));
  if (can_reach == 0) scenarios::Skip("needs two GPUs with peer access");

  char* before = Malloc(kMiB);
  OK(cudaSetDevice(1));
  OK(cudaDeviceEnablePeerAccess(0, 0));
  const cudaStream_t peers_stream = NewStream();
  char* source = Malloc(kMiB);
  OK(cudaMemsetAsync(source, 6, kMiB, peers_stream));
  OK(cudaSetDevice(0));
  char* after = Malloc(80 * kMiB) + 79 * kMiB;
  for (char* block : {before, after}) {
    OK(cudaMemcpyAsync(block, source, kMiB, cudaMemcpyDefault, peers_stream));
  }
  OK(cudaFree(before));  // Waits for the peer too.
  OK(cudaStreamSynchronize(peers_stream));
  ExpectFilled(after, kMiB, 6);
}

void PlainCopiesNeedNoPeerAccess() {
  int count = 0;
  OK(cudaGetDeviceCount(&count));
  if (count < 2) scenarios::Skip("needs two GPUs");

  char* source = Malloc(4096);
  OK(cudaSetDevice(1));
  char* target = Malloc(4096);
  for (char way = 0; way < 4; ++way) {
    const std::vector<char> bytes(4096, way + 1);
    OK(cudaMemcpy(source, bytes.data(), 4096, cudaMemcpyHostToDevice));
    if (way == 0) OK(cudaMemcpy(target, source, 4096, cudaMemcpyDeviceToDevice));
    if (way == 1) OK(cudaMemcpyAsync(target, source, 4096, cudaMemcpyDefault));
    if (way == 2) OK(cudaMemcpy2D(target, 512, source, 512, 512, 8, cudaMemcpyDefault));
    if (way == 3) OK(cudaMemcpy2DAsync(target, 512, source, 512, 512, 8, cudaMemcpyDefault));
    ExpectFilled(target, 4096, way + 1);
  }
}

void PointersAndPoolsAreDescribed() {
  char* block = Malloc(8 * kMiB);
  cudaPointerAttributes facts{};
  OK(cudaPointerGetAttributes(&facts, block + kMiB));
  CHECK(facts.type == cudaMemoryTypeDevice && facts.device == 0);
  CHECK(facts.devicePointer == block + kMiB && facts.hostPointer == nullptr);
  OK(cudaFree(block));
  OK(cudaPointerGetAttributes(&facts, block));
  CHECK(facts.type == cudaMemoryTypeUnregistered);

  MallocAsync(8 * kMiB, nullptr);
  cudaMemPool_t pool = nullptr;
  uint64_t used = 0;
  OK(cudaDeviceGetDefaultMemPool(&pool, 0));
  OK(cudaMemPoolGetAttribute(pool, cudaMemPoolAttrUsedMemCurrent, &used));
  CHECK(used == 8 * kMiB);
}

void AnotherDevicesStreamFreesABlock() {
  int count = 0;
  OK(cudaGetDeviceCount(&count));
  if (count < 2) scenarios::Skip("needs two GPUs");

  char* source = MallocAsync(4 * kMiB, nullptr);
  OK(cudaMemsetAsync(source, 1, 4 * kMiB, nullptr));
  OK(cudaDeviceSynchronize());
  OK(cudaSetDevice(1));
  char* copy = Malloc(4 * kMiB);
  OK(cudaMemcpyPeerAsync(copy, 1, source, 0, 4 * kMiB, cudaStreamPerThread));
  OK(cudaFreeAsync(source, cudaStreamPerThread));

  OK(cudaSetDevice(0));
  for (int round = 0; round < 2; ++round) {
    OK(cudaMemsetAsync(MallocAsync(4 * kMiB, nullptr), 2, 4 * kMiB, nullptr));
    OK(cudaFree(Malloc(1)));  // Settles all of the first device's work, and none of the second's.
  }
  OK(cudaSetDevice(1));
  ExpectFilled(copy, 4 * kMiB, 1);
}

void ACapturedBlockGetsIdleMemory() {
  const size_t most = FreeMemory() / 10 * 6;
  OK(cudaFree(Malloc(most)));
  const cudaStream_t stream = NewStream();
  OK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  OK(cudaFreeAsync(MallocAsync(most, stream), stream));
  cudaGraph_t graph = nullptr;
  OK(cudaStreamEndCapture(stream, &graph));
}

void AForkedChildExitsCleanly() {
  char* block = Malloc(kMiB);
  const pid_t child = fork();
  if (child == 0) std::exit(0);
  int status = -1;
  CHECK(waitpid(child, &status, 0) == child && status == 0);
  OK(cudaFree(block));
}

}  // namespace

int main(int argc, char** argv) {
  return scenarios::Main(argc, argv,
                         {{"blocks_keep_their_bytes", BlocksKeepTheirBytes},
                          {"pitched_blocks", PitchedBlocks},
                          {"bad_frees_are_refused", BadFreesAreRefused},
                          {"too_much_is_refused", TooMuchIsRefused},
                          {"freed_memory_counts_as_free", FreedMemoryCountsAsFree},
                          {"free_waits_for_the_device", FreeWaitsForTheDevice},
                          {"stream_ordered_blocks", StreamOrderedBlocks},
                          {"default_pool_is_served_and_trimmed", DefaultPoolIsServedAndTrimmed},
                          {"stream_handles_are_reused", StreamHandlesAreReused},
                          {"threads_use_their_default_streams", ThreadsUseTheirDefaultStreams},
                          {"allocating_does_not_spoil_a_capture", AllocatingDoesNotSpoilACapture},
                          {"reset_frees_everything", ResetFreesEverything},
                          {"peers_reach_old_and_new_blocks", PeersReachOldAndNewBlocks},
                          {"plain_copies_need_no_peer_access", PlainCopiesNeedNoPeerAccess},
                          {"pointers_and_pools_are_described", PointersAndPoolsAreDescribed},
                          {"another_devices_stream_frees_a_block", AnotherDevicesStreamFreesABlock},
                          {"a_captured_block_gets_idle_memory", ACapturedBlockGetsIdleMemory},
                          {"a_forked_child_exits_cleanly", AForkedChildExitsCleanly}});
}
