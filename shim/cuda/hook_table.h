// The hooks as data, for the code that looks them up by name.

#pragma once

#include <array>

#include "shim/cuda/hooks.h"

namespace gpumem::hooks {

enum class DefaultStream { kNone, kLegacy, kPerThread };

struct Hook {
  const char* symbol;
  const char* name;
  int version;
  DefaultStream stream;
  void* (*address)();  // A cast is not a constant, and the table must need no constructor.
};

template <auto kFunction>
void* AddressOf() {
  return reinterpret_cast<void*>(kFunction);
}

#define GPUMEM_DESCRIBE(function, symbol, name, version, stream, parameters) \
  Hook{symbol, name, version, DefaultStream::stream, AddressOf<function>},
inline constexpr std::array kHooks = {GPUMEM_CUDA_HOOKS(GPUMEM_DESCRIBE)};
#undef GPUMEM_DESCRIBE

}  // namespace gpumem::hooks
