add_executable(usmm_tools_test reader_test.cc)
target_compile_options(usmm_tools_test PRIVATE -O0)
target_link_libraries(usmm_tools_test PRIVATE usmm_trace_reader GTest::gmock GTest::gtest_main)
add_test(NAME tools COMMAND usmm_tools_test)
