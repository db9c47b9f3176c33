// Modules and libraries, and the functions and variables in them.

#include <array>
#include <cstdio>
#include <string>

#include "simulator/driver/entry.h"

namespace gpusim {
namespace {

std::shared_ptr<Module> Add(Model& model, Context& context,
                            std::optional<Module::Variables> variables) {
  auto module = std::make_shared<Module>(Module{&context, std::move(variables)});
  module->handle = model.modules.Add(module);
  return module;
}

void Load(Model& model, CUmodule* module, const void* image) {
  Require(module != nullptr && image != nullptr);
  *module = Add(model, Contexts::Current(), Module::ReadVariables(image))->handle;
}

void Load(Model& model, CUlibrary* library, const void* image) {
  Require(library != nullptr && image != nullptr);
  *library = model.libraries.Add(
      std::make_shared<Library>(Library{{nullptr, Module::ReadVariables(image)}}));
}

void Unload(Model& model, CUmodule handle) {
  const std::shared_ptr<Module> module = model.modules.Remove(handle);
  if (!module->variables) return;
  for (const auto& [name, variable] : *module->variables) {
    if (variable.address != 0) model.allocations.WaitAndFree(variable.address);
  }
}

void* Identity(Module& module, const char* function) {
  Require(function != nullptr);
  return const_cast<std::string*>(&*module.functions.emplace(function).first);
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
  return Enter(__func__, [&](Model& model) { Unload(model, handle); });
}

GPUSIM_EXPORT CUresult cuModuleGetFunction(CUfunction* function, CUmodule module,
                                           const char* name) {
  return Enter(__func__, [&](Model& model) {
    Deref(function) = static_cast<CUfunction>(Identity(*model.modules.Get(module), name));
  });
}

GPUSIM_EXPORT CUresult cuLibraryLoadData(CUlibrary* library, const void* image, CUjit_option*,
                                         void**, unsigned, CUlibraryOption*, void**, unsigned) {
  return Enter(__func__, [&](Model& model) { Load(model, library, image); });
}

GPUSIM_EXPORT CUresult cuLibraryLoadFromFile(CUlibrary* library, const char* path, CUjit_option*,
                                             void**, unsigned, CUlibraryOption*, void**, unsigned) {
  return Enter(__func__, [&](Model& model) {
    Require(path != nullptr);
    Load(model, library, ReadFile(path).c_str());
  });
}

GPUSIM_EXPORT CUresult cuLibraryUnload(CUlibrary handle) {
  return Enter(__func__, [&](Model& model) {
    const std::shared_ptr<Library> library = model.libraries.Remove(handle);
    for (const auto& [context, module] : library->modules) {
      if (const auto alive = module.lock()) Unload(model, alive->handle);
    }
  });
}

GPUSIM_EXPORT CUresult cuLibraryGetModule(CUmodule* handle, CUlibrary from) {
  return Enter(__func__, [&](Model& model) {
    Library& library = *model.libraries.Get(from);
    Context& context = Contexts::Current();
    std::weak_ptr<Module>& module = library.modules[&context];
    if (module.expired()) module = Add(model, context, library.prototype.variables);
    Deref(handle) = module.lock()->handle;
  });
}

GPUSIM_EXPORT CUresult cuLibraryGetKernel(CUkernel* kernel, CUlibrary library, const char* name) {
  return Enter(__func__, [&](Model& model) {
    Deref(kernel) = static_cast<CUkernel>(Identity(model.libraries.Get(library)->prototype, name));
  });
}

GPUSIM_EXPORT CUresult cuKernelGetFunction(CUfunction* function, CUkernel kernel) {
  return Enter(__func__, [&](Model&) {
    Contexts::Current();
    Require(kernel != nullptr, CUDA_ERROR_INVALID_HANDLE);
    Deref(function) = reinterpret_cast<CUfunction>(kernel);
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
