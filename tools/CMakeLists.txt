pumice_find(CLI11 libcli11-dev cli11 CONFIG)
pumice_find(tomlplusplus libtomlplusplus-dev tomlplusplus CONFIG)
pumice_find(JPEG libjpeg-dev libjpeg-turbo)
pumice_find(PNG libpng-dev libpng)

pumice_embed(${CMAKE_CURRENT_BINARY_DIR}/embedded_trend_page.h ${CMAKE_CURRENT_SOURCE_DIR}/gate/trend_page.html)

add_library(pumice_measuring OBJECT)
pumice_add_folders(pumice_measuring check images timing)
target_include_directories(pumice_measuring PUBLIC ${PROJECT_SOURCE_DIR})
target_link_libraries(pumice_measuring PUBLIC pumice_core PNG::PNG JPEG::JPEG)

set(description ${CMAKE_CURRENT_BINARY_DIR}/build.cpp)
add_custom_target(describe_build BYPRODUCTS ${description} VERBATIM
  COMMAND ${CMAKE_COMMAND} -DSOURCE=${PROJECT_SOURCE_DIR} -DOUTPUT=${description} -DTYPE=$<CONFIG>
          "-DCOMPILER=${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}"
          -DLTO=$<BOOL:${CMAKE_INTERPROCEDURAL_OPTIMIZATION}>
          -P ${PROJECT_SOURCE_DIR}/cmake/describe_build.cmake)

add_executable(pumice_cli ${description})
pumice_add_folders(pumice_cli cli gate)
target_include_directories(pumice_cli SYSTEM PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(pumice_cli PRIVATE pumice_measuring CLI11::CLI11 tomlplusplus::tomlplusplus)
# Parsing arguments and arranging results are slow to optimise, and take no time to run.
target_compile_options(pumice_cli PRIVATE ${PUMICE_UNOPTIMISED_FLAGS})
set_target_properties(pumice_cli PROPERTIES
  OUTPUT_NAME pumice RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)

if(WIN32)
  enable_language(RC)
  target_sources(pumice_cli PRIVATE cli/pumice.rc)
  # The stack is as large as on other systems, for expressions at the limit of their depth.
  target_link_options(pumice_cli PRIVATE "$<IF:$<BOOL:${MSVC}>,/MANIFEST:NO;/STACK:8388608,LINKER:--stack=8388608>")
endif()
