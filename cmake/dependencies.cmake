# Every library that Pumice needs, from conda-forge, Debian, Homebrew or vcpkg.
set(THREADS_PREFER_PTHREAD_FLAG ON)  # As other packages ask, or a second configuring changes the flags.
find_package(Threads REQUIRED)
set(CMAKE_FIND_FRAMEWORK LAST)  # Mono's has old headers of libpng and libjpeg.

function(pumice_missing what debian conda)
  message(FATAL_ERROR "${what} was not found. Install ${debian} (Debian, Ubuntu) or ${conda} "
                      "(conda-forge), or run ./dev, which does so. docs/building.md has the "
                      "packages for Windows and macOS.")
endfunction()

macro(pumice_find name debian conda)
  find_package(${name} QUIET ${ARGN})
  if(NOT ${name}_FOUND)
    pumice_missing(${name} "${debian}" ${conda})
  endif()
endmacro()

pumice_find(Eigen3 libeigen3-dev eigen CONFIG)
pumice_find(fmt libfmt-dev fmt CONFIG)
pumice_find(glslang glslang-dev glslang CONFIG)
pumice_find(nlohmann_json nlohmann-json3-dev nlohmann_json CONFIG)

# Debian's CMake package of libzip fails unless its programs are installed too.
if(CMAKE_SYSTEM_NAME STREQUAL Linux AND NOT VCPKG_TOOLCHAIN)
  find_package(PkgConfig QUIET)
  if(PKG_CONFIG_FOUND)
    pkg_check_modules(LIBZIP QUIET IMPORTED_TARGET libzip)
  endif()
endif()
if(TARGET PkgConfig::LIBZIP)
  add_library(libzip::zip ALIAS PkgConfig::LIBZIP)
else()
  find_package(ZLIB QUIET)  # An older static libzip names it without finding it.
  pumice_find(libzip "libzip-dev and pkg-config" libzip CONFIG)
endif()

# A compiler such as conda's comes with a libstdc++ of its own.
cmake_path(APPEND CMAKE_CXX_COMPILER ../../lib/libstdc++.so.6 OUTPUT_VARIABLE runtime)
cmake_path(NORMAL_PATH runtime)
if(EXISTS ${runtime} AND NOT runtime MATCHES "^(/usr)?/lib")
  set(PUMICE_OWN_CXX_RUNTIME ${runtime})
endif()

# Only the headers: the loader is opened at run time, so that the CPU path works without one.
find_path(VULKAN_INCLUDE_DIR vulkan/vulkan_core.h)
if(NOT VULKAN_INCLUDE_DIR)
  pumice_missing("The Vulkan headers" libvulkan-dev libvulkan-headers)
endif()

file(STRINGS ${VULKAN_INCLUDE_DIR}/vulkan/vulkan_core.h matrix_extension
     REGEX "define VK_KHR_cooperative_matrix 1")
if(matrix_extension AND glslang_VERSION VERSION_GREATER_EQUAL 13)
  set(PUMICE_COOPERATIVE_MATRIX 1)
else()
  set(PUMICE_COOPERATIVE_MATRIX 0)
  message(WARNING "glslang ${glslang_VERSION} or these Vulkan headers predate cooperative "
                  "matrices, so this build cannot use a GPU's matrix units. The packages in "
                  "environment.yml can.")
endif()
file(STRINGS ${VULKAN_INCLUDE_DIR}/vulkan/vulkan_core.h bfloat16_extension
     REGEX "define VK_KHR_shader_bfloat16 1")
if(bfloat16_extension AND glslang_VERSION VERSION_GREATER_EQUAL 15.3)
  set(PUMICE_BFLOAT16_MATRICES 1)
else()
  set(PUMICE_BFLOAT16_MATRICES 0)
endif()
