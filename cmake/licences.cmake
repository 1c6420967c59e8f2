# Puts the licences of the libraries into wheels and archives, from conda's or vcpkg's own records.
# A build from the system's packages is for its own machine, and gets only Pumice's.
cmake_path(GET FLATBUFFERS_INCLUDE_DIR PARENT_PATH library_prefix)

# `kind` is FILES, or DIRECTORY for a `path` that ends in a slash.
function(pumice_install_licence name kind path)
  install(${kind} ${path} DESTINATION pumice/licences/${name} OPTIONAL COMPONENT python EXCLUDE_FROM_ALL)
  install(${kind} ${path} DESTINATION share/pumice/licences/${name} OPTIONAL COMPONENT licences
          EXCLUDE_FROM_ALL)
endfunction()

function(pumice_install_conda_licences)
  set(waiting ${ARGN})
  while(waiting)
    list(POP_FRONT waiting name)
    file(GLOB records ${library_prefix}/conda-meta/${name}-*.json)
    list(FILTER records INCLUDE REGEX "/${name}-[^-]+-[^-]+$")
    # Of what libraries depend on, these are not passed on, or have an exception for that.
    if(NOT records OR name IN_LIST done OR name MATCHES "^(python|libgcc|libstdcxx|ca-certificates)")
      continue()
    endif()
    list(APPEND done ${name})
    file(READ ${records} record)
    string(JSON folder ERROR_VARIABLE unrecorded GET "${record}" extracted_package_dir)
    pumice_install_licence(${name} DIRECTORY ${folder}/info/licenses/)
    string(JSON needs GET "${record}" depends)
    string(REGEX MATCHALL "\"[a-z][a-z0-9_.-]*" needs "${needs}")
    string(REPLACE "\"" "" needs "${needs}")
    list(APPEND waiting ${needs})
  endwhile()
endfunction()

pumice_install_licence(. FILES "${PROJECT_SOURCE_DIR}/LICENSE;${PROJECT_SOURCE_DIR}/release/NOTICE")
if(VCPKG_TOOLCHAIN)
  file(GLOB copyrights ${library_prefix}/share/*/copyright)
  list(FILTER copyrights EXCLUDE REGEX "/vcpkg-[^/]+/copyright$")
  foreach(copyright IN LISTS copyrights)
    string(REGEX REPLACE ".*/([^/]+)/copyright$" "\\1" name ${copyright})
    pumice_install_licence(${name} FILES ${copyright})
  endforeach()
else()
  pumice_install_conda_licences(cli11 eigen flatbuffers fmt glslang libjpeg-turbo libpng
    libvulkan-headers libvulkan-loader libzip nanobind nlohmann_json tomlplusplus)
endif()
if(nanobind_DIR)
  file(GLOB from_pip ${nanobind_DIR}/../../nanobind-*.dist-info/licenses/LICENSE)
  pumice_install_licence(nanobind FILES "${from_pip}")
endif()
