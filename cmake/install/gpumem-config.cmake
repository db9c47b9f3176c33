# find_package(gpumem) gives:
#   gpumem::headers   gpumem.h alone. The program runs with or without the library preloaded.
#   gpumem::gpumem    The header and the library. The program needs no LD_PRELOAD.

if(TARGET gpumem::gpumem)
  return()
endif()
include("${CMAKE_CURRENT_LIST_DIR}/gpumem-targets.cmake")

# The header's functions are weak, and a linker with --as-needed drops a library that only such
# references name. This also puts it before CUDA's libraries, where its hooks must be.
set_property(TARGET gpumem::gpumem APPEND PROPERTY INTERFACE_LINK_OPTIONS
  "LINKER:--push-state,--no-as-needed" "$<TARGET_FILE:gpumem::gpumem>" "LINKER:--pop-state")
