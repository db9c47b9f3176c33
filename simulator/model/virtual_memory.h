// The virtual memory management calls, with their rules and their modelled costs.

#pragma once

#include <cuda.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <unordered_map>
#include <vector>

#include "simulator/model/address_space.h"
#include "simulator/model/devices.h"

namespace gpusim {

// Refuses an empty list, and anything but a known location with known flags.
std::span<const CUmemAccessDesc> CheckedAccessList(const Devices& devices,
                                                   const CUmemAccessDesc* list, size_t count);
int DeviceAt(const Devices& devices, const CUmemLocation& location);
bool IsHost(const CUmemLocation& location);
// Where pinned memory that may be exported as `types` is to lie: a device, or nothing for the host,
// which has one NUMA node.
std::optional<int> PlaceOfPinned(const Devices& devices, const CUmemLocation& location,
                                 CUmemAllocationHandleType types);

class VirtualMemory {
 public:
  using Handle = CUmemGenericAllocationHandle;

  VirtualMemory(const Devices& devices, AddressSpace& space) : devices_(devices), space_(space) {}

  uint64_t Reserve(uint64_t size, uint64_t alignment, uint64_t hint);
  void FreeAddresses(uint64_t base, uint64_t size);

  // Refuses what cuMemCreate would, and gives the device, if it is for one.
  std::optional<int> CheckProperties(const CUmemAllocationProp& properties) const;
  Handle Create(uint64_t size, const CUmemAllocationProp& properties);
  Handle Retain(uint64_t address);
  void Release(Handle handle);
  const CUmemAllocationProp& Properties(Handle handle) const;
  const CUmemAllocationProp& PropertiesAt(uint64_t address) {
    return mapped_.at(MappingAround(address).base)->properties;
  }

  // These give and take a POSIX descriptor, which stays the caller's to close.
  int Export(Handle handle);
  Handle Import(int descriptor);

  void Map(uint64_t base, uint64_t size, Handle handle);
  void SetAccess(uint64_t base, uint64_t size, std::span<const CUmemAccessDesc> list);
  int GetAccess(uint64_t address, int device);
  void Unmap(uint64_t base, uint64_t size);

  size_t handle_count() const { return referenced_.size(); }
  size_t mapping_count() const { return mapped_.size(); }

 private:
  // Lives while it has a reference or a mapping.
  struct Physical {
    Handle handle;
    CUmemAllocationProp properties;
    Lease lease;
    std::shared_ptr<Memory> memory;
    int references = 1;
  };

  const std::shared_ptr<Physical>& Referenced(Handle handle) const;
  const Region& MappingAround(uint64_t address);
  void RequireReserved(uint64_t base, uint64_t size) const;
  // Refuses unless the range is exactly a run of whole mappings.
  std::vector<Region*> WholeMappings(uint64_t base, uint64_t size);

  const Devices& devices_;
  AddressSpace& space_;
  std::unordered_map<Handle, std::shared_ptr<Physical>> referenced_;
  std::unordered_map<uint64_t, std::shared_ptr<Physical>> mapped_;  // By address.
  Handle last_handle_ = 0;
};

}  // namespace gpusim
