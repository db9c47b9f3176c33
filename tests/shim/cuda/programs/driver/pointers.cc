// What the driver says about a pointer.

#include <array>
#include <set>

#include "tests/shim/cuda/programs/driver/support.h"

namespace scenarios {
namespace {

// Wide enough for any attribute.
uint64_t Ask(CUpointer_attribute attribute, CUdeviceptr address) {
  uint64_t value = 0;
  OK(cuPointerGetAttribute(&value, attribute, address));
  return value;
}

void ExpectDescribed(CUdeviceptr block, size_t size, CUcontext context, int device) {
  for (const CUdeviceptr address : {block + size / 2, block + size - 1, block}) {
    CUdeviceptr base = 0;
    size_t length = 0;
    OK(cuMemGetAddressRange(&base, nullptr, address));
    OK(cuMemGetAddressRange(nullptr, &length, address));
    CHECK(base == block && length == size);

    std::array names = {CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, CU_POINTER_ATTRIBUTE_RANGE_SIZE,
                        CU_POINTER_ATTRIBUTE_CONTEXT,          CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
                        CU_POINTER_ATTRIBUTE_MEMORY_TYPE,      CU_POINTER_ATTRIBUTE_MAPPED,
                        CU_POINTER_ATTRIBUTE_BUFFER_ID};
    const std::array<uint64_t, 7> expected = {block,
                                              size,
                                              reinterpret_cast<uint64_t>(context),
                                              static_cast<uint64_t>(device),
                                              CU_MEMORYTYPE_DEVICE,
                                              1,
                                              Ask(CU_POINTER_ATTRIBUTE_BUFFER_ID, block)};
    std::array<uint64_t, 7> values{};
    std::array<void*, 7> places{};
    for (size_t i = 0; i < names.size(); ++i) {
      CHECK(Ask(names[i], address) == expected[i]);
      places[i] = &values[i];
    }
    OK(cuPointerGetAttributes(names.size(), names.data(), places.data(), address));
    CHECK(values == expected);
  }
}

void ABlockIsDescribedFromAnyAddress() {
  CUcontext context = UsePrimaryContext();
  for (const size_t size : {size_t{700}, size_t{1}, 3 * kMiB + 5, 150 * kMiB, size_t{4096}}) {
    const CUdeviceptr block = Allocate(size);
    ExpectDescribed(block, size, context, 0);
    CHECK(Ask(CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE, block) == 1);
    CHECK(Ask(CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES, block) == 0);
    CHECK(Ask(CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE, block) == 0);

    const CUdeviceptr last = block + size - 1;
    const CUdeviceptr mapping = Ask(CU_POINTER_ATTRIBUTE_MAPPING_BASE_ADDR, last);
    CHECK(mapping <= block && last < mapping + Ask(CU_POINTER_ATTRIBUTE_MAPPING_SIZE, last));
    CHECK(Ask(CU_POINTER_ATTRIBUTE_MEMORY_BLOCK_ID, last) ==
          Ask(CU_POINTER_ATTRIBUTE_MEMORY_BLOCK_ID, block));
  }
}

void ABlockNamesItsOwnContextAndDevice() {
  RequireTwoDevices();
  CUcontext created = nullptr;
  OK(cuCtxCreate(&created, nullptr, 0, 1));
  const CUdeviceptr far = Allocate(kMiB);
  CUcontext primary = UsePrimaryContext();
  const CUdeviceptr near = Allocate(kMiB);
  ExpectDescribed(far, kMiB, created, 1);
  ExpectDescribed(near, kMiB, primary, 0);
  CHECK(Ask(CU_POINTER_ATTRIBUTE_BUFFER_ID, far) != Ask(CU_POINTER_ATTRIBUTE_BUFFER_ID, near));
}

void AStreamOrderedBlockNamesItsPool() {
  UsePrimaryContext();
  const CUdeviceptr block = AllocateOn(nullptr, 5 * kMiB);
  OK(cuStreamSynchronize(nullptr));
  ExpectDescribed(block, 5 * kMiB, nullptr, 0);
  CHECK(Ask(CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE, block + kMiB) ==
        reinterpret_cast<uint64_t>(DefaultPool()));
  CHECK(Ask(CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE, block) == 0);
}

// Network libraries keep a registration for as long as its address has the same id.
void BufferIdsNeverRepeat() {
  UsePrimaryContext();
  std::set<uint64_t> seen;
  for (int round = 0; round < 8; ++round) {
    CUdeviceptr managed = 0;
    OK(cuMemAllocManaged(&managed, 512, CU_MEM_ATTACH_GLOBAL));
    for (const CUdeviceptr block : {Allocate(512), Allocate(512), Allocate(4 * kMiB), managed}) {
      CHECK(seen.insert(Ask(CU_POINTER_ATTRIBUTE_BUFFER_ID, block)).second);
      OK(cuMemFree(block));
    }
  }
}

void AFreedBlockIsUnknown() {
  UsePrimaryContext();
  const CUdeviceptr block = Allocate(8 * kMiB);
  CHECK(Ask(CU_POINTER_ATTRIBUTE_RANGE_SIZE, block) == 8 * kMiB);
  OK(cuMemFree(block));

  CUpointer_attribute name = CU_POINTER_ATTRIBUTE_MEMORY_TYPE;
  unsigned type = 1;
  void* place = &type;
  CHECK(cuMemGetAddressRange(nullptr, nullptr, block) != CUDA_SUCCESS);
  GIVES(CUDA_ERROR_INVALID_VALUE,
        cuPointerSetAttribute(&type, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, block));
  GIVES(CUDA_ERROR_INVALID_VALUE, cuPointerGetAttribute(&type, name, block + kMiB));
  OK(cuPointerGetAttributes(1, &name, &place, block));
  CHECK(type == 0);
}

// The second stream stands for a network card, which knows nothing of the first.
void SynchronousCallsCanBeMadeToWait() {
  UsePrimaryContext();
  const CUdeviceptr block = Allocate(kMiB);
  const CUdeviceptr other = Allocate(kMiB);
  for (const unsigned wait : {1, 0, 1}) {
    OK(cuPointerSetAttribute(&wait, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, block + 512));
    CHECK(Ask(CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, block) == wait);
    CHECK(Ask(CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, other) == 0);
  }
  OK(cuMemsetD8(block, 5, kMiB));
  CHECK(Read(block, kMiB, NewStream()) == std::vector<char>(kMiB, 5));
  OK(cuMemFree(block));
  CHECK(Ask(CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, Allocate(kMiB)) == 0);
}

void NetworkCardsCanReachABlock() {
  UsePrimaryContext();
  int offered = 0;
  OK(cuDeviceGetAttribute(&offered, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED,
                          0));
  if (offered == 0) Skip("needs GPUDirect RDMA");
  CHECK(Ask(CU_POINTER_ATTRIBUTE_IS_GPU_DIRECT_RDMA_CAPABLE, Allocate(kMiB)) == 1);
}

const Group kPointers = {
    {"a_block_is_described_from_any_address", ABlockIsDescribedFromAnyAddress},
    {"a_block_names_its_own_context_and_device", ABlockNamesItsOwnContextAndDevice},
    {"a_stream_ordered_block_names_its_pool", AStreamOrderedBlockNamesItsPool},
    {"buffer_ids_never_repeat", BufferIdsNeverRepeat},
    {"a_freed_block_is_unknown", AFreedBlockIsUnknown},
    {"synchronous_calls_can_be_made_to_wait", SynchronousCallsCanBeMadeToWait},
    {"network_cards_can_reach_a_block", NetworkCardsCanReachABlock}};

}  // namespace
}  // namespace scenarios
