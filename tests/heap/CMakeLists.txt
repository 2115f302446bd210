# The API fuzzer uses this too.
add_library(usmm_failing_heap OBJECT failing_heap.cc)
target_link_libraries(usmm_failing_heap PUBLIC usmm_sim)

add_executable(usmm_heap_test blocks_test.cc c_api_test.cc pools_test.cc streams_test.cc sweep.cc)
target_compile_options(usmm_heap_test PRIVATE -O0)
target_link_libraries(usmm_heap_test PRIVATE
  usmm::usmm usmm_failing_heap usmm_trace_reader absl::cleanup absl::strings GTest::gtest)
add_test(NAME heap COMMAND usmm_heap_test --gtest_brief=1)
set_tests_properties(heap PROPERTIES LABELS cpu ENVIRONMENT USMM_DEVICE=cpu)
usmm_add_sim_test(heap DRIVERS cuda-9.0 cuda-11.2 cuda-13.0 hip-5.7 hip-7.1 SELECT_DEVICE
  COMMAND usmm_heap_test --gtest_brief=1)
