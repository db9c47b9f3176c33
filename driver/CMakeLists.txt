add_library(gpumem_driver STATIC
  capture_watch.cc context_table.cc cuda_api.cc cuda_context.cc cuda_device.cc nvml.cc probe.cc
  wrappers.cc)
target_link_libraries(gpumem_driver PUBLIC gpumem_base cuda_headers)

add_library(gpumem_bookkeeping_device STATIC bookkeeping_device.cc)
target_link_libraries(gpumem_bookkeeping_device PUBLIC gpumem_base)
