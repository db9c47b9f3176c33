// Modules, and the functions and variables in them.

#include <array>
#include <cstdio>
#include <string>

#include "simulator/driver/entry.h"

namespace gpusim {
namespace {

void Load(Model& model, CUmodule* module, const void* image) {
  Require(module != nullptr && image != nullptr);
  *module = model.modules.Add(
      std::make_shared<Module>(Module{&Contexts::Current(), Module::ReadVariables(image)}));
}

std::string ReadFile(const char* path) {
  std::FILE* file = std::fopen(path, "rbe");
  Require(file != nullptr, CUDA_ERROR_FILE_NOT_FOUND);
  std::string contents;
  std::array<char, 1 << 14> chunk{};
  while (std::feof(file) == 0 && std::ferror(file) == 0) {
    contents.append(chunk.data(), std::fread(chunk.data(), 1, chunk.size(), file));
  }
  std::fclose(file);
  return contents;
}

const Module::Variable& Materialize(Model& model, Module& module, const char* name) {
  if (!module.variables) RefuseUnmodelled("cuModuleGetGlobal for an image that is not a cubin");
  const auto found = module.variables->find(name);
  Require(found != module.variables->end(), CUDA_ERROR_NOT_FOUND);
  Module::Variable& variable = found->second;
  if (variable.address == 0) {
    variable.address = model.allocations.Allocate(*module.context, variable.size);
    if (const std::vector<std::byte> bytes = std::move(variable.initial_bytes); !bytes.empty()) {
      model.space.Find(variable.address)->memory->Write(0, bytes.data(), bytes.size());
    }
  }
  return variable;
}

}  // namespace

GPUSIM_EXPORT CUresult cuModuleLoad(CUmodule* module, const char* path) {
  return Enter(__func__, [&](Model& model) {
    Require(path != nullptr);
    Load(model, module, ReadFile(path).c_str());
  });
}

GPUSIM_EXPORT CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  return Enter(__func__, [&](Model& model) { Load(model, module, image); });
}

GPUSIM_EXPORT CUresult cuModuleLoadDataEx(CUmodule* module, const void* image, unsigned,
                                          CUjit_option*, void**) {
  return Enter(__func__, [&](Model& model) { Load(model, module, image); });
}

GPUSIM_EXPORT CUresult cuModuleLoadFatBinary(CUmodule* module, const void* image) {
  return Enter(__func__, [&](Model& model) { Load(model, module, image); });
}

GPUSIM_EXPORT CUresult cuModuleUnload(CUmodule handle) {
  return Enter(__func__, [&](Model& model) {
    const std::shared_ptr<Module> module = model.modules.Remove(handle);
    if (!module->variables) return;
    for (const auto& [name, variable] : *module->variables) {
      if (variable.address != 0) model.allocations.WaitAndFree(variable.address);
    }
  });
}

GPUSIM_EXPORT CUresult cuModuleGetFunction(CUfunction* function, CUmodule module,
                                           const char* name) {
  return Enter(__func__, [&](Model& model) {
    Require(name != nullptr);
    const std::string& identity = *model.modules.Get(module)->functions.emplace(name).first;
    Deref(function) = reinterpret_cast<CUfunction>(const_cast<std::string*>(&identity));
  });
}

GPUSIM_EXPORT CUresult cuModuleGetGlobal_v2(CUdeviceptr* address, size_t* size, CUmodule module,
                                            const char* name) {
  return Enter(__func__, [&](Model& model) {
    Require(name != nullptr && (address != nullptr || size != nullptr));
    const Module::Variable& variable = Materialize(model, *model.modules.Get(module), name);
    StoreOptional(address, variable.address);
    StoreOptional(size, variable.size);
  });
}

}  // namespace gpusim
