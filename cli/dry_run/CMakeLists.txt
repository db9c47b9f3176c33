target_sources(gpumem_commands PRIVATE answer.cc cards.cc evidence.cc fit.cc folders.cc janitor.cc
  job_environment.cc landlock.cc mirror.cc namespaces.cc protection.cc spin_watch.cc)

# Preloaded into the job, after the simulator's stand-ins.
add_library(gpumem_dry_run MODULE preload/python_start.cc preload/renames.cc)
include("${PROJECT_SOURCE_DIR}/cmake/embed_text.cmake")
gpumem_embed_text(gpumem_dry_run preload/guard.py kDryRunGuardScript)
set(exports "${CMAKE_CURRENT_SOURCE_DIR}/preload/exports.map")
target_link_options(gpumem_dry_run PRIVATE -static-libstdc++
  "LINKER:--version-script=${exports},--gc-sections,--as-needed")
set_target_properties(gpumem_dry_run PROPERTIES OUTPUT_NAME dry-run LINK_DEPENDS "${exports}"
  LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/lib/gpumem-sim")
add_dependencies(gpumem_cli gpumem_dry_run)
install(TARGETS gpumem_dry_run LIBRARY DESTINATION lib/gpumem-sim)
