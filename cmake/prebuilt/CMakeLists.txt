# Makes the wheel from a build folder that is already there, for `./dev wheel`.
cmake_minimum_required(VERSION 3.25)
project(pumice_prebuilt LANGUAGES NONE)

add_custom_target(_core)
add_custom_target(pumice_cli)
install(SCRIPT ${PUMICE_BUILD_DIR}/python/cmake_install.cmake COMPONENT python)
