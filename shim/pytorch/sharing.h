#pragma once

#include "shim/pytorch/abi.h"

namespace gpumem::pytorch {

// Sending a tensor to another process. Receiving one needs no method: PyTorch opens the handle with
// cudaIpcOpenMemHandle. Release 2.4 also makes it that way, from getBaseAllocation's answer.
void AddSharingMethods(AllocatorMethods& methods);

// Frees the sent tensors that both processes have dropped, as the native allocator does before it
// grows. Returns whether there were any.
bool CollectSentTensors();

}  // namespace gpumem::pytorch
