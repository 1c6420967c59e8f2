file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(pumice_cli ${sources})
set_target_properties(pumice_cli PROPERTIES
  OUTPUT_NAME pumice RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
target_link_libraries(pumice_cli PRIVATE pumice_core CLI11::CLI11 PkgConfig::libpng PkgConfig::libturbojpeg)
# Parsing arguments is slow to optimise and takes no time to run.
set_source_files_properties(main.cpp PROPERTIES COMPILE_OPTIONS -O0)
