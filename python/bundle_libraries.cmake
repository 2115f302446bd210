# Copies into the wheel the libraries that `command`, `hook` and libusmm need, except for the C and
# C++ runtimes, which the process must share with PyTorch.
file(GET_RUNTIME_DEPENDENCIES
  EXECUTABLES ${command}
  LIBRARIES ${hook}
  RESOLVED_DEPENDENCIES_VAR libraries
  PRE_EXCLUDE_REGEXES "^ld-linux" "^lib(c|dl|gcc_s|m|pthread|rt|stdc\\+\\+)\\.so")
list(FILTER libraries EXCLUDE REGEX "/libusmm\\.so")
foreach(library IN LISTS libraries)
  cmake_path(GET library FILENAME name)
  file(REAL_PATH ${library} file)
  file(INSTALL ${file} DESTINATION ${CMAKE_INSTALL_PREFIX}/lib RENAME ${name})
endforeach()
