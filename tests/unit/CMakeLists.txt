# The inner parts, each alone.
add_executable(usmm_unit_test
  biased_lock_test.cc host_memory_test.cc live_ledger_test.cc placement_test.cc settings_test.cc
  cpu_scheduler_test.cc)
target_compile_options(usmm_unit_test PRIVATE -O1)
target_link_libraries(usmm_unit_test PRIVATE usmm_objects GTest::gtest_main)
add_test(NAME unit COMMAND usmm_unit_test --gtest_brief=1)
set_tests_properties(unit PROPERTIES LABELS cpu)

# The parts of the arena, each over a fake of the layer below.
add_executable(usmm_arena_parts_test
  address_space_test.cc deferred_test.cc heap_test.cc idle_memory_test.cc intrusive_queue_test.cc
  lane_test.cc page_plan_test.cc page_table_test.cc stream_key_test.cc timelines_test.cc
  waste_rule_test.cc)
target_compile_options(usmm_arena_parts_test PRIVATE -O0)
target_compile_definitions(usmm_arena_parts_test PRIVATE WITH_SANITIZER=${with_sanitizer})
target_link_libraries(usmm_arena_parts_test PRIVATE usmm_objects GTest::gtest_main)
add_test(NAME unit.arena COMMAND usmm_arena_parts_test --gtest_brief=1)
set_tests_properties(unit.arena PROPERTIES LABELS cpu)
