if(NOT TARGET gpusim_cudart OR NOT TARGET gpumem_cli)
  message(FATAL_ERROR "The tests need the gpumem command and the simulator, with its runtime.")
endif()

# These two are carried to machines with a real driver. They have no RPATH, so they reach whichever
# libcuda.so.1 the loader finds.
add_executable(driver_contract_test contract.cc contract_fence_test.cc contract_memory_test.cc
  contract_order_test.cc contract_sharing_test.cc other_process.cc)
target_link_libraries(driver_contract_test PRIVATE GTest::gtest)
add_executable(driver_costs driver_costs.cc)
foreach(program driver_contract_test driver_costs)
  target_link_libraries(${program} PRIVATE gpusim_cuda cuda_headers Threads::Threads ${CMAKE_DL_LIBS})
  target_link_options(${program} PRIVATE -static-libstdc++)
  set_target_properties(${program} PROPERTIES SKIP_BUILD_RPATH ON)
endforeach()

set(simulate gpumem_cli simulate --memory 4GiB --gpus 2 --mode off --allow-writes /)
# Without --strict no work stays pending, and the tests of the fence need some.
add_test(NAME driver_contract
  COMMAND ${simulate} -- $<TARGET_FILE:driver_contract_test> --gtest_filter=-Fence.*)
add_test(NAME driver_contract_strict
  COMMAND ${simulate} --strict -- $<TARGET_FILE:driver_contract_test>)
set_tests_properties(driver_contract driver_contract_strict PROPERTIES
  FAIL_REGULAR_EXPRESSION "SKIPPED;not modelled" TIMEOUT 120)

find_program(GPUMEM_NVCC nvcc HINTS "${GPUMEM_CUDA_INCLUDE_DIR}/../bin" REQUIRED)
foreach(default_stream legacy per-thread)
  set(program runtime_program_${default_stream})
  add_custom_command(OUTPUT ${program}.o
    COMMAND "${GPUMEM_NVCC}" -c --default-stream ${default_stream} -o ${program}.o
      "${CMAKE_CURRENT_SOURCE_DIR}/runtime_program.cu"
    DEPENDS runtime_program.cu VERBATIM)
  add_executable(${program} ${program}.o)
  target_link_libraries(${program} PRIVATE gpusim_cudart)
  set_target_properties(${program} PROPERTIES LINKER_LANGUAGE CXX SKIP_BUILD_RPATH ON)
endforeach()

add_library(recycling_allocator MODULE recycling_allocator.cc)
target_link_libraries(recycling_allocator PRIVATE gpusim_cuda cuda_headers)
set_target_properties(recycling_allocator PROPERTIES SKIP_BUILD_RPATH ON)
