cmake_minimum_required(VERSION 3.25)
project(classify_in_c LANGUAGES C)

find_package(pumice REQUIRED)
add_executable(classify_in_c classify.c)
target_link_libraries(classify_in_c PRIVATE pumice::pumice)
set_target_properties(classify_in_c PROPERTIES C_STANDARD 99 C_EXTENSIONS OFF)
