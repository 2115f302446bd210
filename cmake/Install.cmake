# What `cmake --install` and `cpack` deliver. The Runtime component is what a program needs to run.

include(CMakePackageConfigHelpers)

if(USMM_SHARED)
  set(usmm_pkg_config_libs "")
  set(usmm_pkg_config_requires "")
else()
  # A static library leaves its own dependencies to the program that links it.
  get_target_property(usmm_needs usmm_objects LINK_LIBRARIES)
  list(FILTER usmm_needs EXCLUDE REGEX "^::@|^\\$<")
  foreach(library IN LISTS usmm_needs)
    target_link_libraries(usmm INTERFACE $<INSTALL_INTERFACE:$<LINK_ONLY:${library}>>)
  endforeach()
  list(FILTER usmm_needs INCLUDE REGEX "^absl::")
  list(TRANSFORM usmm_needs REPLACE "::" "_")
  list(JOIN usmm_needs ", " usmm_pkg_config_requires)
  set(usmm_pkg_config_libs "-lstdc++ -lm -ldl -pthread")
endif()

install(TARGETS usmm EXPORT usmm-targets
  LIBRARY COMPONENT Runtime NAMELINK_COMPONENT Development
  ARCHIVE COMPONENT Development)
install(DIRECTORY include/usmm TYPE INCLUDE COMPONENT Development)

if(TARGET usmm_command)
  file(RELATIVE_PATH usmm_bin_to_lib ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
  set_property(TARGET usmm_command APPEND PROPERTY INSTALL_RPATH $ORIGIN/${usmm_bin_to_lib})
  install(TARGETS usmm_command COMPONENT Runtime)
  install(DIRECTORY traces DESTINATION ${CMAKE_INSTALL_DATADIR}/usmm COMPONENT Documentation)
  install(DIRECTORY docs/ DESTINATION ${CMAKE_INSTALL_DATADIR}/doc/usmm COMPONENT Documentation)
endif()

# Both ways to find the library work out the prefix from their own place, so it can be moved.
set(usmm_cmake_dir ${CMAKE_INSTALL_LIBDIR}/cmake/usmm)
configure_package_config_file(cmake/usmm-config.cmake.in usmm-config.cmake
  INSTALL_DESTINATION ${usmm_cmake_dir})
write_basic_package_version_file(usmm-config-version.cmake COMPATIBILITY SameMajorVersion)
install(EXPORT usmm-targets NAMESPACE usmm:: DESTINATION ${usmm_cmake_dir} COMPONENT Development)
install(FILES ${PROJECT_BINARY_DIR}/usmm-config.cmake ${PROJECT_BINARY_DIR}/usmm-config-version.cmake
  DESTINATION ${usmm_cmake_dir} COMPONENT Development)

file(RELATIVE_PATH usmm_pkg_config_to_include
  ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(cmake/usmm.pc.in usmm.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/usmm.pc
  DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig COMPONENT Development)

if(PROJECT_IS_TOP_LEVEL)
  set(CPACK_GENERATOR DEB)
  set(CPACK_PACKAGE_CONTACT "The usmm project")
  set(CPACK_PACKAGE_DESCRIPTION "The library, its C and C++ headers, and the usmm command.")
  set(CPACK_STRIP_FILES ON)
  set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
  set(CPACK_DEBIAN_PACKAGE_SECTION libdevel)
  set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
  set(CPACK_DEBIAN_PACKAGE_GENERATE_SHLIBS ON)
  set(CPACK_DEBIAN_PACKAGE_GENERATE_SHLIBS_POLICY ">=")
  include(CPack)
endif()
