# The page's three sources become one string literal, so that the command needs no data files.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS page.css page.html page.js)
file(READ page.css PAGE_CSS)
file(READ page.js PAGE_JS)
file(READ page.html PAGE)
string(CONFIGURE "${PAGE}" PAGE @ONLY)
file(CONFIGURE OUTPUT page.inc CONTENT "R\"page(@PAGE@)page\"" @ONLY)

add_library(usmm_report STATIC page.cc summary.cc)
target_include_directories(usmm_report PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(usmm_report
  PUBLIC usmm_trace_reader
  PRIVATE absl::strings nlohmann_json::nlohmann_json)
set_source_files_properties(page.cc PROPERTIES COMPILE_OPTIONS ${USMM_COLD_CODE})
