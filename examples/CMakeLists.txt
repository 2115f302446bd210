# A project of its own, built against an installed usmm:
#
#   cmake -S examples -B build-examples -DCMAKE_PREFIX_PATH=PREFIX
#   cmake --build build-examples && ctest --test-dir build-examples
cmake_minimum_required(VERSION 3.22)
project(usmm_examples LANGUAGES C CXX)

set(CMAKE_C_STANDARD 99)
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_EXTENSIONS OFF)

if(NOT TARGET usmm::usmm)
  find_package(usmm 0.1 REQUIRED)
endif()
find_package(Threads REQUIRED)
enable_testing()

function(add_example name)
  add_executable(${name} ${ARGN})
  target_link_libraries(${name} PRIVATE usmm::usmm Threads::Threads)
  add_test(NAME ${name} COMMAND ${name})
endfunction()

add_example(basic basic.cc)
add_example(c_api c_api.c)
add_example(toy_runtime toy_runtime.cc)
add_example(custom_backend custom_backend/main.cc custom_backend/heap_backend.cc)
