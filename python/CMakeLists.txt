pumice_find(Python python3-dev python COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
                OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
pumice_find(nanobind "nanobind with pip" nanobind CONFIG)

nanobind_add_module(_core NB_STATIC NB_SUPPRESS_WARNINGS arrays.cpp bindings.cpp files.cpp watching.cpp)
target_link_libraries(_core PRIVATE pumice_core)
set_target_properties(_core PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON UNITY_BUILD ON)
if(PUMICE_OWN_CXX_RUNTIME)
  # A wheel meets the system's libstdc++, which may be older than this compiler's.
  foreach(target _core pumice_cli)
    target_link_options(${target} PRIVATE -static-libstdc++ LINKER:--exclude-libs,libstdc++.a)
  endforeach()
endif()

install(TARGETS _core LIBRARY DESTINATION pumice COMPONENT python EXCLUDE_FROM_ALL)
install(TARGETS pumice_cli RUNTIME DESTINATION pumice/bin COMPONENT python EXCLUDE_FROM_ALL)
if(CMAKE_SYSTEM_NAME STREQUAL Linux)
  install(SCRIPT ../cmake/bundle.cmake COMPONENT python EXCLUDE_FROM_ALL)
endif()
