add_library(gpumem_sharing STATIC client.cc descriptor.cc messages.cc server.cc socket.cc)
target_link_libraries(gpumem_sharing PUBLIC gpumem_base)
