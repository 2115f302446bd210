cmake_minimum_required(VERSION 3.22)
project(usmm VERSION 0.1.0 LANGUAGES C CXX
        DESCRIPTION "Validated, stream-ordered unified shared memory for GPU runtimes")

option(USMM_SHARED "Build a shared library, not a static one" ON)
option(USMM_BUILD_TOOLS "Build the usmm command" ${PROJECT_IS_TOP_LEVEL})
option(USMM_BUILD_TESTS "Build the tests" ${PROJECT_IS_TOP_LEVEL})
option(USMM_BUILD_BENCHMARKS "Build the benchmarks" ${PROJECT_IS_TOP_LEVEL})
option(USMM_WERROR "Treat warnings as errors" OFF)
set(USMM_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined or thread")

include(GNUInstallDirs)
include(cmake/Compiler.cmake)

find_package(Threads REQUIRED)
find_package(absl REQUIRED)

add_subdirectory(lib)
add_subdirectory(backends)
if(USMM_BUILD_TOOLS OR USMM_BUILD_TESTS OR USMM_BUILD_BENCHMARKS)
  add_subdirectory(tools/trace)
endif()
if(USMM_BUILD_TOOLS OR USMM_BUILD_TESTS)
  add_subdirectory(tools)
endif()
if(USMM_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
