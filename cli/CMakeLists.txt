add_executable(gpumem_cli child_process.cc failure.cc gate.cc installation.cc main.cc
  replay.cc replay_diagnosis.cc run.cc scratch_folder.cc signal_witness.cc simulate.cc terminal.cc)
include(report/sources.cmake)
include(doctor/sources.cmake)
target_sources(gpumem_cli PRIVATE find_python.cc kernel.cc)
gpumem_embed_text(gpumem_cli install_kernel.py kInstallKernelScript)
add_subdirectory(dry_run)
set_target_properties(gpumem_cli PROPERTIES OUTPUT_NAME gpumem)
target_link_libraries(gpumem_cli PRIVATE
  gpumem_monitor gpumem_trace_replay gpusim_machine CLI11::CLI11 nlohmann_json::nlohmann_json)
# So that it can be carried, with the library, to a machine with an older libstdc++.
target_link_options(gpumem_cli PRIVATE -static-libstdc++ LINKER:--gc-sections)
# These run once, and optimizing their header-only libraries would triple the time to build them.
set_source_files_properties(main.cc replay.cc PROPERTIES COMPILE_OPTIONS -O0)

# It finds the libraries at ../lib, whatever the platform's usual folder is.
install(TARGETS gpumem_cli RUNTIME DESTINATION bin)
