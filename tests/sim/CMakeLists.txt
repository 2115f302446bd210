# The simulated drivers. usmm_sim is the model and its control interface; each version of each
# vendor's library is a thin layer over it, in sim/VENDOR-VERSION/ of the build folder.
add_library(usmm_sim SHARED
  control.cc model/checker.cc model/contexts.cc model/failures.cc model/graphs.cc model/hints.cc
  model/memory.cc model/order.cc model/pages.cc model/pools.cc model/process.cc model/races.cc
  model/streams.cc model/transfers.cc)
target_include_directories(usmm_sim PUBLIC ${PROJECT_SOURCE_DIR})
target_compile_options(usmm_sim PRIVATE -O2 -fno-semantic-interposition)
target_link_libraries(usmm_sim PUBLIC absl::function_ref Threads::Threads)
target_link_options(usmm_sim PRIVATE LINKER:-z,nodelete LINKER:-Bsymbolic-functions)
set_target_properties(usmm_sim PROPERTIES
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/sim
  UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
add_custom_target(usmm_sim_drivers)

function(usmm_add_sim_vendor vendor include_dir)
  add_library(usmm_sim_${vendor} OBJECT ${vendor}/devices.cc ${vendor}/memory.cc ${vendor}/streams.cc)
  target_include_directories(usmm_sim_${vendor} SYSTEM PRIVATE ${include_dir})
  target_compile_options(usmm_sim_${vendor} PRIVATE -O1)
  target_link_libraries(usmm_sim_${vendor} PUBLIC usmm_sim)
  set_target_properties(usmm_sim_${vendor} PROPERTIES UNITY_BUILD ON)
endfunction()

# usmm_add_sim_driver(cuda 12 2 libcuda.so.1 [VARIANT name WITHOUT regex] [ON_REQUEST])
# Only the tests that name it run on a variant, or on a driver that is ON_REQUEST.
function(usmm_add_sim_driver vendor major minor file_name)
  cmake_parse_arguments(arg "ON_REQUEST" "VARIANT;WITHOUT" "" ${ARGN})
  string(JOIN - name ${vendor} ${major}.${minor} ${arg_VARIANT})
  math(EXPR version "${major} * 100 + ${minor}")

  # Functions that return no status are in every version.
  set(symbols hipGetErrorName hipGetStreamDeviceId)
  if(vendor STREQUAL cuda)
    set(symbols)
  endif()
  get_target_property(sources usmm_sim_${vendor} SOURCES)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${sources})
  foreach(source IN LISTS sources)
    file(READ ${source} text)
    string(REGEX MATCHALL "SINCE\\([0-9]+, [A-Za-z0-9_]+" exports "${text}")
    foreach(export IN LISTS exports)
      string(REGEX MATCH "([0-9]+), (.*)" export "${export}")
      if(CMAKE_MATCH_1 LESS_EQUAL version)
        list(APPEND symbols ${CMAKE_MATCH_2})
      endif()
    endforeach()
  endforeach()
  if(arg_WITHOUT)
    list(FILTER symbols EXCLUDE REGEX "${arg_WITHOUT}")
  elseif(NOT arg_ON_REQUEST)
    set_property(GLOBAL APPEND PROPERTY usmm_sim_drivers ${name})
  endif()
  set(script ${CMAKE_CURRENT_BINARY_DIR}/${name}.map)
  file(CONFIGURE OUTPUT ${script} CONTENT "{ global: @symbols@; local: *; };\n" @ONLY)

  add_library(usmm_sim_${name} MODULE version.c)
  target_compile_definitions(usmm_sim_${name} PRIVATE SIM_VERSION=${version})
  target_link_libraries(usmm_sim_${name} PRIVATE usmm_sim_${vendor})
  target_link_options(usmm_sim_${name} PRIVATE
    LINKER:--version-script=${script} LINKER:-z,nodelete LINKER:-soname=${file_name})
  set_target_properties(usmm_sim_${name} PROPERTIES
    OUTPUT_NAME ${file_name} PREFIX "" SUFFIX "" LINK_DEPENDS ${script}
    LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/sim/${name})
  add_dependencies(usmm_sim_drivers usmm_sim_${name})
endfunction()

if(USMM_HAS_CUDA)
  usmm_add_sim_vendor(cuda ${USMM_CUDA_INCLUDE_DIR})
  usmm_add_sim_driver(cuda 9 0 libcuda.so.1)
  usmm_add_sim_driver(cuda 10 2 libcuda.so.1)
  usmm_add_sim_driver(cuda 11 2 libcuda.so.1)
  usmm_add_sim_driver(cuda 12 1 libcuda.so.1)
  usmm_add_sim_driver(cuda 12 2 libcuda.so.1)
  usmm_add_sim_driver(cuda 13 0 libcuda.so.1)
  usmm_add_sim_driver(cuda 13 0 libcuda.so.1 VARIANT partial WITHOUT "cuMemPoolTrimTo|cuMemUnmap")
  usmm_add_sim_driver(cuda 13 0 libcuda.so.1 VARIANT broken WITHOUT "cuEventQuery")
endif()

if(USMM_HAS_HIP AND NOT USMM_HIP_NVIDIA_ROOT)
  usmm_add_sim_vendor(hip ${USMM_HIP_INCLUDE_DIR})
  target_compile_definitions(usmm_sim_hip PRIVATE __HIP_PLATFORM_AMD__)
  usmm_add_sim_driver(hip 5 7 libamdhip64.so.5)
  usmm_add_sim_driver(hip 6 2 libamdhip64.so.6)
  usmm_add_sim_driver(hip 6 4 libamdhip64.so.6 ON_REQUEST)
  usmm_add_sim_driver(hip 7 1 libamdhip64.so.7)
  usmm_add_sim_driver(hip 7 2 libamdhip64.so.7 ON_REQUEST)
  usmm_add_sim_driver(hip 7 1 libamdhip64.so.7 VARIANT partial WITHOUT "hipMemPoolTrimTo|hipMemUnmap")
  usmm_add_sim_driver(hip 7 1 libamdhip64.so.7 VARIANT broken WITHOUT "hipEventQuery")
endif()

# usmm_add_sim_test(name [DRIVERS cuda-13.0 ...] [SELECT_DEVICE] [FINDS regex] COMMAND program ...)
# adds the test name.DRIVER for each driver that was built, by default for every complete one.
# SELECT_DEVICE points USMM_DEVICE at it. With FINDS, the test passes if the program prints that.
function(usmm_add_sim_test name)
  cmake_parse_arguments(arg "SELECT_DEVICE" "FINDS" "DRIVERS;COMMAND" ${ARGN})
  if(NOT arg_DRIVERS)
    get_property(arg_DRIVERS GLOBAL PROPERTY usmm_sim_drivers)
  endif()
  foreach(driver IN LISTS arg_DRIVERS)
    if(TARGET usmm_sim_${driver})
      string(REGEX MATCH "^[a-z]+" vendor ${driver})
      add_test(NAME ${name}.${driver} COMMAND ${arg_COMMAND})
      set_tests_properties(${name}.${driver} PROPERTIES
        LABELS ${vendor}
        TIMEOUT 600
        ENVIRONMENT_MODIFICATION LD_LIBRARY_PATH=path_list_prepend:${PROJECT_BINARY_DIR}/sim/${driver})
      if(arg_SELECT_DEVICE)
        set_tests_properties(${name}.${driver} PROPERTIES ENVIRONMENT USMM_DEVICE=${vendor}:0)
      endif()
      if(arg_FINDS)
        set_tests_properties(${name}.${driver} PROPERTIES PASS_REGULAR_EXPRESSION ${arg_FINDS})
      endif()
    endif()
  endforeach()
endfunction()

add_executable(usmm_sim_test sim_test.cc)
target_compile_options(usmm_sim_test PRIVATE -O0)
target_link_libraries(usmm_sim_test PRIVATE usmm_sim GTest::gmock GTest::gtest_main ${CMAKE_DL_LIBS})
usmm_add_sim_test(sim DRIVERS cuda-12.1 COMMAND usmm_sim_test --gtest_filter=-SimRocmTest.*)
foreach(release 5.7 6.2)
  usmm_add_sim_test(sim DRIVERS hip-${release} COMMAND ${CMAKE_COMMAND} -E env
    SIM_HIP_LIBRARY=$<TARGET_FILE:usmm_sim_hip-${release}> $<TARGET_FILE:usmm_sim_test>
    --gtest_filter=SimRocmTest.*)
endforeach()
