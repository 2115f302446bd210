add_executable(usmm_adapters_test allocator_test.cc c_api_test.cc)
target_compile_options(usmm_adapters_test PRIVATE -O0)
target_link_libraries(usmm_adapters_test PRIVATE usmm::usmm usmm_sim GTest::gmock GTest::gtest_main)
add_test(NAME adapters COMMAND usmm_adapters_test)
usmm_add_sim_test(adapters DRIVERS cuda-13.0 hip-7.1 COMMAND usmm_adapters_test)

if(USMM_SHARED)
  add_test(NAME exports COMMAND
    ${CMAKE_CURRENT_SOURCE_DIR}/exports_test.sh $<TARGET_FILE:usmm> ${PROJECT_SOURCE_DIR}/include)
  set_tests_properties(exports PROPERTIES LABELS cpu)
endif()

if(USMM_HAS_CUDA AND USMM_SHARED)
  add_executable(usmm_torch_hook_test
    torch/block_map_test.cc torch/fixture.cc torch/hook_test.cc torch/private_pools_test.cc
    torch/resets_test.cc torch/thresholds_test.cc)
  target_compile_options(usmm_torch_hook_test PRIVATE -O0)
  target_link_libraries(usmm_torch_hook_test PRIVATE
    usmm_torch usmm_failing_heap GTest::gmock GTest::gtest_main)
  usmm_add_sim_test(torch_hook DRIVERS cuda-11.2 cuda-13.0 COMMAND usmm_torch_hook_test)
endif()

# A custom command, because enabling CMake's CUDA language adds seconds to every configuration.
find_program(USMM_NVCC nvcc HINTS ${USMM_CUDA_INCLUDE_DIR}/../bin)
if(USMM_HAS_CUDA AND USMM_NVCC AND USMM_SHARED AND NOT USMM_SANITIZE)
  set(program ${PROJECT_BINARY_DIR}/bin/usmm_cuda_adapters_test)
  add_custom_command(OUTPUT ${program}
    COMMAND ${USMM_NVCC} -std=c++17 -I${PROJECT_SOURCE_DIR}/include -MD -MF cuda_adapters_test.d
      ${CMAKE_CURRENT_SOURCE_DIR}/cuda_adapters_test.cu -o ${program}
      -L$<TARGET_FILE_DIR:usmm> -lusmm -Xlinker -rpath=$<TARGET_FILE_DIR:usmm>
    DEPENDS cuda_adapters_test.cu
    DEPFILE cuda_adapters_test.d)
  add_custom_target(usmm_cuda_adapters ALL DEPENDS ${program})
  add_dependencies(usmm_cuda_adapters usmm)
  add_test(NAME cuda_adapters COMMAND ${program})
  set_tests_properties(cuda_adapters PROPERTIES LABELS cuda SKIP_RETURN_CODE 77)
endif()

set(example ${PROJECT_SOURCE_DIR}/examples/custom_backend)
add_executable(usmm_custom_backend_test ${example}/conformance.cc ${example}/heap_backend.cc)
target_compile_options(usmm_custom_backend_test PRIVATE -O1)
target_link_libraries(usmm_custom_backend_test PRIVATE usmm::conformance)
add_test(NAME custom_backend COMMAND usmm_custom_backend_test --gtest_brief=1)
set_tests_properties(adapters custom_backend PROPERTIES LABELS cpu)
