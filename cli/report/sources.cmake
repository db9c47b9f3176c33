# Included by cli/CMakeLists.txt, since texts are embedded in their target's own folder.

set(report_sources command.cc coverage.cc digest.cc event_reader.cc fields.cc files.cc findings.cc
  inputs.cc json.cc page.cc page_file.cc progress.cc roster.cc runs.cc series.cc source_files.cc
  text.cc trace_input.cc)
list(TRANSFORM report_sources PREPEND report/)
target_sources(gpumem_commands PRIVATE ${report_sources})
target_link_libraries(gpumem_commands PUBLIC rapidjson)
# It runs once, and optimizing its header-only library would triple the time to build it.
set_source_files_properties(report/json.cc PROPERTIES COMPILE_OPTIONS -O0)

include("${PROJECT_SOURCE_DIR}/cmake/embed_text.cmake")
gpumem_embed_text(gpumem_commands report/page/page.html kReportPageHtml)
gpumem_embed_text(gpumem_commands report/page/page.css kReportPageCss)
gpumem_embed_text(gpumem_commands report/page/charts.js kReportChartsJs)
gpumem_embed_text(gpumem_commands report/page/page.js kReportPageJs)
gpumem_embed_text(gpumem_commands "${GPUMEM_PLOTLY_JS}" kChartLibraryJs)
