# Cross-compiles for 64-bit Arm Linux, with the libraries of CMAKE_SYSROOT or else the system's Arm packages.
set(CMAKE_SYSTEM_NAME Linux)
set(CMAKE_SYSTEM_PROCESSOR aarch64)
set(CMAKE_C_COMPILER aarch64-linux-gnu-gcc)
set(CMAKE_CXX_COMPILER aarch64-linux-gnu-g++)
set(CMAKE_CROSSCOMPILING_EMULATOR qemu-aarch64)
set(ENV{PKG_CONFIG_LIBDIR} ${CMAKE_SYSROOT}/usr/lib/aarch64-linux-gnu/pkgconfig:${CMAKE_SYSROOT}/usr/share/pkgconfig)
set(ENV{PKG_CONFIG_SYSROOT_DIR} ${CMAKE_SYSROOT})
set(PKG_CONFIG_ARGN --dont-define-prefix)  # or the sysroot may come twice
if(CMAKE_SYSROOT OR CMAKE_FIND_ROOT_PATH)
  include(${CMAKE_CURRENT_LIST_DIR}/only_the_root.cmake)
endif()
