target_sources(gpumem_cli PRIVATE doctor/doctor.cc doctor/examination.cc doctor/gpu_checks.cc
  doctor/page_costs.cc doctor/setting_checks.cc)
target_link_libraries(gpumem_cli PRIVATE gpumem_driver)
gpumem_embed_text(gpumem_cli doctor/framework_checks.py kFrameworkChecksScript)
