// Kernels. A launch is checked and takes its place in its stream, but runs nothing.

#include <algorithm>

#include "simulator/driver/card_limits.h"
#include "simulator/driver/entry.h"
#include "simulator/driver/nodes.h"
#include "simulator/machine/card.h"

namespace gpusim {
namespace {

struct Dimensions {
  bool Fit(unsigned width, unsigned height, unsigned depth) const {
    return x > 0 && y > 0 && z > 0 && x <= width && y <= height && z <= depth;
  }

  unsigned x, y, z;
};

Command CheckedLaunch(Model& model, CUfunction function, Dimensions grid, Dimensions block,
                      unsigned shared_bytes) {
  Require(function != nullptr, CUDA_ERROR_INVALID_HANDLE);
  Require(grid.Fit(kMaxGridWidth, kMaxGridHeight, kMaxGridHeight) &&
          block.Fit(kMaxThreadsPerBlock, kMaxThreadsPerBlock, kMaxBlockDepth) &&
          block.x * block.y * block.z <= kMaxThreadsPerBlock &&
          std::cmp_less_equal(shared_bytes, SharedBytesPerBlockOptIn()));
  return [&model](Stream& target) {
    model.devices.machine().NoteLaunch(model.devices.Card(target.context->device));
    model.transfers.NoteKernel();
    model.scheduler.Submit(target, {"kernel"}, nullptr);
  };
}

void Launch(Model& model, CUfunction function, Dimensions grid, Dimensions block,
            unsigned shared_bytes, CUstream handle) {
  Command launch = CheckedLaunch(model, function, grid, block, shared_bytes);
  Stream& stream = model.contexts.GetStream(handle);
  Require(stream.context == &Contexts::Current(), CUDA_ERROR_INVALID_HANDLE);
  model.captures.Issue(stream, CU_GRAPH_NODE_TYPE_KERNEL, std::move(launch));
}

// Every kernel is taken to be one that puts no limit on how it is launched.
int FunctionAttribute(CUfunction_attribute attribute) {
  Require(attribute < CU_FUNC_ATTRIBUTE_MAX);
  switch (attribute) {
    case CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK:
      return kMaxThreadsPerBlock;
    case CU_FUNC_ATTRIBUTE_NUM_REGS:
      return 32;
    case CU_FUNC_ATTRIBUTE_PTX_VERSION:
    case CU_FUNC_ATTRIBUTE_BINARY_VERSION:
      return ComputeCapability();
    case CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES:
      return kSharedBytesPerBlock;
    default:
      return 0;
  }
}

int ResidentBlocks(CUfunction function, int threads, size_t shared_bytes) {
  Require(function != nullptr && threads > 0);
  if (threads > kMaxThreadsPerBlock) return 0;
  const int warps = (threads + kWarpSize - 1) / kWarpSize;
  const int by_threads = kMaxThreadsPerMultiprocessor / (warps * kWarpSize);
  const auto by_shared_memory =
      static_cast<int>(SharedBytesPerMultiprocessor() / std::max<size_t>(shared_bytes, 1));
  return std::min({kMaxBlocksPerMultiprocessor, by_threads, by_shared_memory});
}

}  // namespace

Node KernelNode(Model& model, const CUDA_KERNEL_NODE_PARAMS_v1& kernel) {
  return {
      CU_GRAPH_NODE_TYPE_KERNEL,
      CheckedLaunch(model, kernel.func, {kernel.gridDimX, kernel.gridDimY, kernel.gridDimZ},
                    {kernel.blockDimX, kernel.blockDimY, kernel.blockDimZ}, kernel.sharedMemBytes)};
}

GPUSIM_EXPORT CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute,
                                          CUfunction function) {
  return Enter(__func__, [&](Model&) {
    Require(function != nullptr, CUDA_ERROR_INVALID_HANDLE);
    Deref(value) = FunctionAttribute(attribute);
  });
}

GPUSIM_EXPORT CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute, int) {
  return Enter(__func__, [&](Model&) { Require(function != nullptr, CUDA_ERROR_INVALID_HANDLE); });
}

GPUSIM_EXPORT CUresult cuFuncSetCacheConfig(CUfunction function, CUfunc_cache) {
  return Enter(__func__, [&](Model&) { Require(function != nullptr, CUDA_ERROR_INVALID_HANDLE); });
}

GPUSIM_EXPORT CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, CUfunction function,
                                                                   int threads,
                                                                   size_t shared_bytes) {
  return Enter(__func__,
               [&](Model&) { Deref(blocks) = ResidentBlocks(function, threads, shared_bytes); });
}

GPUSIM_EXPORT CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y,
                                      unsigned grid_z, unsigned block_x, unsigned block_y,
                                      unsigned block_z, unsigned shared_bytes, CUstream stream,
                                      void**, void**) {
  return Enter(__func__, [&](Model& model) {
    Launch(model, function, {grid_x, grid_y, grid_z}, {block_x, block_y, block_z}, shared_bytes,
           stream);
  });
}

GPUSIM_EXPORT CUresult cuLaunchCooperativeKernel(CUfunction function, unsigned grid_x,
                                                 unsigned grid_y, unsigned grid_z, unsigned block_x,
                                                 unsigned block_y, unsigned block_z,
                                                 unsigned shared_bytes, CUstream stream, void**) {
  return Enter(__func__, [&](Model& model) {
    Launch(model, function, {grid_x, grid_y, grid_z}, {block_x, block_y, block_z}, shared_bytes,
           stream);
  });
}

GPUSIM_EXPORT CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void**,
                                        void**) {
  return Enter(__func__, [&](Model& model) {
    Require(config != nullptr);
    Launch(model, function, {config->gridDimX, config->gridDimY, config->gridDimZ},
           {config->blockDimX, config->blockDimY, config->blockDimZ}, config->sharedMemBytes,
           config->hStream);
  });
}

}  // namespace gpusim
