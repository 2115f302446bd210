# A user's project that takes usmm by FetchContent. .ci/packages builds it outside the checkout.
cmake_minimum_required(VERSION 3.22)
project(user LANGUAGES C CXX)

include(FetchContent)
FetchContent_Declare(usmm GIT_REPOSITORY ${REPOSITORY} GIT_TAG main)
FetchContent_MakeAvailable(usmm)

get_directory_property(folders DIRECTORY ${usmm_SOURCE_DIR} SUBDIRECTORIES)
if(folders MATCHES "/(tests|benchmarks)(;|$)")
  message(FATAL_ERROR "usmm added its own tests or benchmarks to this project: ${folders}")
endif()

enable_testing()
add_subdirectory(${usmm_SOURCE_DIR}/examples examples)
