find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
                OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_core NB_STATIC NB_SUPPRESS_WARNINGS bindings.cpp)
target_link_libraries(_core PRIVATE pumice_core)
install(TARGETS _core LIBRARY DESTINATION pumice COMPONENT python EXCLUDE_FROM_ALL)
install(TARGETS pumice_cli RUNTIME DESTINATION pumice/bin COMPONENT python EXCLUDE_FROM_ALL)
