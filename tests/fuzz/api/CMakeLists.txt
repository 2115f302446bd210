add_executable(usmm_fuzz_api
  actor.cc actor_bursts.cc actor_graphs.cc actor_streams.cc actor_trouble.cc main.cc waste_check.cc
  world.cc)
target_compile_options(usmm_fuzz_api PRIVATE -O2)
target_link_libraries(usmm_fuzz_api PRIVATE
  usmm::usmm usmm_failing_heap usmm_sim absl::btree absl::flags absl::flags_parse)
set_target_properties(usmm_fuzz_api PROPERTIES UNITY_BUILD ON)
set(episodes 100)
if(USMM_SANITIZE)
  set(episodes 30)
endif()
usmm_add_sim_test(fuzz_api COMMAND usmm_fuzz_api --episodes=${episodes})
usmm_add_sim_test(fuzz_api_immortal_graphs DRIVERS cuda-10.2 cuda-11.2 hip-5.7 hip-6.2 hip-7.1
  COMMAND usmm_fuzz_api --episodes=8 --immortal_graphs)

# The fuzzer has to notice when the waits that usmm asks for do not happen.
usmm_add_sim_test(fuzz_api_finds_a_dropped_wait DRIVERS cuda-13.0 hip-7.1
  FINDS "is not ordered after" COMMAND usmm_fuzz_api --drop_waits)

# It also has to notice pages and slabs that nothing accounts for.
usmm_add_sim_test(fuzz_api_finds_waste DRIVERS cuda-13.0 hip-7.1
  FINDS "the waste rule is broken" COMMAND usmm_fuzz_api --hide_blocks)
