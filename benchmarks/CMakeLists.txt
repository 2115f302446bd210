# One worker program for each family of allocators; run.py drives them. A peer that is not found is
# left out, and run.py says so.
set(USMM_PEERS "" CACHE STRING "Python environments that hold peers; see benchmarks/fetch-peers")

find_package(nlohmann_json 3.9 REQUIRED)

add_library(usmm_bench_harness OBJECT
  harness/churn.cc harness/main.cc harness/pinning.cc harness/replay.cc)
target_include_directories(usmm_bench_harness PUBLIC ${PROJECT_SOURCE_DIR})
target_link_libraries(usmm_bench_harness
  PUBLIC usmm_trace_reader usmm::usmm Threads::Threads ${CMAKE_DL_LIBS}
  PRIVATE nlohmann_json::nlohmann_json)
# Nothing in it is timed, and JSON is slow to optimise.
set_source_files_properties(harness/main.cc PROPERTIES COMPILE_OPTIONS -O0)

add_custom_target(usmm_bench)
function(usmm_add_worker name)
  if(name STREQUAL "torch")  # It runs inside Python, where usmm's hook is installed.
    add_library(usmm_bench_${name} MODULE allocators/${name}.cc)
    set_target_properties(usmm_bench_${name} PROPERTIES
      PREFIX "" LIBRARY_OUTPUT_DIRECTORY ${CMAKE_RUNTIME_OUTPUT_DIRECTORY})
  else()
    add_executable(usmm_bench_${name} allocators/${name}.cc)
  endif()
  target_link_libraries(usmm_bench_${name} PRIVATE usmm_bench_harness ${ARGN})
  add_dependencies(usmm_bench usmm_bench_${name})
endfunction()

usmm_add_worker(usmm)
usmm_add_worker(malloc)

find_package(CUDAToolkit 11.2 QUIET)
if(CUDAToolkit_FOUND AND TARGET CUDA::cuda_driver)
  usmm_add_worker(cuda CUDA::cuda_driver)
  if(USMM_PEERS)
    include(peers.cmake)
  endif()
endif()

if(USMM_BUILD_TESTS)
  find_package(Python3 3.10 REQUIRED COMPONENTS Interpreter)
  add_test(NAME benchmarks
    COMMAND Python3::Interpreter -B ${CMAKE_CURRENT_SOURCE_DIR}/benchmarks_test.py)
  set_tests_properties(benchmarks PROPERTIES ENVIRONMENT WORKERS=${CMAKE_RUNTIME_OUTPUT_DIRECTORY})
endif()
