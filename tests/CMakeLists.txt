find_package(GTest REQUIRED)
add_subdirectory(conformance)
add_subdirectory(tools)
add_subdirectory(sim)
