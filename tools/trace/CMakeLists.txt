find_path(CSV_INCLUDE_DIR csv.h REQUIRED)
find_library(CSV_LIBRARY csv REQUIRED)

add_library(usmm_trace_reader STATIC builder.cc header.cc number.cc reader.cc rows.cc)
target_include_directories(usmm_trace_reader PUBLIC ${PROJECT_SOURCE_DIR} PRIVATE ${CSV_INCLUDE_DIR})
target_link_libraries(usmm_trace_reader
  PUBLIC usmm::usmm
  PRIVATE absl::flat_hash_map absl::int128 absl::strings ${CSV_LIBRARY})
