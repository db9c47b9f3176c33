add_library(gpumem_shim_native STATIC own_code.cc stacks.cc symbols.cc)
target_link_libraries(gpumem_shim_native PUBLIC gpumem_monitor Threads::Threads PRIVATE libbacktrace)
