#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "simulator/model/objects.h"

namespace gpusim {

// Device code is never looked at, so a module only lends its functions an identity, and holds its
// variables.
struct Module {
  struct Variable {
    uint64_t size = 0;
    std::vector<std::byte> initial_bytes;  // Empty for zeros.
    uint64_t address = 0;                  // It gets memory when it is first asked for.
  };
  using Variables = std::map<std::string, Variable>;

  // From the symbol table of a cubin, which is an ELF file. Nothing for any other kind of image.
  static std::optional<Variables> ReadVariables(const void* image);

  Context* context;
  std::optional<Variables> variables;
  std::set<std::string> functions;
  CUmodule handle = nullptr;
};

// Code that belongs to no context, and becomes a module in each that asks.
struct Library {
  Module prototype;
  std::map<const Context*, std::weak_ptr<Module>> modules;
};

}  // namespace gpusim
