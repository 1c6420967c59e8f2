set(description ${CMAKE_CURRENT_BINARY_DIR}/build.cpp)
add_custom_target(describe_build BYPRODUCTS ${description} VERBATIM
  COMMAND ${CMAKE_COMMAND} -DSOURCE=${PROJECT_SOURCE_DIR} -DOUTPUT=${description} -DTYPE=$<CONFIG>
          "-DCOMPILER=${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}"
          -DLTO=$<BOOL:${CMAKE_INTERPROCEDURAL_OPTIMIZATION}>
          -P ${PROJECT_SOURCE_DIR}/cmake/describe_build.cmake)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(pumice_cli ${sources} ${description})
target_include_directories(pumice_cli PRIVATE .)
set_target_properties(pumice_cli PROPERTIES
  OUTPUT_NAME pumice RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
target_link_libraries(pumice_cli PRIVATE pumice_core CLI11::CLI11 PkgConfig::libpng PkgConfig::libjpeg)
# Parsing arguments is slow to optimise and takes no time to run.
set_source_files_properties(main.cpp bench.cpp PROPERTIES COMPILE_OPTIONS -O0)
