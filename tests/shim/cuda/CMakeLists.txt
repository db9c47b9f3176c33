# Programs for the tests in this folder. They are ordinary CUDA programs, and pass with or without
# the library, on the simulator or on a GPU.

get_filename_component(cuda_root "${GPUMEM_CUDA_INCLUDE_DIR}" DIRECTORY)
find_program(GPUMEM_NVCC nvcc HINTS "${cuda_root}/bin" REQUIRED)
find_file(GPUMEM_CUDART libcudart.so.13 HINTS "${cuda_root}" PATH_SUFFIXES lib lib64 REQUIRED)
get_filename_component(cuda_lib "${GPUMEM_CUDART}" DIRECTORY)

# nvcc links -lcudart, and NVIDIA's Python packages lack that unversioned name.
file(CREATE_LINK "${GPUMEM_CUDART}" "${CMAKE_CURRENT_BINARY_DIR}/libcudart.so" SYMBOLIC)

function(gpumem_nvcc_program name source)
  set(program "${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/${name}")
  add_custom_command(OUTPUT "${program}"
    COMMAND "${GPUMEM_NVCC}" -std=c++17 -ccbin "${CMAKE_CXX_COMPILER}" "-I${PROJECT_SOURCE_DIR}"
      "-L${CMAKE_CURRENT_BINARY_DIR}" "-L${cuda_lib}" -Xlinker -rpath=${cuda_lib} ${ARGN}
      "${CMAKE_CURRENT_SOURCE_DIR}/programs/${source}" -o "${program}" -ldl
    DEPENDS programs/${source} programs/scenarios.h
    VERBATIM)
  add_custom_target(build_${name} ALL DEPENDS "${program}")
endfunction()

# Machine code for every GPU, since a driver refuses the PTX of a compiler that is newer than it.
set(kernels runtime_scenarios.cu -arch=all-major)
gpumem_nvcc_program(runtime_scenarios ${kernels} -cudart shared)
gpumem_nvcc_program(runtime_scenarios_per_thread ${kernels}
  -cudart shared --default-stream per-thread)
gpumem_nvcc_program(runtime_scenarios_static ${kernels} -cudart static)
gpumem_nvcc_program(real_runtime_shared real_runtime.cc -cudart shared)
gpumem_nvcc_program(real_runtime_static real_runtime.cc -cudart static)

# Linked against the stand-in for its symbols alone: it loads whichever libcuda.so.1 there is.
set(driver_groups
  captures copies errors green_contexts lifetimes main other_memory pointers pools routes)
list(TRANSFORM driver_groups REPLACE ".+" "programs/driver/\\0.cc")
add_executable(driver_scenarios ${driver_groups})
add_executable(hardware_scenarios programs/hardware_scenarios.cc)
foreach(program driver_scenarios hardware_scenarios)
  target_link_libraries(${program} PRIVATE cuda_headers gpusim_cuda ${CMAKE_DL_LIBS})
  set_target_properties(${program} PROPERTIES SKIP_BUILD_RPATH ON)
endforeach()

# So that clang-tidy sees the one that nvcc builds.
add_library(real_runtime_for_lint OBJECT EXCLUDE_FROM_ALL programs/real_runtime.cc)
target_link_libraries(real_runtime_for_lint PRIVATE cuda_headers)

add_library(lookup_plugin MODULE programs/lookup_plugin.cc)
target_link_libraries(lookup_plugin PRIVATE ${CMAKE_DL_LIBS})

add_library(interposer MODULE programs/interposer.cc)
add_library(exporting_interposer MODULE programs/interposer.cc)
target_compile_definitions(exporting_interposer PRIVATE EXPORTS_WRAPPER)
add_library(newer_captures MODULE programs/newer_captures.cc)
add_library(grant_log MODULE programs/grant_log.cc)
add_library(versioned_interposer MODULE programs/interposer.cc)
target_link_options(versioned_interposer PRIVATE
  "LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/programs/versioned_dlsym.map")
foreach(library interposer exporting_interposer versioned_interposer newer_captures grant_log)
  target_link_libraries(${library} PRIVATE cuda_headers ${CMAKE_DL_LIBS})
endforeach()
