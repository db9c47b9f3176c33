# Abseil and jemalloc are built from pinned sources, because distributions' static builds cannot
# go into a preloaded library: Abseil's is not position-independent, and jemalloc's takes the name
# `malloc` and uses initial-exec TLS.

include(ExternalProject)

set(GPUMEM_ABSEIL_SOURCE_DIR "" CACHE PATH "Abseil's sources; downloaded with apt if empty")
set(GPUMEM_JEMALLOC_SOURCE_DIR "" CACHE PATH "jemalloc's sources; downloaded with apt if empty")

# Sets `variable`, unless the user did, to the unpacked source archive of a Debian package.
function(gpumem_fetch_source variable package archive sha256)
  if(${variable})
    return()
  endif()
  set(folder "${PROJECT_BINARY_DIR}/deps/${package}-${sha256}")
  execute_process(
    COMMAND "${PROJECT_SOURCE_DIR}/scripts/fetch-source" ${package} ${archive} ${sha256} "${folder}"
    RESULT_VARIABLE failed)
  if(failed)
    message(FATAL_ERROR "Could not download ${archive}. Unpack it and pass -D${variable}=FOLDER.")
  endif()
  set(${variable} "${folder}" PARENT_SCOPE)
endfunction()

gpumem_fetch_source(GPUMEM_ABSEIL_SOURCE_DIR abseil abseil_20220623.1.orig.tar.gz
  abfe2897f3a30edaa74bc34365afe3c2a3cd012091a97dc7e008f7016adcd5fe)
gpumem_fetch_source(GPUMEM_JEMALLOC_SOURCE_DIR jemalloc jemalloc_5.3.0.orig.tar.bz2
  2db82d1e7119df3e71b7640219b6dfe84789bc0537983c3b7ac4f7189aecfeaa)

function(gpumem_add_abseil)
  set(ABSL_PROPAGATE_CXX_STD ON)
  set(BUILD_SHARED_LIBS OFF)
  set(CMAKE_UNITY_BUILD OFF)
  # This release relies on <cstdint> being included for it, which GCC 13 stopped doing.
  string(APPEND CMAKE_CXX_FLAGS " -w -include cstdint")
  add_subdirectory("${GPUMEM_ABSEIL_SOURCE_DIR}" deps/abseil-build EXCLUDE_FROM_ALL)
endfunction()
gpumem_add_abseil()
include_directories(SYSTEM "${GPUMEM_ABSEIL_SOURCE_DIR}")

set(jemalloc_dir "${PROJECT_BINARY_DIR}/deps/jemalloc-build")
ExternalProject_Add(jemalloc_build
  PREFIX deps/jemalloc-steps
  SOURCE_DIR "${jemalloc_dir}"
  DOWNLOAD_COMMAND ${CMAKE_COMMAND} -E copy_directory "${GPUMEM_JEMALLOC_SOURCE_DIR}" "${jemalloc_dir}"
  BUILD_IN_SOURCE ON
  CONFIGURE_COMMAND sh ./configure "CC=${CMAKE_C_COMPILER}"
    --with-jemalloc-prefix=gpumem_heap_ --with-private-namespace=gpumem_heap_
    --disable-initial-exec-tls --disable-cxx --disable-libdl --disable-stats --disable-fill
    --with-malloc-conf=narenas:4,dss:disabled,thp:never
    # Renaming the attribute drops jemalloc's constructor, so that it starts at its first use and
    # costs nothing in processes that never use CUDA.
    "EXTRA_CFLAGS=-g0 -O2 -w -Dconstructor=unused"
  BUILD_COMMAND make -j2 lib/libjemalloc_pic.a
  INSTALL_COMMAND ""
  BUILD_BYPRODUCTS "${jemalloc_dir}/lib/libjemalloc_pic.a"
  LOG_CONFIGURE ON LOG_BUILD ON LOG_OUTPUT_ON_FAILURE ON)
add_library(jemalloc INTERFACE)
add_dependencies(jemalloc jemalloc_build)
target_include_directories(jemalloc SYSTEM INTERFACE "${jemalloc_dir}/include")
target_link_libraries(jemalloc INTERFACE "${jemalloc_dir}/lib/libjemalloc_pic.a" Threads::Threads)
