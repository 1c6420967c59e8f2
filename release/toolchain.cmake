# Releases link every library statically, as vcpkg builds it. .dev/vcpkg is a clone of vcpkg.
if(CMAKE_HOST_WIN32)
  set(VCPKG_TARGET_TRIPLET x64-windows-static-md-release)
elseif(CMAKE_HOST_APPLE)
  set(VCPKG_TARGET_TRIPLET arm64-osx-release)
  # The one that the libraries are built for.
  set(CMAKE_OSX_DEPLOYMENT_TARGET $ENV{MACOSX_DEPLOYMENT_TARGET} CACHE STRING "" FORCE)
else()
  set(VCPKG_TARGET_TRIPLET x64-linux-release)
  if(CMAKE_HOST_SYSTEM_PROCESSOR STREQUAL aarch64)
    set(VCPKG_TARGET_TRIPLET arm64-linux-release)
  endif()
  # Or the extension would export them, and could be given PyTorch's fmt or zlib in their place.
  set(CMAKE_MODULE_LINKER_FLAGS_INIT -Wl,--exclude-libs,ALL)
endif()
set(VCPKG_HOST_TRIPLET ${VCPKG_TARGET_TRIPLET})
set(VCPKG_MANIFEST_DIR ${CMAKE_CURRENT_LIST_DIR})
# One place for the archive and all the wheels, so that the libraries are built once.
get_filename_component(VCPKG_INSTALLED_DIR ${CMAKE_CURRENT_LIST_DIR}/../.dev/vcpkg-installed ABSOLUTE)
include(${CMAKE_CURRENT_LIST_DIR}/../.dev/vcpkg/scripts/buildsystems/vcpkg.cmake)
