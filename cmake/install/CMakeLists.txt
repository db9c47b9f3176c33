# What an installation holds beside the binaries. The folders' names are fixed, whatever is usual on
# the platform, because the command finds its libraries at ../lib.

include(CMakePackageConfigHelpers)

set(package_folder lib/cmake/gpumem)
install(EXPORT gpumem_targets NAMESPACE gpumem:: FILE gpumem-targets.cmake
  DESTINATION ${package_folder})
write_basic_package_version_file(gpumem-config-version.cmake COMPATIBILITY SameMinorVersion)
install(FILES gpumem-config.cmake "${CMAKE_CURRENT_BINARY_DIR}/gpumem-config-version.cmake"
  DESTINATION ${package_folder})

if(NOT SKBUILD)  # A wheel has the licences in its metadata, and its prefix is not known yet.
  install(FILES "${PROJECT_SOURCE_DIR}/LICENSE" "${PROJECT_SOURCE_DIR}/THIRD_PARTY_NOTICES.md"
    DESTINATION share/doc/gpumem)
  install(SCRIPT tell_loader.cmake)
endif()
