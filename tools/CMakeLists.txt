find_package(CLI11 REQUIRED)
find_package(nlohmann_json REQUIRED)

# Files made of CLI11 and JSON templates run for milliseconds, and are slow to optimise.
set(USMM_COLD_CODE -O0)

add_subdirectory(report)

add_library(usmm_matrix STATIC matrix/matrix.cc)
target_include_directories(usmm_matrix PUBLIC ${PROJECT_SOURCE_DIR})
target_link_libraries(usmm_matrix PUBLIC usmm::usmm PRIVATE absl::int128 absl::str_format)

add_library(usmm_replay STATIC replay/replay.cc replay/verifier.cc)
target_link_libraries(usmm_replay
  PUBLIC usmm_trace_reader
  PRIVATE absl::inlined_vector absl::str_format)

add_executable(usmm_command
  command/commands.cc command/main.cc command/print_json.cc command/print_text.cc
  command/replace_file.cc)
target_link_libraries(usmm_command PRIVATE
  usmm_matrix usmm_replay usmm_report absl::cleanup absl::str_format
  CLI11::CLI11 nlohmann_json::nlohmann_json)
set_source_files_properties(command/main.cc command/print_json.cc PROPERTIES
  COMPILE_OPTIONS ${USMM_COLD_CODE})
set_target_properties(usmm_command PROPERTIES OUTPUT_NAME usmm)
