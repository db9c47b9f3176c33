# Runs last in `cmake --install`. Makes LD_PRELOAD=libgpumem.so work if that only takes refreshing
# the loader's cache, and otherwise says what else it takes.

function(gpumem_tell_loader)
  file(REAL_PATH "${CMAKE_INSTALL_PREFIX}/lib" folder)
  find_program(ldconfig ldconfig PATHS /sbin /usr/sbin NO_CACHE)
  execute_process(COMMAND "${ldconfig}" -N -X -v OUTPUT_VARIABLE listing ERROR_QUIET)
  string(REGEX MATCHALL "\n/[^:\n]*" searched_folders "\n${listing}")

  set(remedy "add ${folder} to LD_LIBRARY_PATH, or name it in /etc/ld.so.conf.d and run ldconfig")
  foreach(searched IN LISTS searched_folders)
    string(STRIP "${searched}" searched)
    file(REAL_PATH "${searched}" searched)
    if(searched STREQUAL folder)
      execute_process(COMMAND "${ldconfig}" -X RESULT_VARIABLE failed ERROR_QUIET)
      if(NOT failed)
        message(STATUS "Ran ldconfig, so LD_PRELOAD=libgpumem.so works")
        return()
      endif()
      set(remedy "run ldconfig as root")
    endif()
  endforeach()
  message(STATUS "For LD_PRELOAD=libgpumem.so to work, ${remedy}. `gpumem run` works as it is")
endfunction()

if("$ENV{DESTDIR}" STREQUAL "")  # A staged tree is not this machine's.
  cmake_policy(VERSION 3.22)
  gpumem_tell_loader()
endif()
