# Each file in targets/ becomes fuzz_NAME. With PUMICE_BUILD_FUZZERS it is a libFuzzer program;
# otherwise it is a test that runs on a few thousand seeded inputs, so that it keeps working.
if(PUMICE_BUILD_FUZZERS)
  # Only the code that meets a file's contents first, which is half of the time to build.
  get_target_property(loops pumice_core SOURCES)
  list(FILTER loops INCLUDE REGEX TARGET_OBJECTS)
  add_library(fuzzed STATIC ${loops})
  pumice_add_folders(fuzzed ../src/base ../src/ir ../src/frontends ../src/ops ../src/backends/cpu)
  pumice_add_system(fuzzed)
  add_library(json_mutator OBJECT json_mutator.cpp)
  target_link_libraries(json_mutator PRIVATE nlohmann_json::nlohmann_json)
  target_include_directories(fuzzed PUBLIC $<TARGET_PROPERTY:pumice_core,INCLUDE_DIRECTORIES>)
  target_compile_definitions(fuzzed PUBLIC _GLIBCXX_ASSERTIONS)
  target_compile_options(fuzzed PUBLIC -O1 -gline-tables-only -UNDEBUG -Wno-unknown-warning-option
    -fsanitize=fuzzer-no-link,address,undefined -fno-sanitize-recover=undefined
    -fno-sanitize-coverage=stack-depth,indirect-calls)
  target_link_options(fuzzed PUBLIC -fsanitize=fuzzer,address,undefined)
  target_link_libraries(fuzzed PUBLIC fmt::fmt nlohmann_json::nlohmann_json libzip::zip)
else()
  add_library(fuzzed STATIC smoke.cpp)
  target_compile_options(fuzzed PUBLIC -O0)
  target_link_libraries(fuzzed PUBLIC pumice_core)
endif()

set(samples_readers examples/digits.pt2 examples/digit.npy)
set(samples_pte tests/pte/llama-vulkan.pte tests/pte/branches-plain.pte
  tests/pte/xnnpack/pictures-per_channel.pte tests/pte/xnnpack/linears-8da4w.pte
  tests/pte/quantized/static-vulkan.pte)

file(GLOB targets CONFIGURE_DEPENDS targets/*.cpp)
foreach(source IN LISTS targets)
  cmake_path(GET source STEM name)
  add_executable(fuzz_${name} ${source})
  target_include_directories(fuzz_${name} PRIVATE .)
  target_link_libraries(fuzz_${name} PRIVATE fuzzed)
  if(PUMICE_BUILD_FUZZERS)
    target_link_libraries(fuzz_${name} PRIVATE json_mutator)
  else()
    add_test(NAME fuzz_${name} COMMAND fuzz_${name} ${samples_${name}}
             WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
  endif()
endforeach()
