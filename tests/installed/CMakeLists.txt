cmake_minimum_required(VERSION 3.25)
project(every_function LANGUAGES CXX)

find_package(pumice REQUIRED)
add_executable(every_function every_function.cpp)
target_link_libraries(every_function PRIVATE pumice::pumice)
