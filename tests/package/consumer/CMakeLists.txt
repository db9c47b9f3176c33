# Another project, which finds an installed gpumem.
cmake_minimum_required(VERSION 3.22)
project(consumer C)

find_package(gpumem REQUIRED)
add_link_options(LINKER:--as-needed)  # Ubuntu's default.
foreach(target headers gpumem)
  add_executable(with_${target} main.c)
  target_link_libraries(with_${target} PRIVATE gpumem::${target} ${CMAKE_DL_LIBS})
endforeach()
