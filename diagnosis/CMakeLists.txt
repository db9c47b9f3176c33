add_library(gpumem_diagnosis STATIC
  batch_verdicts.cc cohorts.cc coverage.cc diagnosis.cc docket.cc growth.cc leak_judge.cc ledger.cc
  log_text.cc loop_finder.cc optimizer_calls.cc phase_tracker.cc report.cc site_text.cc
  site_traits.cc sites.cc step_finder.cc step_keeper.cc step_merger.cc swelling.cc trial.cc)
target_link_libraries(gpumem_diagnosis PUBLIC gpumem_base)
add_subdirectory(memory)
