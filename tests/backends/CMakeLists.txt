# The CUDA and HIP backends alone, with no front end, on each simulated driver.
if(NOT USMM_HAS_CUDA AND NOT USMM_HAS_HIP)
  return()
endif()

add_executable(usmm_backend_test contexts_test.cc fences_test.cc gpu_backend_test.cc
  pinned_memory_test.cc)
target_compile_options(usmm_backend_test PRIVATE -O0)
target_link_libraries(usmm_backend_test PRIVATE usmm_objects usmm_sim GTest::gmock GTest::gtest_main)
add_dependencies(usmm_backend_test usmm_sim_drivers)
usmm_add_sim_test(backend COMMAND usmm_backend_test --gtest_filter=GpuBackend.*)
usmm_add_sim_test(backend DRIVERS hip-6.4 hip-7.2 COMMAND usmm_backend_test --gtest_filter=GpuBackend.*)
usmm_add_sim_test(backend-pinned DRIVERS cuda-9.0 cuda-10.2 cuda-13.0
  COMMAND usmm_backend_test --gtest_filter=PinnedMemory.*:Processors.*)

# A program of its own, because it replaces operator new and leaves objects in a failing driver.
add_executable(usmm_backend_heap_test heap_test.cc)
target_compile_options(usmm_backend_heap_test PRIVATE -O0)
target_link_libraries(usmm_backend_heap_test PRIVATE usmm_objects usmm_sim GTest::gtest_main)
add_dependencies(usmm_backend_heap_test usmm_sim_drivers)
usmm_add_sim_test(backend-heap COMMAND usmm_backend_heap_test)

if(USMM_HAS_HIP)
  add_test(NAME backend.hip-installed COMMAND usmm_backend_test --gtest_filter=InstalledHip.*)
  set_tests_properties(backend.hip-installed PROPERTIES
    LABELS hip SKIP_REGULAR_EXPRESSION "\\[  SKIPPED \\]")
endif()
