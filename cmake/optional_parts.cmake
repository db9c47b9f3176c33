option(GPUMEM_REQUIRE_ALL "Fail, rather than warn, if a part cannot be built" OFF)

# Says that `part` is not built. The caller then does without it.
function(gpumem_leave_out part reason)
  if(GPUMEM_REQUIRE_ALL)
    message(FATAL_ERROR "Cannot build ${part}: ${reason}")
  endif()
  message(WARNING "Leaving out ${part}: ${reason}")
endfunction()
