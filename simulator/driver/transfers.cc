// Copies and memsets.

#include <vector>

#include "simulator/driver/card_limits.h"
#include "simulator/driver/entry.h"
#include "simulator/driver/nodes.h"

namespace gpusim {
namespace {

constexpr size_t kMostLayers = 1 << 16;

CUgraphNodeType NodeType(const Copy&) { return CU_GRAPH_NODE_TYPE_MEMCPY; }
CUgraphNodeType NodeType(const Fill&) { return CU_GRAPH_NODE_TYPE_MEMSET; }

template <typename Transfer>
void Async(Model& model, CUstream handle, const Transfer& transfer) {
  Stream& stream = model.contexts.GetStream(handle);
  const Completion completion = stream.capture ? Completion::kDeferred : Completion::kAsynchronous;
  model.captures.Issue(stream, NodeType(transfer), [&model, transfer, completion](Stream& target) {
    model.transfers.Issue(target, transfer, completion);
  });
}

bool SyncsMemops(Model& model, const Operand& operand) {
  const Region* region = model.space.Find(operand.address);
  return region != nullptr && region->syncs_memops;
}

template <typename Transfer>
void Sync(Model& model, const Transfer& transfer) {
  Stream& stream = model.contexts.GetStream(nullptr);
  model.captures.RequireNotCapturing(stream);
  model.captures.RequireUnsafeCallsAllowed();
  model.transfers.Issue(stream, transfer, Completion::kSynchronous);
  bool waits = (stream.context->flags & CU_CTX_SYNC_MEMOPS) != 0 || SyncsMemops(model, transfer.to);
  if constexpr (requires { transfer.from; }) waits |= SyncsMemops(model, transfer.from);
  if (waits) stream.clock.Finish();
}

Operand Host(const void* bytes, size_t pitch = 0) {
  return {reinterpret_cast<uint64_t>(bytes), Side::kHost, pitch};
}
Operand Device(CUdeviceptr address, size_t pitch = 0) { return {address, Side::kDevice, pitch}; }
Operand Either(CUdeviceptr address, size_t pitch = 0) { return {address, Side::kEither, pitch}; }

Operand Peer(Model& model, CUdeviceptr address, CUcontext context) {
  return {address, Side::kDevice, 0, model.contexts.Alive(context).device};
}

Operand Rectangle(CUmemorytype type, const void* host, CUdeviceptr device, size_t pitch, size_t x,
                  size_t y) {
  if (type == CU_MEMORYTYPE_ARRAY) RefuseUnmodelled("cuMemcpy2D with an array");
  Require(type >= CU_MEMORYTYPE_HOST && type <= CU_MEMORYTYPE_UNIFIED);
  Operand operand = type == CU_MEMORYTYPE_HOST ? Host(host, pitch) : Either(device, pitch);
  if (type == CU_MEMORYTYPE_DEVICE) operand.side = Side::kDevice;
  operand.address += y * pitch + x;
  return operand;
}

// The three-dimensional description has the same fields, and more.
template <typename Description>
Copy Copy2d(const Description* copy) {
  Require(copy != nullptr);
  const auto holds_rows = [&](size_t pitch, size_t x) {
    return copy->Height <= 1 ||
           (pitch <= kMaxPitch && x <= pitch && copy->WidthInBytes <= pitch - x);
  };
  Require(holds_rows(copy->srcPitch, copy->srcXInBytes) &&
          holds_rows(copy->dstPitch, copy->dstXInBytes));
  return {Rectangle(copy->dstMemoryType, copy->dstHost, copy->dstDevice, copy->dstPitch,
                    copy->dstXInBytes, copy->dstY),
          Rectangle(copy->srcMemoryType, copy->srcHost, copy->srcDevice, copy->srcPitch,
                    copy->srcXInBytes, copy->srcY),
          {copy->WidthInBytes, copy->Height}};
}

// One copy for each layer.
template <typename Description>
std::vector<Copy> Copy3d(Model& model, const Description* box) {
  Copy layer = Copy2d(box);
  if constexpr (requires { box->srcContext; }) {
    layer.to.device = model.contexts.Alive(box->dstContext).device;
    layer.from.device = model.contexts.Alive(box->srcContext).device;
  }
  Require(box->Depth <= 1 ||
          (box->srcY + box->Height <= box->srcHeight && box->dstY + box->Height <= box->dstHeight));
  Require(box->Depth <= kMostLayers);
  std::vector<Copy> layers(box->Depth, layer);
  for (size_t z = 0; z < layers.size(); ++z) {
    layers[z].to.address += (box->dstZ + z) * box->dstHeight * box->dstPitch;
    layers[z].from.address += (box->srcZ + z) * box->srcHeight * box->srcPitch;
  }
  return layers;
}

template <typename Element>
Fill Memset(CUdeviceptr to, Element value, size_t count, size_t pitch = 0, size_t height = 1) {
  Require(count <= SIZE_MAX / sizeof(Element));
  return {Device(to, pitch), {count * sizeof(Element), height}, value, sizeof(Element)};
}

template <typename Transfer>
Node Deferred(Model& model, const Transfer& transfer) {
  return {NodeType(transfer), [&model, transfer](Stream& target) {
            model.transfers.Issue(target, transfer, Completion::kDeferred);
          }};
}

}  // namespace

Node CopyNode(Model& model, const CUDA_MEMCPY3D& copy) {
  if (copy.Depth > 1 || copy.srcZ > 0 || copy.dstZ > 0) RefuseUnmodelled("a 3D copy in a graph");
  return Deferred(model, Copy2d(&copy));
}

Node MemsetNode(Model& model, const CUDA_MEMSET_NODE_PARAMS& memset) {
  const unsigned element = memset.elementSize;
  Require((element == 1 || element == 2 || element == 4) && memset.width <= SIZE_MAX / element);
  return Deferred(model, Fill{Device(memset.dst, memset.pitch),
                              {memset.width * element, memset.height},
                              memset.value,
                              element});
}

GPUSIM_EXPORT CUresult cuMemcpy(CUdeviceptr to, CUdeviceptr from, size_t size) {
  return Enter(__func__,
               [&](Model& model) { Sync(model, Copy{Either(to), Either(from), {size}}); });
}

GPUSIM_EXPORT CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t size,
                                     CUstream stream) {
  return Enter(__func__,
               [&](Model& model) { Async(model, stream, Copy{Either(to), Either(from), {size}}); });
}

GPUSIM_EXPORT CUresult cuMemcpyHtoD_v2(CUdeviceptr to, const void* from, size_t size) {
  return Enter(__func__, [&](Model& model) { Sync(model, Copy{Device(to), Host(from), {size}}); });
}

GPUSIM_EXPORT CUresult cuMemcpyHtoDAsync_v2(CUdeviceptr to, const void* from, size_t size,
                                            CUstream stream) {
  return Enter(__func__,
               [&](Model& model) { Async(model, stream, Copy{Device(to), Host(from), {size}}); });
}

GPUSIM_EXPORT CUresult cuMemcpyDtoH_v2(void* to, CUdeviceptr from, size_t size) {
  return Enter(__func__, [&](Model& model) { Sync(model, Copy{Host(to), Device(from), {size}}); });
}

GPUSIM_EXPORT CUresult cuMemcpyDtoHAsync_v2(void* to, CUdeviceptr from, size_t size,
                                            CUstream stream) {
  return Enter(__func__,
               [&](Model& model) { Async(model, stream, Copy{Host(to), Device(from), {size}}); });
}

GPUSIM_EXPORT CUresult cuMemcpyDtoD_v2(CUdeviceptr to, CUdeviceptr from, size_t size) {
  return Enter(__func__,
               [&](Model& model) { Sync(model, Copy{Device(to), Device(from), {size}}); });
}

GPUSIM_EXPORT CUresult cuMemcpyDtoDAsync_v2(CUdeviceptr to, CUdeviceptr from, size_t size,
                                            CUstream stream) {
  return Enter(__func__,
               [&](Model& model) { Async(model, stream, Copy{Device(to), Device(from), {size}}); });
}

GPUSIM_EXPORT CUresult cuMemcpyPeer(CUdeviceptr to, CUcontext to_context, CUdeviceptr from,
                                    CUcontext from_context, size_t size) {
  return Enter(__func__, [&](Model& model) {
    Sync(model, Copy{Peer(model, to, to_context), Peer(model, from, from_context), {size}});
  });
}

GPUSIM_EXPORT CUresult cuMemcpyPeerAsync(CUdeviceptr to, CUcontext to_context, CUdeviceptr from,
                                         CUcontext from_context, size_t size, CUstream stream) {
  return Enter(__func__, [&](Model& model) {
    Async(model, stream,
          Copy{Peer(model, to, to_context), Peer(model, from, from_context), {size}});
  });
}

GPUSIM_EXPORT CUresult cuMemcpy2D_v2(const CUDA_MEMCPY2D* copy) {
  return Enter(__func__, [&](Model& model) { Sync(model, Copy2d(copy)); });
}

GPUSIM_EXPORT CUresult cuMemcpy2DAsync_v2(const CUDA_MEMCPY2D* copy, CUstream stream) {
  return Enter(__func__, [&](Model& model) { Async(model, stream, Copy2d(copy)); });
}

GPUSIM_EXPORT CUresult cuMemcpy2DUnaligned_v2(const CUDA_MEMCPY2D* copy) {
  return Enter(__func__, [&](Model& model) { Sync(model, Copy2d(copy)); });
}

GPUSIM_EXPORT CUresult cuMemcpy3D_v2(const CUDA_MEMCPY3D* box) {
  return Enter(__func__, [&](Model& model) {
    for (const Copy& layer : Copy3d(model, box)) Sync(model, layer);
  });
}

GPUSIM_EXPORT CUresult cuMemcpy3DAsync_v2(const CUDA_MEMCPY3D* box, CUstream stream) {
  return Enter(__func__, [&](Model& model) {
    for (const Copy& layer : Copy3d(model, box)) Async(model, stream, layer);
  });
}

GPUSIM_EXPORT CUresult cuMemcpy3DPeer(const CUDA_MEMCPY3D_PEER* box) {
  return Enter(__func__, [&](Model& model) {
    for (const Copy& layer : Copy3d(model, box)) Sync(model, layer);
  });
}

GPUSIM_EXPORT CUresult cuMemcpy3DPeerAsync(const CUDA_MEMCPY3D_PEER* box, CUstream stream) {
  return Enter(__func__, [&](Model& model) {
    for (const Copy& layer : Copy3d(model, box)) Async(model, stream, layer);
  });
}

GPUSIM_EXPORT CUresult cuMemsetD8_v2(CUdeviceptr to, unsigned char value, size_t count) {
  return Enter(__func__, [&](Model& model) { Sync(model, Memset(to, value, count)); });
}

GPUSIM_EXPORT CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t count,
                                       CUstream stream) {
  return Enter(__func__, [&](Model& model) { Async(model, stream, Memset(to, value, count)); });
}

GPUSIM_EXPORT CUresult cuMemsetD16_v2(CUdeviceptr to, unsigned short value, size_t count) {
  return Enter(__func__, [&](Model& model) { Sync(model, Memset(to, value, count)); });
}

GPUSIM_EXPORT CUresult cuMemsetD16Async(CUdeviceptr to, unsigned short value, size_t count,
                                        CUstream stream) {
  return Enter(__func__, [&](Model& model) { Async(model, stream, Memset(to, value, count)); });
}

GPUSIM_EXPORT CUresult cuMemsetD32_v2(CUdeviceptr to, unsigned value, size_t count) {
  return Enter(__func__, [&](Model& model) { Sync(model, Memset(to, value, count)); });
}

GPUSIM_EXPORT CUresult cuMemsetD32Async(CUdeviceptr to, unsigned value, size_t count,
                                        CUstream stream) {
  return Enter(__func__, [&](Model& model) { Async(model, stream, Memset(to, value, count)); });
}

GPUSIM_EXPORT CUresult cuMemsetD2D8_v2(CUdeviceptr to, size_t pitch, unsigned char value,
                                       size_t width, size_t height) {
  return Enter(__func__,
               [&](Model& model) { Sync(model, Memset(to, value, width, pitch, height)); });
}

GPUSIM_EXPORT CUresult cuMemsetD2D8Async(CUdeviceptr to, size_t pitch, unsigned char value,
                                         size_t width, size_t height, CUstream stream) {
  return Enter(__func__, [&](Model& model) {
    Async(model, stream, Memset(to, value, width, pitch, height));
  });
}

}  // namespace gpusim
