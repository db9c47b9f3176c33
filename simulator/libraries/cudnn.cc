// cuDNN, as far as convolutions (through the graph API) and batch normalization. Every graph has
// one engine, which needs no workspace and is one skipped launch. GPUSIM_CUDNN_WORKSPACE_MIB puts
// another before it, which needs that much.

#include <cudnn.h>

#include <algorithm>
#include <cstdint>
#include <new>

#include "simulator/client/primary_contexts.h"
#include "simulator/common/exports.h"
#include "simulator/common/text.h"

// NOLINTBEGIN(readability-identifier-naming): the header names them.
struct cudnnContext {
  cudaStream_t stream = nullptr;
};
struct cudnnTensorStruct {};
// NOLINTEND(readability-identifier-naming)

namespace gpusim {
namespace {

// Of an engine, its configuration or its plan. The others have nothing to hold.
struct BackendDescriptor {
  int64_t engine = 0;
};

int64_t WorkspaceOf(int64_t engine) {
  const int64_t mib = ParseInt(Environment("GPUSIM_CUDNN_WORKSPACE_MIB")).value_or(0);
  return engine == 0 ? std::max<int64_t>(mib, 0) << 20 : 0;
}

int64_t EngineCount() { return WorkspaceOf(0) > 0 ? 2 : 1; }

template <typename Object, typename Handle>
cudnnStatus_t Create(Handle* handle) {
  if (handle == nullptr) return CUDNN_STATUS_BAD_PARAM;
  *handle = new (std::nothrow) Object();
  return *handle == nullptr ? CUDNN_STATUS_INTERNAL_ERROR_HOST_ALLOCATION_FAILED
                            : CUDNN_STATUS_SUCCESS;
}

template <typename Object>
cudnnStatus_t Destroy(Object* object) {
  delete object;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t Ignore(const void* descriptor) {
  return descriptor == nullptr ? CUDNN_STATUS_BAD_PARAM : CUDNN_STATUS_SUCCESS;
}

template <typename Value>
cudnnStatus_t Store(Value* destination, std::type_identity_t<Value> value) {
  if (destination == nullptr) return CUDNN_STATUS_BAD_PARAM;
  *destination = value;
  return CUDNN_STATUS_SUCCESS;
}

}  // namespace

int FailUnmodelled(const char* function) {
  AnnounceUnmodelled(function);
  return CUDNN_STATUS_NOT_SUPPORTED;
}

int SkipRoutine(const char*, void* handle) {
  if (handle == nullptr) return CUDNN_STATUS_BAD_PARAM;
  return LaunchPlaceholder(static_cast<cudnnHandle_t>(handle)->stream) == CUDA_SUCCESS
             ? CUDNN_STATUS_SUCCESS
             : CUDNN_STATUS_EXECUTION_FAILED;
}

GPUSIM_EXPORT size_t cudnnGetVersion() { return CUDNN_VERSION; }
GPUSIM_EXPORT size_t cudnnGetCudartVersion() { return CUDA_VERSION; }

// Its parts are one library here, so their versions agree.
GPUSIM_EXPORT cudnnStatus_t cudnnGraphVersionCheck() { return CUDNN_STATUS_SUCCESS; }
GPUSIM_EXPORT cudnnStatus_t cudnnOpsVersionCheck() { return CUDNN_STATUS_SUCCESS; }
GPUSIM_EXPORT cudnnStatus_t cudnnCnnVersionCheck() { return CUDNN_STATUS_SUCCESS; }
GPUSIM_EXPORT cudnnStatus_t cudnnAdvVersionCheck() { return CUDNN_STATUS_SUCCESS; }

GPUSIM_EXPORT cudnnStatus_t cudnnGetProperty(libraryPropertyType type, int* value) {
  switch (type) {
    case MAJOR_VERSION:
      return Store(value, CUDNN_MAJOR);
    case MINOR_VERSION:
      return Store(value, CUDNN_MINOR);
    case PATCH_LEVEL:
      return Store(value, CUDNN_PATCHLEVEL);
  }
  return CUDNN_STATUS_BAD_PARAM;
}

GPUSIM_EXPORT const char* cudnnGetErrorString(cudnnStatus_t status) {
  switch (status) {
    case CUDNN_STATUS_SUCCESS:
      return "CUDNN_STATUS_SUCCESS";
    case CUDNN_STATUS_NOT_INITIALIZED:
      return "CUDNN_STATUS_NOT_INITIALIZED";
    case CUDNN_STATUS_BAD_PARAM:
      return "CUDNN_STATUS_BAD_PARAM";
    case CUDNN_STATUS_NOT_SUPPORTED:
      return "CUDNN_STATUS_NOT_SUPPORTED";
    case CUDNN_STATUS_EXECUTION_FAILED:
      return "CUDNN_STATUS_EXECUTION_FAILED";
    default:
      return "CUDNN_STATUS_INTERNAL_ERROR";
  }
}

// Causes go to standard error as they arise, so there is never anything to add.
GPUSIM_EXPORT void cudnnGetLastErrorString(char* message, size_t capacity) {
  if (message != nullptr && capacity > 0) CopyText("", message, capacity);
}

GPUSIM_EXPORT cudnnStatus_t cudnnCreate(cudnnHandle_t* handle) {
  return EnsureContext() == CUDA_SUCCESS ? Create<cudnnContext>(handle)
                                         : CUDNN_STATUS_NOT_INITIALIZED;
}

GPUSIM_EXPORT cudnnStatus_t cudnnDestroy(cudnnHandle_t handle) { return Destroy(handle); }

GPUSIM_EXPORT cudnnStatus_t cudnnSetStream(cudnnHandle_t handle, cudaStream_t stream) {
  return handle == nullptr ? CUDNN_STATUS_BAD_PARAM : Store(&handle->stream, stream);
}

GPUSIM_EXPORT cudnnStatus_t cudnnGetStream(cudnnHandle_t handle, cudaStream_t* stream) {
  return handle == nullptr ? CUDNN_STATUS_BAD_PARAM : Store(stream, handle->stream);
}

GPUSIM_EXPORT cudnnStatus_t cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t,
                                                         cudnnBackendDescriptor_t* descriptor) {
  return Create<BackendDescriptor>(descriptor);
}

GPUSIM_EXPORT cudnnStatus_t cudnnBackendDestroyDescriptor(cudnnBackendDescriptor_t descriptor) {
  return Destroy(static_cast<BackendDescriptor*>(descriptor));
}

GPUSIM_EXPORT cudnnStatus_t cudnnBackendSetAttribute(cudnnBackendDescriptor_t descriptor,
                                                     cudnnBackendAttributeName_t name,
                                                     cudnnBackendAttributeType_t, int64_t count,
                                                     const void* values) {
  if (descriptor == nullptr || count < 1 || values == nullptr) return Ignore(descriptor);
  int64_t& engine = static_cast<BackendDescriptor*>(descriptor)->engine;
  if (name == CUDNN_ATTR_ENGINE_GLOBAL_INDEX) {
    engine = *static_cast<const int64_t*>(values);
  } else if (name == CUDNN_ATTR_ENGINECFG_ENGINE ||
             name == CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG) {
    engine = (*static_cast<BackendDescriptor* const*>(values))->engine;
  }
  return CUDNN_STATUS_SUCCESS;
}

GPUSIM_EXPORT cudnnStatus_t cudnnBackendFinalize(cudnnBackendDescriptor_t descriptor) {
  return Ignore(descriptor);
}

GPUSIM_EXPORT cudnnStatus_t cudnnBackendGetAttribute(cudnnBackendDescriptor_t descriptor,
                                                     cudnnBackendAttributeName_t name,
                                                     cudnnBackendAttributeType_t, int64_t capacity,
                                                     int64_t* count, void* values) {
  if (descriptor == nullptr) return CUDNN_STATUS_BAD_PARAM;
  const auto answer = [&](int64_t elements) {
    if (count != nullptr) *count = elements;
    return CUDNN_STATUS_SUCCESS;
  };
  const auto answer_number = [&](int64_t number) {
    if (capacity > 0 && values != nullptr) *static_cast<int64_t*>(values) = number;
    return answer(1);
  };
  // The caller has made the descriptors that are to be filled.
  const auto answer_engines = [&](int64_t first, int64_t engines) {
    if (capacity <= 0 || values == nullptr) return answer(engines);
    for (int64_t i = 0; i < std::min(engines, capacity); ++i) {
      static_cast<BackendDescriptor**>(values)[i]->engine = first + i;
    }
    return answer(std::min(engines, capacity));
  };
  const int64_t engine = static_cast<BackendDescriptor*>(descriptor)->engine;
  switch (name) {
    case CUDNN_ATTR_ENGINEHEUR_RESULTS:
      return answer_engines(0, EngineCount());
    case CUDNN_ATTR_ENGINECFG_ENGINE:
    case CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG:
      return answer_engines(engine, 1);
    case CUDNN_ATTR_ENGINECFG_KNOB_CHOICES:
    case CUDNN_ATTR_ENGINE_KNOB_INFO:
    case CUDNN_ATTR_ENGINE_NUMERICAL_NOTE:
    case CUDNN_ATTR_ENGINE_BEHAVIOR_NOTE:
      return answer(0);
    case CUDNN_ATTR_OPERATIONGRAPH_ENGINE_GLOBAL_COUNT:
      return answer_number(EngineCount());
    case CUDNN_ATTR_ENGINE_GLOBAL_INDEX:
      return answer_number(engine);
    case CUDNN_ATTR_ENGINECFG_WORKSPACE_SIZE:
    case CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE:
      return answer_number(WorkspaceOf(engine));
    case CUDNN_ATTR_ENGINECFG_SHARED_MEMORY_USED:
      if (capacity > 0 && values != nullptr) *static_cast<int32_t*>(values) = 0;
      return answer(1);
    default:
      return static_cast<cudnnStatus_t>(
          FailUnmodelled("this attribute of cudnnBackendGetAttribute"));
  }
}

GPUSIM_EXPORT cudnnStatus_t cudnnCreateTensorDescriptor(cudnnTensorDescriptor_t* tensor) {
  return Create<cudnnTensorStruct>(tensor);
}

GPUSIM_EXPORT cudnnStatus_t cudnnDestroyTensorDescriptor(cudnnTensorDescriptor_t tensor) {
  return Destroy(tensor);
}

GPUSIM_EXPORT cudnnStatus_t cudnnSetTensorNdDescriptor(cudnnTensorDescriptor_t tensor,
                                                       cudnnDataType_t, int, const int*,
                                                       const int*) {
  return Ignore(tensor);
}

GPUSIM_EXPORT cudnnStatus_t cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize(
    cudnnHandle_t, cudnnBatchNormMode_t, cudnnBatchNormOps_t, cudnnTensorDescriptor_t,
    cudnnTensorDescriptor_t, cudnnTensorDescriptor_t, cudnnTensorDescriptor_t,
    cudnnActivationDescriptor_t, size_t* bytes) {
  return Store(bytes, 0);
}

GPUSIM_EXPORT cudnnStatus_t cudnnGetBatchNormalizationBackwardExWorkspaceSize(
    cudnnHandle_t, cudnnBatchNormMode_t, cudnnBatchNormOps_t, cudnnTensorDescriptor_t,
    cudnnTensorDescriptor_t, cudnnTensorDescriptor_t, cudnnTensorDescriptor_t,
    cudnnTensorDescriptor_t, cudnnTensorDescriptor_t, cudnnActivationDescriptor_t, size_t* bytes) {
  return Store(bytes, 0);
}

GPUSIM_EXPORT cudnnStatus_t cudnnGetBatchNormalizationTrainingExReserveSpaceSize(
    cudnnHandle_t, cudnnBatchNormMode_t, cudnnBatchNormOps_t, cudnnActivationDescriptor_t,
    cudnnTensorDescriptor_t, size_t* bytes) {
  return Store(bytes, 0);
}

}  // namespace gpusim
