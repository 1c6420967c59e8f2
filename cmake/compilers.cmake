# The flags that differ between compilers and systems.
if(MSVC)
  # /EHs, since a caller's exception may pass through C. The warnings are about narrowing, and
  # about the standard library's types as private members of an exported class.
  add_compile_options(/utf-8 /bigobj /permissive- /Zc:__cplusplus /W3 /wd4244 /wd4267 /wd4305 /wd4251
    $<$<CXX_COMPILER_ID:MSVC>:/Zc:preprocessor>)
  string(REPLACE /EHsc /EHs CMAKE_CXX_FLAGS "${CMAKE_CXX_FLAGS}")
  # With the second, a mutex also works under an older runtime, such as a host program's.
  add_compile_definitions(_CRT_SECURE_NO_WARNINGS _DISABLE_CONSTEXPR_MUTEX_CONSTRUCTOR)
  set(PUMICE_AVX2_FLAGS /arch:AVX2)
  set(PUMICE_AVX512_FLAGS /arch:AVX512)
else()
  set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
  # -Wpedantic finds the extensions that MSVC lacks.
  add_compile_options(-Wall -Wextra -Wpedantic -Wno-missing-field-initializers
    $<$<CXX_COMPILER_ID:GNU>:-Wno-dangling-reference>)
  set(PUMICE_UNOPTIMISED_FLAGS -O0)
  set(PUMICE_LOOP_FLAGS -O3 -fno-trapping-math -Wno-uninitialized)
  set(PUMICE_AVX2_FLAGS -mavx2 -mfma -mf16c)
  set(PUMICE_AVX512_FLAGS -mavx512f -mavx512dq -mfma -mf16c)
endif()

if(WIN32)
  add_compile_definitions(NOMINMAX WIN32_LEAN_AND_MEAN _WIN32_WINNT=0x0A00)
endif()
if(MINGW AND CMAKE_CXX_COMPILER_ID STREQUAL GNU)
  add_compile_options(-Wa,-mbig-obj)
  # GCC cannot align Windows's stack beyond 16 bytes, yet spills vectors as if it had.
  list(APPEND PUMICE_LOOP_FLAGS -Wa,-muse-unaligned-vector-move)
endif()
