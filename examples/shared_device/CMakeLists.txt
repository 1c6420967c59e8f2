cmake_minimum_required(VERSION 3.25)
project(shared_device LANGUAGES C)

find_package(pumice REQUIRED)
find_package(Vulkan REQUIRED)
add_executable(shared_device shared_device.c renderer.c)
target_link_libraries(shared_device PRIVATE pumice::pumice Vulkan::Vulkan)
set_target_properties(shared_device PROPERTIES C_STANDARD 99 C_EXTENSIONS OFF)
