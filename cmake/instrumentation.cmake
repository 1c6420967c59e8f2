# What measuring needs: benchmark suites, build identity, sanitizers and Tracy.

# The build types ASan and TSan. A program that links the library must link the sanitizer too.
set(ASAN_FLAGS -fsanitize=address,undefined -fno-sanitize-recover=undefined)
set(TSAN_FLAGS -fsanitize=thread)
string(TOUPPER "${CMAKE_BUILD_TYPE}" build_type)
if(build_type MATCHES "^[AT]SAN$")
  list(JOIN ${build_type}_FLAGS " " flags)
  set(CMAKE_CXX_FLAGS_${build_type} "-O1 -g1 -fno-omit-frame-pointer ${flags}" CACHE STRING "" FORCE)
  target_link_options(pumice INTERFACE ${${build_type}_FLAGS})
endif()
