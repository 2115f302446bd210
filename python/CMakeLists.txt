# PyTorch's hook needs neither Python nor PyTorch to build, so tests and benchmarks link it too. The
# module links it for what both hooks share.
add_library(usmm_torch SHARED
  src/adopted_streams.cc src/framework_pool.cc src/idle_trimmer.cc src/libtorch.cc
  src/private_pools.cc src/torch_hook.cc)
target_include_directories(usmm_torch PUBLIC ${PROJECT_SOURCE_DIR})
target_link_libraries(usmm_torch PUBLIC usmm::usmm PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
set_target_properties(usmm_torch PROPERTIES
  CXX_VISIBILITY_PRESET hidden
  VISIBILITY_INLINES_HIDDEN ON
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
target_link_options(usmm_torch PRIVATE LINKER:-Bsymbolic-functions)

if(NOT SKBUILD)
  return()
endif()

# The wheel's package is an installation of the Runtime component, in bin/ and lib/, plus the module.
find_package(Python REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
find_package(nanobind CONFIG REQUIRED)
nanobind_add_module(_core STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS
  src/cupy_hook.cc src/cupy_memory.cc src/module.cc)
target_include_directories(_core PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(_core PRIVATE usmm_torch)
set_target_properties(_core PROPERTIES INSTALL_RPATH $ORIGIN/lib)
set_target_properties(usmm_torch PROPERTIES INSTALL_RPATH $ORIGIN)
install(TARGETS _core DESTINATION . COMPONENT Runtime)
install(TARGETS usmm_torch DESTINATION lib COMPONENT Runtime)

# Unlike a RUNPATH, an RPATH also serves the bundled libraries when they look for each other.
foreach(target usmm usmm_command usmm_torch)
  target_link_options(${target} PRIVATE LINKER:--disable-new-dtags)
endforeach()
set_target_properties(usmm PROPERTIES INSTALL_RPATH $ORIGIN)
# A wheel holds no symbolic links, so the library's file bears the name that the loader seeks.
set_target_properties(usmm PROPERTIES VERSION ${PROJECT_VERSION_MAJOR})
install(CODE "set(command [[$<TARGET_FILE:usmm_command>]])" COMPONENT Runtime)
install(CODE "set(hook [[$<TARGET_FILE:usmm_torch>]])" COMPONENT Runtime)
install(SCRIPT bundle_libraries.cmake COMPONENT Runtime)
