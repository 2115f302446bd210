# find_package(hip) would insist on hipcc, and only the headers are needed.
find_path(USMM_HIP_INCLUDE_DIR hip/hip_runtime_api.h
  HINTS ENV ROCM_PATH ENV HIP_PATH
  PATHS /opt/rocm
  PATH_SUFFIXES include
  DOC "The folder that holds hip/hip_runtime_api.h")
if(NOT USMM_HIP_INCLUDE_DIR)
  message(STATUS "usmm: no HIP backend, as its headers were not found; see USMM_HIP_INCLUDE_DIR")
  return()
endif()

set(includes ${USMM_HIP_INCLUDE_DIR})
if(USMM_HIP_NVIDIA_ROOT)
  set(options -D__HIP_PLATFORM_NVIDIA__ -Wno-deprecated-declarations)
  list(APPEND includes ${USMM_HIP_NVIDIA_ROOT}/include)
  foreach(name cudart_static cuda)
    find_library(USMM_HIP_${name}_LIBRARY ${name} REQUIRED NO_DEFAULT_PATH
      PATHS ${USMM_HIP_NVIDIA_ROOT} PATH_SUFFIXES lib64 lib lib64/stubs lib/stubs)
  endforeach()
  # By name, because a full path would put the stub's folder on the run path.
  cmake_path(GET USMM_HIP_cuda_LIBRARY PARENT_PATH stubs)
  target_link_libraries(usmm_objects PUBLIC ${USMM_HIP_cudart_static_LIBRARY} -L${stubs} cuda rt)
else()
  set(options -D__HIP_PLATFORM_AMD__)
endif()

message(STATUS "usmm: HIP backend, with the headers in ${USMM_HIP_INCLUDE_DIR}")
usmm_add_backend(HIP SOURCES api.cc backend.cc retired_streams.cc rocm_streams.cc
  INCLUDE ${includes} OPTIONS ${options})
