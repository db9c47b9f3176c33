target_sources(gpumem_commands PRIVATE doctor/doctor.cc doctor/examination.cc doctor/gpu_checks.cc
  doctor/page_costs.cc doctor/setting_checks.cc)
target_link_libraries(gpumem_commands PRIVATE gpumem_driver)
gpumem_embed_text(gpumem_commands doctor/framework_checks.py kFrameworkChecksScript)
