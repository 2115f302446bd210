# What only a real CUDA driver can prove. With no card, every test skips and says why.
if(NOT USMM_HAS_CUDA)
  return()
endif()

add_executable(usmm_hardware_test
  contexts_test.cc driver.cc graphs_test.cc main.cc memory_test.cc page_moves_test.cc
  sanitizer_test.cc streams_test.cc stress_test.cc waits_test.cc)
target_include_directories(usmm_hardware_test PRIVATE ${PROJECT_SOURCE_DIR})
target_include_directories(usmm_hardware_test SYSTEM PRIVATE ${USMM_CUDA_INCLUDE_DIR})
target_compile_options(usmm_hardware_test PRIVATE -O0)
target_link_libraries(usmm_hardware_test PRIVATE
  usmm usmm_sim absl::flags absl::flags_parse absl::strings GTest::gtest
  Threads::Threads ${CMAKE_DL_LIBS})
set_target_properties(usmm_hardware_test PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)

add_test(NAME hardware COMMAND usmm_hardware_test)
set_tests_properties(hardware PROPERTIES
  LABELS "cuda;hardware" RUN_SERIAL ON TIMEOUT 600 SKIP_RETURN_CODE 77)

# The same tests on a simulated driver, so that they stay in working order between runs on a card.
usmm_add_sim_test(hardware DRIVERS cuda-13.0
  COMMAND usmm_hardware_test --gtest_brief=1 --gtest_filter=HardwareTest.*)
