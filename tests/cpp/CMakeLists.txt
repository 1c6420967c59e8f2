pumice_find(GTest libgtest-dev gtest CONFIG)

add_executable(pumice_tests)
pumice_add_folders(pumice_tests .)
target_link_libraries(pumice_tests PRIVATE util pumice_c_api pumice_measuring GTest::gtest_main)
target_compile_definitions(pumice_tests PRIVATE PUMICE_EXAMPLES="${PROJECT_SOURCE_DIR}/examples"
  PUMICE_TEST_PROGRAMS="${PROJECT_SOURCE_DIR}/tests/pte")
target_compile_options(pumice_tests PRIVATE -O0)
# conda-forge builds GoogleTest against its newest libstdc++, which is the one found at run time.
target_link_options(pumice_tests PRIVATE LINKER:--allow-shlib-undefined)

# Programs that tests run. The Python tests find them beside the command.
foreach(tool print_pipelines print_plans run_tiles wake_threads)
  add_executable(pumice_${tool} ../tools/${tool}.cpp)
  target_link_libraries(pumice_${tool} PRIVATE pumice_core)
  target_compile_options(pumice_${tool} PRIVATE -O0)
  set_target_properties(pumice_${tool} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
endforeach()

add_test(NAME wake_threads COMMAND pumice_wake_threads)
set_tests_properties(wake_threads PROPERTIES TIMEOUT 120)

add_test(NAME pumice_tests COMMAND pumice_tests)
set(faults "Validation Error" "a fault in Pumice")
set(under_the_layers VK_INSTANCE_LAYERS=VK_LAYER_KHRONOS_validation
  VK_LAYER_SETTINGS_PATH=${PROJECT_SOURCE_DIR}/tests/vk_layer_settings.txt
  PUMICE_CACHE_DIR=${CMAKE_CURRENT_BINARY_DIR}/cache)
set_tests_properties(pumice_tests PROPERTIES
  FAIL_REGULAR_EXPRESSION "${faults}" ENVIRONMENT "${under_the_layers}")

# The installed package, used as an outside project would.
set(prefix ${CMAKE_CURRENT_BINARY_DIR}/installed)
add_test(NAME install COMMAND ${CMAKE_COMMAND} --install ${PROJECT_BINARY_DIR} --prefix ${prefix})
set_tests_properties(install PROPERTIES FIXTURES_SETUP installed)
function(pumice_add_outside_project program folder)
  add_test(NAME ${program} COMMAND ${CMAKE_CTEST_COMMAND}
    --build-and-test ${PROJECT_SOURCE_DIR}/${folder} ${CMAKE_CURRENT_BINARY_DIR}/${program}
    --build-generator ${CMAKE_GENERATOR}
    --build-options -Dpumice_ROOT=${prefix} "-DCMAKE_PREFIX_PATH=${CMAKE_PREFIX_PATH}" --no-warn-unused-cli
      -DCMAKE_CXX_COMPILER=${CMAKE_CXX_COMPILER} "-DCMAKE_CXX_FLAGS=${CMAKE_CXX_FLAGS}"
      -DCMAKE_C_COMPILER=${CMAKE_C_COMPILER} "-DCMAKE_C_FLAGS=-Wall -Wextra -Wpedantic -Werror"
    --test-command ${program} ${PROJECT_SOURCE_DIR}/examples/digits.pt2)
  set_tests_properties(${program} PROPERTIES FIXTURES_REQUIRED installed
    FAIL_REGULAR_EXPRESSION "${faults}" ENVIRONMENT "${under_the_layers}")
endfunction()
pumice_add_outside_project(classify examples/cpp)
pumice_add_outside_project(classify_in_c examples/c)
pumice_add_outside_project(shared_device examples/shared_device)
set_tests_properties(classify classify_in_c shared_device PROPERTIES PASS_REGULAR_EXPRESSION "a 1, says")
pumice_add_outside_project(every_function tests/installed)
