gpumem_unit_test(sharing_test SOURCES messages_test.cc server_test.cc LIBRARIES gpumem_sharing)
