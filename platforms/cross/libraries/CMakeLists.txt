# The libraries whose own CMake files do not serve: Debian's zlib lacks its files for Windows,
# libpng's runs programs while it builds, and of fmt there are only the headers.
cmake_minimum_required(VERSION 3.25)
project(libraries LANGUAGES C CXX)

file(GLOB zlib_sources ${ZLIB_SOURCE}/*.c)
list(FILTER zlib_sources EXCLUDE REGEX "/gz[a-z]+\\.c$")
add_library(z STATIC ${zlib_sources})
target_include_directories(z PUBLIC ${ZLIB_SOURCE})

file(GLOB png_sources ${PNG_SOURCE}/png*.c)
list(FILTER png_sources EXCLUDE REGEX "pngtest")
file(COPY_FILE ${PNG_SOURCE}/scripts/pnglibconf.h.prebuilt ${PNG_SOURCE}/pnglibconf.h)
add_library(png STATIC ${png_sources})
target_compile_definitions(png PRIVATE PNG_ARM_NEON_OPT=0)
target_link_libraries(png PRIVATE z)

install(TARGETS z png)
install(FILES ${ZLIB_SOURCE}/zlib.h ${ZLIB_SOURCE}/zconf.h ${PNG_SOURCE}/png.h ${PNG_SOURCE}/pngconf.h
  ${PNG_SOURCE}/pnglibconf.h TYPE INCLUDE)

add_library(fmt INTERFACE)
target_compile_definitions(fmt INTERFACE FMT_HEADER_ONLY)
install(TARGETS fmt EXPORT fmt INCLUDES DESTINATION include)
install(EXPORT fmt NAMESPACE fmt:: FILE fmt-config.cmake DESTINATION lib/cmake/fmt)
