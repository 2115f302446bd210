# The tests of graphs come last: on old drivers their graphs keep their memory for good.
add_executable(usmm_scenarios
  advice_test.cc contexts_test.cc devices_test.cc limits_test.cc matrix_test.cc pressure_test.cc
  reach_test.cc rocm_test.cc scenario.cc streams_test.cc versions_test.cc waits_test.cc
  graphs_test.cc graph_pools_test.cc)
target_compile_options(usmm_scenarios PRIVATE -O0)
target_link_libraries(usmm_scenarios PRIVATE usmm_matrix usmm_sim GTest::gtest)
usmm_add_sim_test(scenarios COMMAND usmm_scenarios --gtest_brief=1)
usmm_add_sim_test(scenarios DRIVERS hip-6.4 hip-7.2 COMMAND usmm_scenarios --gtest_filter=RocmPages.*)

add_executable(usmm_memory_scenarios driver_calls_test.cc memory_test.cc scenario.cc traces_test.cc)
target_compile_options(usmm_memory_scenarios PRIVATE -O0)
target_compile_definitions(usmm_memory_scenarios PRIVATE
  TRACES_FOLDER="${PROJECT_SOURCE_DIR}/traces" WITH_SANITIZER=${with_sanitizer})
target_link_libraries(usmm_memory_scenarios PRIVATE usmm_replay usmm_sim GTest::gtest)
usmm_add_sim_test(memory COMMAND usmm_memory_scenarios --gtest_brief=1 --gtest_filter=-Traces.*)
usmm_add_sim_test(traces DRIVERS cuda-13.0 COMMAND usmm_memory_scenarios --gtest_filter=Traces.*)

add_executable(usmm_process_scenarios process_test.cc)
target_compile_options(usmm_process_scenarios PRIVATE -O0)
target_link_libraries(usmm_process_scenarios PRIVATE usmm::usmm usmm_sim GTest::gtest_main)
if(USMM_SANITIZE MATCHES address)
  target_compile_definitions(usmm_process_scenarios PRIVATE WITH_ADDRESS_SANITIZER)
endif()
usmm_add_sim_test(process COMMAND usmm_process_scenarios --gtest_filter=Process.*)
usmm_add_sim_test(process DRIVERS cuda-13.0-broken hip-7.1-broken
  COMMAND usmm_process_scenarios --gtest_filter=BrokenDriver.*)
usmm_add_sim_test(process DRIVERS cuda-13.0-partial hip-7.1-partial
  COMMAND usmm_process_scenarios --gtest_filter=PartialDriver.*)

# The suites that run on any device, on every simulated version.
usmm_add_sim_test(conformance SELECT_DEVICE COMMAND usmm_conformance_test --gtest_brief=1)
usmm_add_sim_test(matrix COMMAND usmm_matrix_test)

# Plug-ins that each linked the static library would each have a usmm of their own.
if(USMM_SHARED)
  add_executable(usmm_plugins_test plugins_test.cc)
  target_compile_options(usmm_plugins_test PRIVATE -O0)
  target_link_libraries(usmm_plugins_test PRIVATE GTest::gtest_main ${CMAKE_DL_LIBS})
  foreach(name FIRST SECOND)
    add_library(usmm_plugin_${name} MODULE plugin.cc)
    target_link_libraries(usmm_plugin_${name} PRIVATE usmm::usmm)
    target_compile_definitions(usmm_plugins_test PRIVATE
      ${name}_PLUGIN="$<TARGET_FILE:usmm_plugin_${name}>")
    add_dependencies(usmm_plugins_test usmm_plugin_${name})
  endforeach()
  add_test(NAME plugins COMMAND usmm_plugins_test)
  set_tests_properties(plugins PROPERTIES LABELS cpu ENVIRONMENT USMM_DEVICE=cpu)
  usmm_add_sim_test(plugins DRIVERS cuda-13.0 hip-7.1 SELECT_DEVICE COMMAND usmm_plugins_test)
endif()
