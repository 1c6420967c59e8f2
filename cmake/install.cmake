# `cmake --install` gives the command, and a package for find_package(pumice).
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/pumice)
set_target_properties(pumice pumice_cli PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
if(PUMICE_OWN_CXX_RUNTIME)
  # So that a project whose compiler is older can link too.
  target_link_libraries(pumice INTERFACE ${PUMICE_OWN_CXX_RUNTIME})
endif()
install(TARGETS pumice EXPORT pumice)
install(TARGETS pumice_cli)
install(DIRECTORY include/pumice TYPE INCLUDE)
install(EXPORT pumice NAMESPACE pumice:: FILE pumice-config.cmake DESTINATION ${package_dir})
write_basic_package_version_file(pumice-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/pumice-config-version.cmake DESTINATION ${package_dir})
