// Context management: ordinary, primary and green contexts, and peer access.

#include <algorithm>

#include "simulator/driver/card_limits.h"
#include "simulator/driver/entry.h"

// The first ABIs of these are exported too, and NVIDIA's runtime still uses some of them.
#undef cuCtxDestroy
#undef cuDevicePrimaryCtxRelease
#undef cuDevicePrimaryCtxReset

namespace gpusim {
namespace {

void Create(Model& model, CUcontext* handle, unsigned flags, CUdevice device) {
  Require(handle != nullptr && (flags & ~CU_CTX_FLAGS_MASK) == 0);
  *handle = model.contexts.Create(device, flags).handle;
  model.contexts.Push(*handle);
}

// Mapped and stream-ordered memory belongs to no context, and survives this.
void TearDown(Model& model, Context& context) {
  if (!context.is_alive()) return;
  context.all_work.Finish();
  model.captures.Abandon(context);
  model.legacy_ipc.CloseAllOf(context);
  model.allocations.FreeAllOf(context);
  model.modules.RemoveIf([&](const Module& module) { return module.context == &context; });
  model.contexts.Deactivate(context);
}

void Destroy(Model& model, CUcontext handle) {
  Require(handle != nullptr);
  Context& context = model.contexts.Alive(handle);
  Require(!context.is_primary && context.green == nullptr, CUDA_ERROR_INVALID_CONTEXT);
  TearDown(model, context);
  if (Contexts::Top() == &context) Contexts::Pop();
}

Context& RetainPrimary(Model& model, CUdevice device) {
  Context& context = model.contexts.Primary(device);
  model.contexts.Activate(context);
  ++context.retains;
  return context;
}

void ReleasePrimary(Model& model, CUdevice device) {
  Context& context = model.contexts.Primary(device);
  Require(context.retains > 0, CUDA_ERROR_INVALID_CONTEXT);
  if (--context.retains == 0) TearDown(model, context);
}

void Synchronize(Model& model, const Context& context) {
  model.captures.RequireNotCapturing(context);
  context.all_work.Finish();
  model.pools.ReleaseExcess();
}

}  // namespace

GPUSIM_EXPORT CUresult cuDevicePrimaryCtxRetain(CUcontext* handle, CUdevice device) {
  return Enter(__func__, [&](Model& model) {
    Require(handle != nullptr);
    *handle = RetainPrimary(model, device).handle;
  });
}

GPUSIM_EXPORT CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
  return Enter(__func__, [&](Model& model) { ReleasePrimary(model, device); });
}

GPUSIM_EXPORT CUresult cuDevicePrimaryCtxRelease_v2(CUdevice device) {
  return Enter(__func__, [&](Model& model) { ReleasePrimary(model, device); });
}

GPUSIM_EXPORT CUresult cuDevicePrimaryCtxReset(CUdevice device) {
  return Enter(__func__, [&](Model& model) { TearDown(model, model.contexts.Primary(device)); });
}

GPUSIM_EXPORT CUresult cuDevicePrimaryCtxReset_v2(CUdevice device) {
  return Enter(__func__, [&](Model& model) { TearDown(model, model.contexts.Primary(device)); });
}

GPUSIM_EXPORT CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* active) {
  return Enter(__func__, [&](Model& model) {
    const Context& context = model.contexts.Primary(device);
    Deref(flags) = context.flags;
    Deref(active) = static_cast<int>(context.is_alive());
  });
}

GPUSIM_EXPORT CUresult cuDevicePrimaryCtxSetFlags_v2(CUdevice device, unsigned flags) {
  return Enter(__func__, [&](Model& model) {
    Require((flags & ~CU_CTX_FLAGS_MASK) == 0);
    model.contexts.Primary(device).flags = flags;
  });
}

GPUSIM_EXPORT CUresult cuCtxCreate_v2(CUcontext* handle, unsigned flags, CUdevice device) {
  return Enter(__func__, [&](Model& model) { Create(model, handle, flags, device); });
}

GPUSIM_EXPORT CUresult cuCtxCreate_v3(CUcontext* handle, CUexecAffinityParam*, int affinities,
                                      unsigned flags, CUdevice device) {
  return Enter(__func__, [&](Model& model) {
    Require(affinities == 0, CUDA_ERROR_UNSUPPORTED_EXEC_AFFINITY);
    Create(model, handle, flags, device);
  });
}

GPUSIM_EXPORT CUresult cuCtxCreate_v4(CUcontext* handle, CUctxCreateParams* parameters,
                                      unsigned flags, CUdevice device) {
  return Enter(__func__, [&](Model& model) {
    if (parameters != nullptr) {
      Require(parameters->numExecAffinityParams == 0, CUDA_ERROR_UNSUPPORTED_EXEC_AFFINITY);
      Require(parameters->cigParams == nullptr, CUDA_ERROR_NOT_SUPPORTED);
    }
    Create(model, handle, flags, device);
  });
}

GPUSIM_EXPORT CUresult cuCtxDestroy(CUcontext handle) {
  return Enter(__func__, [&](Model& model) { Destroy(model, handle); });
}

GPUSIM_EXPORT CUresult cuCtxDestroy_v2(CUcontext handle) {
  return Enter(__func__, [&](Model& model) { Destroy(model, handle); });
}

GPUSIM_EXPORT CUresult cuCtxAttach(CUcontext* handle, unsigned flags) {
  return Enter(__func__, [&](Model&) {
    Context& context = Contexts::Current();
    Require(handle != nullptr && flags == 0);
    ++context.retains;
    *handle = context.handle;
  });
}

GPUSIM_EXPORT CUresult cuCtxDetach(CUcontext handle) {
  return Enter(__func__, [&](Model& model) {
    Context& context = Contexts::Current();
    Require(context.handle == handle, CUDA_ERROR_INVALID_CONTEXT);
    if (context.is_primary) {
      ReleasePrimary(model, context.device);
    } else if (context.retains > 0) {
      --context.retains;
    } else {
      Destroy(model, handle);
    }
  });
}

// Kernels are skipped, so which multiprocessors a green context has makes no difference.
GPUSIM_EXPORT CUresult cuDeviceGetDevResource(CUdevice device, CUdevResource* resource,
                                              CUdevResourceType type) {
  return Enter(__func__, [&](Model& model) {
    model.devices.Checked(device);
    if (type != CU_DEV_RESOURCE_TYPE_SM) RefuseUnmodelled("a resource other than multiprocessors");
    Deref(resource) = {.type = type};
    resource->sm.smCount = kMultiprocessors;
  });
}

GPUSIM_EXPORT CUresult cuDevResourceGenerateDesc(CUdevResourceDesc* description,
                                                 CUdevResource* resources, unsigned count) {
  return Enter(__func__, [&](Model&) {
    Require(resources != nullptr && count > 0);
    Deref(description) = reinterpret_cast<CUdevResourceDesc>(resources);
  });
}

GPUSIM_EXPORT CUresult cuGreenCtxCreate(CUgreenCtx* green, CUdevResourceDesc description,
                                        CUdevice device, unsigned flags) {
  return Enter(__func__, [&](Model& model) {
    Require(green != nullptr && description != nullptr && flags == CU_GREEN_CTX_DEFAULT_STREAM);
    *green = model.contexts.CreateGreen(RetainPrimary(model, device)).green;
  });
}

GPUSIM_EXPORT CUresult cuCtxFromGreenCtx(CUcontext* handle, CUgreenCtx green) {
  return Enter(__func__, [&](Model& model) {
    Deref(handle) = model.contexts.greens().Get(green, CUDA_ERROR_INVALID_CONTEXT)->handle;
  });
}

GPUSIM_EXPORT CUresult cuGreenCtxStreamCreate(CUstream* stream, CUgreenCtx green, unsigned flags,
                                              int priority) {
  return Enter(__func__, [&](Model& model) {
    Context& context = *model.contexts.greens().Get(green, CUDA_ERROR_INVALID_CONTEXT);
    Require(stream != nullptr && flags == CU_STREAM_NON_BLOCKING);
    *stream = model.contexts.CreateStream(context, flags,
                                          std::clamp(priority, kGreatestStreamPriority, 0));
  });
}

GPUSIM_EXPORT CUresult cuGreenCtxDestroy(CUgreenCtx green) {
  return Enter(__func__, [&](Model& model) {
    Context& context = *model.contexts.greens().Remove(green, CUDA_ERROR_INVALID_CONTEXT);
    TearDown(model, context);
    ReleasePrimary(model, context.device);
  });
}

GPUSIM_EXPORT CUresult cuCtxGetCurrent(CUcontext* handle) {
  return Enter(__func__, [&](Model&) {
    Deref(handle) = Contexts::Top() == nullptr ? nullptr : Contexts::Top()->handle;
  });
}

GPUSIM_EXPORT CUresult cuCtxSetCurrent(CUcontext handle) {
  return Enter(__func__, [&](Model& model) { model.contexts.SetCurrent(handle); });
}

GPUSIM_EXPORT CUresult cuCtxPushCurrent_v2(CUcontext handle) {
  return Enter(__func__, [&](Model& model) {
    Require(handle != nullptr);
    model.contexts.Push(handle);
  });
}

GPUSIM_EXPORT CUresult cuCtxPopCurrent_v2(CUcontext* handle) {
  return Enter(__func__, [&](Model&) {
    const Context* context = Contexts::Pop();
    Require(context != nullptr, CUDA_ERROR_INVALID_CONTEXT);
    StoreOptional(handle, context->handle);
  });
}

GPUSIM_EXPORT CUresult cuCtxGetDevice(CUdevice* device) {
  return Enter(__func__, [&](Model&) { Deref(device) = Contexts::Current().device; });
}

GPUSIM_EXPORT CUresult cuCtxGetDevice_v2(CUdevice* device, CUcontext handle) {
  return Enter(__func__,
               [&](Model& model) { Deref(device) = model.contexts.AliveOrCurrent(handle).device; });
}

GPUSIM_EXPORT CUresult cuCtxGetFlags(unsigned* flags) {
  return Enter(__func__, [&](Model&) { Deref(flags) = Contexts::Current().flags; });
}

GPUSIM_EXPORT CUresult cuCtxSetFlags(unsigned flags) {
  return Enter(__func__, [&](Model&) {
    Context& context = Contexts::Current();
    Require((flags & ~CU_CTX_FLAGS_MASK) == 0);
    context.flags = flags;
  });
}

GPUSIM_EXPORT CUresult cuCtxGetId(CUcontext handle, unsigned long long* id) {
  return Enter(__func__,
               [&](Model& model) { Deref(id) = model.contexts.AliveOrCurrent(handle).id; });
}

GPUSIM_EXPORT CUresult cuCtxGetStreamPriorityRange(int* least, int* greatest) {
  return Enter(__func__, [&](Model&) {
    Contexts::Current();
    StoreOptional(least, 0);
    StoreOptional(greatest, kGreatestStreamPriority);
  });
}

// The limits size device-side stacks and heaps, which skipped kernels never use.
GPUSIM_EXPORT CUresult cuCtxSetLimit(CUlimit limit, size_t) {
  return Enter(__func__, [&](Model&) {
    Contexts::Current();
    Require(limit < CU_LIMIT_MAX, CUDA_ERROR_UNSUPPORTED_LIMIT);
  });
}

GPUSIM_EXPORT CUresult cuCtxSynchronize() {
  return Enter(__func__, [&](Model& model) { Synchronize(model, Contexts::Current()); });
}

GPUSIM_EXPORT CUresult cuCtxSynchronize_v2(CUcontext handle) {
  return Enter(__func__,
               [&](Model& model) { Synchronize(model, model.contexts.AliveOrCurrent(handle)); });
}

GPUSIM_EXPORT CUresult cuCtxRecordEvent(CUcontext handle, CUevent event_handle) {
  return Enter(__func__, [&](Model& model) {
    const Context& context = model.contexts.Alive(handle);
    Event& event = *model.contexts.events().Get(event_handle);
    Require(event.context == &context, CUDA_ERROR_INVALID_HANDLE);
    model.captures.RequireNotCapturing(context);
    RecordEvent(event, context.all_work);
  });
}

GPUSIM_EXPORT CUresult cuCtxEnablePeerAccess(CUcontext peer, unsigned flags) {
  return Enter(__func__, [&](Model& model) {
    Require(flags == 0);
    Contexts::EnablePeerAccess(Contexts::Current(), model.contexts.Alive(peer));
  });
}

GPUSIM_EXPORT CUresult cuCtxDisablePeerAccess(CUcontext peer) {
  return Enter(__func__, [&](Model& model) {
    Contexts::DisablePeerAccess(Contexts::Current(), model.contexts.Alive(peer));
  });
}

}  // namespace gpusim
