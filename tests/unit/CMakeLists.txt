# The inner parts, each alone.
add_executable(usmm_unit_test
  biased_lock_test.cc host_memory_test.cc live_ledger_test.cc placement_test.cc settings_test.cc
  cpu_scheduler_test.cc)
target_compile_options(usmm_unit_test PRIVATE -O1)
target_link_libraries(usmm_unit_test PRIVATE usmm_objects GTest::gtest_main)
add_test(NAME unit COMMAND usmm_unit_test --gtest_brief=1)
set_tests_properties(unit PROPERTIES LABELS cpu)
