cmake_minimum_required(VERSION 3.25)
project(generate LANGUAGES CXX)

find_package(pumice REQUIRED)
add_executable(generate generate.cpp)
target_link_libraries(generate PRIVATE pumice::pumice)
