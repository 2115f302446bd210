# The workers for peers that come as Python packages.
set(packages "")
foreach(environment IN LISTS USMM_PEERS)
  cmake_path(ABSOLUTE_PATH environment BASE_DIRECTORY ${PROJECT_SOURCE_DIR})
  file(GLOB found ${environment}/lib/python*/site-packages)
  list(APPEND packages ${found} ${environment})
endforeach()

foreach(folder IN LISTS packages)
  if(EXISTS ${folder}/librmm AND NOT TARGET usmm_bench_rmm)
    usmm_add_worker(rmm CUDA::cuda_driver CUDA::cudart_static ${folder}/librmm/lib64/librmm.so
      # Loaded by the program, because librmm does not know where its logger is.
      -Wl,--no-as-needed ${folder}/rapids_logger/lib64/librapids_logger.so)
    # RMM brings the CCCL that it was built with, which has to come before the toolkit's.
    target_include_directories(usmm_bench_rmm SYSTEM BEFORE PRIVATE
      ${folder}/librmm/include ${folder}/librmm/include/rapids ${folder}/rapids_logger/include)
  endif()
  if(EXISTS ${folder}/lib/libumf.so AND NOT TARGET usmm_bench_umf)
    usmm_add_worker(umf CUDA::cuda_driver ${folder}/lib/libumf.so)
    target_include_directories(usmm_bench_umf SYSTEM PRIVATE ${folder}/include)
  endif()
  if(EXISTS ${folder}/torch/lib/libc10_cuda.so AND NOT TARGET usmm_bench_torch)
    usmm_add_worker(torch CUDA::cuda_driver
      ${folder}/torch/lib/libc10.so ${folder}/torch/lib/libc10_cuda.so)
    target_include_directories(usmm_bench_torch SYSTEM PRIVATE ${folder}/torch/include)
  endif()
endforeach()
