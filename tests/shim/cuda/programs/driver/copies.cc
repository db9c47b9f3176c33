// Plain copies between devices, which for cuMemAlloc's blocks need no peer access.

#include <algorithm>

#include "tests/shim/cuda/programs/driver/support.h"

namespace scenarios {
namespace {

constexpr size_t kPitch = 512;
constexpr size_t kRows = 8;
constexpr size_t kLayers = 4;
constexpr size_t kBoxSize = kPitch * kRows * kLayers;

std::vector<char> Pattern() {
  std::vector<char> bytes(kBoxSize);
  for (size_t i = 0; i < bytes.size(); ++i) bytes[i] = static_cast<char>(1 + i % 251);
  return bytes;
}

// A part that lies elsewhere in the target than in the source. `Box` has two dimensions or three.
template <typename Box>
Box PartOf(CUdeviceptr to, CUdeviceptr from) {
  Box box{.srcXInBytes = 16,
          .srcY = 1,
          .srcMemoryType = CU_MEMORYTYPE_DEVICE,
          .srcDevice = from,
          .srcPitch = kPitch,
          .dstXInBytes = 32,
          .dstY = 2,
          .dstMemoryType = CU_MEMORYTYPE_UNIFIED,
          .dstDevice = to,
          .dstPitch = kPitch,
          .WidthInBytes = 100,
          .Height = 3};
  if constexpr (requires { box.Depth; }) {
    box.srcHeight = box.dstHeight = kRows;
    box.srcZ = 1;
    box.dstZ = 2;
    box.Depth = 2;
  }
  return box;
}

// What a blank target holds after such a copy.
std::vector<char> AfterCopyOfPart(size_t from_layer, size_t to_layer, size_t depth) {
  const std::vector<char> source = Pattern();
  std::vector<char> target(kBoxSize);
  for (size_t z = 0; z < depth; ++z) {
    for (size_t y = 0; y < 3; ++y) {
      std::copy_n(&source[((from_layer + z) * kRows + 1 + y) * kPitch + 16], 100,
                  &target[((to_layer + z) * kRows + 2 + y) * kPitch + 32]);
    }
  }
  return target;
}

// Copies in every way, on the current context's default stream.
void CopyEveryWay(CUdeviceptr to, CUdeviceptr from, cuuint64_t flags) {
  CUstream stream = flags == 0 ? CU_STREAM_LEGACY : CU_STREAM_PER_THREAD;
  const std::vector<char> pattern = Pattern();
  const std::vector<char> blank(kBoxSize);
  OK(cuMemcpyHtoDAsync(from, pattern.data(), kBoxSize, stream));
  const auto expect = [&]<typename... Arguments>(const char* name, const std::vector<char>& bytes,
                                                 Arguments... arguments) {
    void* function = nullptr;
    OK(cuGetProcAddress(name, &function, 12000, flags, nullptr));
    OK(cuMemcpyHtoDAsync(to, blank.data(), kBoxSize, stream));
    OK(reinterpret_cast<CUresult (*)(Arguments...)>(function)(arguments...));
    CHECK(Read(to, kBoxSize, stream) == bytes);
  };
  const auto flat = PartOf<CUDA_MEMCPY2D>(to, from);
  const auto deep = PartOf<CUDA_MEMCPY3D>(to, from);
  expect("cuMemcpy", pattern, to, from, kBoxSize);
  expect("cuMemcpyAsync", pattern, to, from, kBoxSize, CUstream{});
  expect("cuMemcpyDtoD", pattern, to, from, kBoxSize);
  expect("cuMemcpyDtoDAsync", pattern, to, from, kBoxSize, CUstream{});
  expect("cuMemcpy2D", AfterCopyOfPart(0, 0, 1), &flat);
  expect("cuMemcpy2DUnaligned", AfterCopyOfPart(0, 0, 1), &flat);
  expect("cuMemcpy2DAsync", AfterCopyOfPart(0, 0, 1), &flat, CUstream{});
  expect("cuMemcpy3D", AfterCopyOfPart(1, 2, 2), &deep);
  expect("cuMemcpy3DAsync", AfterCopyOfPart(1, 2, 2), &deep, CUstream{});
}

struct BlockOnEachDevice {
  BlockOnEachDevice() {
    RequireTwoDevices();
    UsePrimaryContext(1);
    far = Allocate(kBoxSize);
    UsePrimaryContext(0);
    near = Allocate(kBoxSize);
  }

  CUdeviceptr near = 0;
  CUdeviceptr far = 0;
};

void PlainCopiesCrossDevices() {
  const BlockOnEachDevice blocks;
  CUdeviceptr managed = 0;
  OK(cuMemAllocManaged(&managed, kBoxSize, CU_MEM_ATTACH_GLOBAL));
  for (const cuuint64_t flags :
       {CU_GET_PROC_ADDRESS_DEFAULT, CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM}) {
    CopyEveryWay(blocks.far, blocks.near, flags);
    CopyEveryWay(blocks.near, blocks.far, flags);
    CopyEveryWay(managed, blocks.far, flags);
  }
}

void PlainCopiesLeaveACreatedPool() {
  RequirePeers();
  const BlockOnEachDevice blocks;
  CUdeviceptr pooled = 0;
  const CUmemPoolProps properties{.allocType = CU_MEM_ALLOCATION_TYPE_PINNED,
                                  .location = OnDevice(0)};
  CUmemoryPool pool = nullptr;
  OK(cuMemPoolCreate(&pool, &properties));
  OK(cuMemAllocFromPoolAsync(&pooled, kBoxSize, pool, nullptr));
  CopyEveryWay(blocks.far, pooled, 0);
}

void APeerCopiesPlainly() {
  RequirePeers();
  const BlockOnEachDevice blocks;
  CUcontext far = UsePrimaryContext(1);
  UsePrimaryContext(0);
  OK(cuCtxEnablePeerAccess(far, 0));
  GIVES(CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED, cuCtxEnablePeerAccess(far, 0));
  CopyEveryWay(blocks.far, blocks.near, 0);
  OK(cuCtxDisablePeerAccess(far));
  CopyEveryWay(blocks.near, blocks.far, 0);
}

void ACopyBetweenDevicesIsCaptured() {
  RequirePeers();
  const BlockOnEachDevice blocks;
  CUstream stream = NewStream();
  OK(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
  OK(cuMemsetD8Async(blocks.near, 9, kBoxSize, stream));
  OK(cuMemcpyDtoDAsync(blocks.far, blocks.near, kBoxSize, stream));
  CUgraph graph = nullptr;
  CUgraphExec runnable = nullptr;
  OK(cuStreamEndCapture(stream, &graph));
  OK(cuGraphInstantiate(&runnable, graph, 0));
  OK(cuGraphLaunch(runnable, stream));
  CHECK(Read(blocks.far, kBoxSize, stream) == std::vector<char>(kBoxSize, 9));
}

const Group kCopies = {{"plain_copies_cross_devices", PlainCopiesCrossDevices},
                       {"plain_copies_leave_a_created_pool", PlainCopiesLeaveACreatedPool},
                       {"a_peer_copies_plainly", APeerCopiesPlainly},
                       {"a_copy_between_devices_is_captured", ACopyBetweenDevicesIsCaptured}};

}  // namespace
}  // namespace scenarios
