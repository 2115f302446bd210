# The suite, for any devices: see devices.h.
add_library(usmm_conformance OBJECT
  fixture.cc guard_test.cc pressure_test.cc requests_test.cc streams_test.cc transfers_test.cc
  waits_test.cc)
add_library(usmm::conformance ALIAS usmm_conformance)
target_compile_features(usmm_conformance PRIVATE cxx_std_20)
target_compile_options(usmm_conformance PRIVATE -O0)
target_include_directories(usmm_conformance PUBLIC .)
target_link_libraries(usmm_conformance PUBLIC usmm::usmm GTest::gtest_main)

add_executable(usmm_conformance_test built_in_devices.cc)
target_link_libraries(usmm_conformance_test PRIVATE usmm::conformance)
add_test(NAME conformance COMMAND usmm_conformance_test --gtest_brief=1)
set_tests_properties(conformance PROPERTIES LABELS cpu)
