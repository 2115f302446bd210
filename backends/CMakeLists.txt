target_sources(usmm_objects PRIVATE
  backends.cc
  cpu/address_sanitizer.cc
  cpu/cpu_backend.cc
  cpu/scheduler.cc
  cpu/shared_files.cc)

option(USMM_CUDA "Build the CUDA backend if its headers are found" ON)
option(USMM_HIP "Build the HIP backend if its headers are found" ON)
set(USMM_HIP_NVIDIA_ROOT "" CACHE PATH
  "A CUDA 12 toolkit. If set, the HIP backend is built for HIP's NVIDIA platform and links to CUDA")

# Adds a vendor's backend to the library. No other source sees the vendor's headers.
function(usmm_add_backend vendor)
  cmake_parse_arguments(ARG "" "" "SOURCES;INCLUDE;OPTIONS" ${ARGN})
  list(TRANSFORM ARG_SOURCES PREPEND ${CMAKE_CURRENT_SOURCE_DIR}/)
  # -isystem on one of the compiler's own folders would break its #include_next.
  list(REMOVE_ITEM ARG_INCLUDE ${CMAKE_CXX_IMPLICIT_INCLUDE_DIRECTORIES})
  list(TRANSFORM ARG_INCLUDE PREPEND -isystem)
  list(APPEND ARG_OPTIONS ${ARG_INCLUDE})
  target_sources(usmm_objects PRIVATE ${ARG_SOURCES}
    ${PROJECT_SOURCE_DIR}/backends/common/library.cc
    ${PROJECT_SOURCE_DIR}/backends/common/processors.cc
    ${PROJECT_SOURCE_DIR}/backends/common/resident_memory.cc)
  set_source_files_properties(${ARG_SOURCES} TARGET_DIRECTORY usmm_objects
    PROPERTIES COMPILE_OPTIONS "${ARG_OPTIONS}")
  set_property(SOURCE ${PROJECT_SOURCE_DIR}/backends/backends.cc TARGET_DIRECTORY usmm_objects
    APPEND PROPERTY COMPILE_DEFINITIONS USMM_HAS_${vendor})
  set(USMM_HAS_${vendor} ON CACHE INTERNAL "")
endfunction()

# The rest of the build reads these to learn which backends it has.
set(USMM_HAS_CUDA OFF CACHE INTERNAL "")
set(USMM_HAS_HIP OFF CACHE INTERNAL "")
if(USMM_CUDA)
  add_subdirectory(cuda)
endif()
if(USMM_HIP)
  add_subdirectory(hip)
endif()
