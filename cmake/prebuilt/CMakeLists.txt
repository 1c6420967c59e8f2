# Makes the wheel from a build folder that is already there, for `./dev wheel`.
cmake_minimum_required(VERSION 3.25)
project(pumice_prebuilt LANGUAGES NONE)

add_custom_target(_core)
add_custom_target(pumice_cli)
install(SCRIPT ${PUMICE_BUILD_DIR}/cmake_install.cmake COMPONENT python)
# This wheel may be passed on.
install(CODE [[
  set(package ${CMAKE_INSTALL_PREFIX}/pumice)
  if(EXISTS ${package}/lib AND NOT EXISTS ${package}/licences/glslang)
    message(FATAL_ERROR "The licences of the bundled libraries are no longer in conda's package "
                        "cache. Remove .dev/conda, so that ./dev fetches them again.")
  endif()
]] COMPONENT python)
