add_executable(process_scenarios programs/forks.cc programs/signals.cc programs/threads.cc
  ../shim/cuda/programs/driver/main.cc)
add_executable(soak programs/soak.cc)
foreach(program process_scenarios soak)
  target_link_libraries(${program} PRIVATE cuda_headers gpusim_cuda Threads::Threads ${CMAKE_DL_LIBS})
  target_link_options(${program} PRIVATE -pie)  # For the weak functions of gpumem.h.
  set_target_properties(${program} PROPERTIES SKIP_BUILD_RPATH ON)
endforeach()

# libgpumem.so from the same objects, with a meter on its private heap.
add_library(gpumem_metered MODULE heap_meter.cc $<TARGET_OBJECTS:gpumem>)
foreach(property LINK_LIBRARIES LINK_OPTIONS)
  get_target_property(value gpumem ${property})
  set_target_properties(gpumem_metered PROPERTIES ${property} "${value}")
endforeach()
target_link_options(gpumem_metered PRIVATE
  LINKER:--wrap=gpumem_heap_mallocx,--wrap=gpumem_heap_free)
