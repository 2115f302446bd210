# Only cuda.h is needed: the driver is loaded at run time.
find_path(USMM_CUDA_INCLUDE_DIR cuda.h
  HINTS ${CUDAToolkit_ROOT} ENV CUDAToolkit_ROOT ENV CUDA_HOME ENV CUDA_PATH
  PATHS /usr/local/cuda /opt/cuda
  PATH_SUFFIXES include targets/${CMAKE_SYSTEM_PROCESSOR}-linux/include nvidia/cu13/include
  DOC "The folder that holds cuda.h")
if(NOT USMM_CUDA_INCLUDE_DIR)
  message(STATUS "usmm: no CUDA backend, as cuda.h was not found; see USMM_CUDA_INCLUDE_DIR")
  return()
endif()

message(STATUS "usmm: CUDA backend, with the headers in ${USMM_CUDA_INCLUDE_DIR}")
usmm_add_backend(CUDA SOURCES api.cc backend.cc context.cc sanitizer.cc
  INCLUDE ${USMM_CUDA_INCLUDE_DIR})
