# Built with the tests so that it cannot rot, and run only by scripts/benchmark-timing.

find_package(benchmark REQUIRED)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/benchmarks")

add_executable(arena_scaling arena_scaling.cc)
target_link_libraries(arena_scaling PRIVATE
  gpumem_allocator gpumem_bookkeeping_device gpumem_diagnosis benchmark::benchmark)

# NVIDIA's Python packages lie beside PyTorch's.
find_path(GPUMEM_TORCH_DIR include/c10/cuda/CUDACachingAllocator.h
  HINTS "${GPUMEM_CUDA_INCLUDE_DIR}/../../../torch" DOC "The folder of PyTorch's CUDA build" REQUIRED)

add_executable(allocator_worker allocator_worker.cc)
target_include_directories(allocator_worker SYSTEM PRIVATE "${GPUMEM_TORCH_DIR}/include")
target_link_libraries(allocator_worker PRIVATE gpumem_trace_reader cuda_headers
  "${GPUMEM_TORCH_DIR}/lib/libc10_cuda.so" "${GPUMEM_TORCH_DIR}/lib/libc10.so")
# The simulator supplies CUDA at run time.
target_link_options(allocator_worker PRIVATE LINKER:--allow-shlib-undefined)

add_executable(driver_worker driver_worker.cc)
target_link_libraries(driver_worker PRIVATE cuda_headers gpusim_cuda Threads::Threads ${CMAKE_DL_LIBS})
set_target_properties(driver_worker PROPERTIES SKIP_BUILD_RPATH ON)
