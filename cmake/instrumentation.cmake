# What measuring needs: sanitizers and Tracy.
option(PUMICE_TRACY "Send zones of the host and the GPU to the Tracy profiler" OFF)

if(PUMICE_TRACY)
  find_package(Tracy QUIET CONFIG GLOBAL)
  if(NOT Tracy_FOUND)
    message(FATAL_ERROR "PUMICE_TRACY needs Tracy's client: tracy-profiler-client on conda-forge.")
  endif()
  # One file sees Tracy, so that switching it rebuilds no other.
  target_link_libraries(pumice_core INTERFACE $<LINK_ONLY:Tracy::TracyClient>)
  set_source_files_properties(src/runtime/tracy_zones.cpp TARGET_DIRECTORY pumice_core PROPERTIES
    INCLUDE_DIRECTORIES $<TARGET_PROPERTY:Tracy::TracyClient,INTERFACE_INCLUDE_DIRECTORIES>
    COMPILE_DEFINITIONS $<TARGET_PROPERTY:Tracy::TracyClient,INTERFACE_COMPILE_DEFINITIONS>)
endif()

# The build types ASan and TSan. A program that links the library must link the sanitizer too.
set(ASAN_FLAGS -fsanitize=address,undefined -fno-sanitize-recover=undefined)
set(TSAN_FLAGS -fsanitize=thread)
string(TOUPPER "${CMAKE_BUILD_TYPE}" build_type)
if(build_type MATCHES "^[AT]SAN$")
  list(JOIN ${build_type}_FLAGS " " flags)
  set(CMAKE_CXX_FLAGS_${build_type} "-O1 -g1 -fno-omit-frame-pointer ${flags}" CACHE STRING "" FORCE)
  target_link_options(pumice INTERFACE ${${build_type}_FLAGS})
  # Eigen's unrolled products would take minutes to compile for each instruction set.
  set_source_files_properties(src/backends/cpu/simd.cpp TARGET_DIRECTORY pumice_core
    PROPERTIES COMPILE_OPTIONS "-O1;-g0;-fno-sanitize=undefined;-fno-sanitize-address-use-after-scope")
  # glslang is built without type information.
  set_source_files_properties(src/backends/vulkan/spirv.cpp TARGET_DIRECTORY pumice_core
    PROPERTIES COMPILE_OPTIONS -fno-sanitize=vptr)
endif()
