# Runs once the Python package is installed. Libraries from outside the system's own folders, such
# as conda's, are copied into it. They get new names, or the loader would mistake them for
# whatever the process has already loaded under the old ones.
cmake_policy(VERSION 3.25)
set(package $ENV{DESTDIR}${CMAKE_INSTALL_PREFIX}/pumice)
file(GLOB extension ${package}/_core*.so)
file(GET_RUNTIME_DEPENDENCIES MODULES ${extension} EXECUTABLES ${package}/bin/pumice
  RESOLVED_DEPENDENCIES_VAR libraries
  # A process can have only one of each of these, and the graphics driver needs the system's.
  PRE_EXCLUDE_REGEXES "^ld-" "^lib(c|m|dl|rt|pthread|gcc_s|stdc\\+\\+)\\.so"
  POST_EXCLUDE_REGEXES "^(/usr)?/lib")
if(NOT libraries)
  return()
endif()

# The loader is opened at run time, and this copy only where the system has none.
list(GET libraries 0 neighbour)
cmake_path(REPLACE_FILENAME neighbour libvulkan.so.1 OUTPUT_VARIABLE loader)
if(EXISTS ${loader})
  list(APPEND libraries ${loader})
endif()

find_program(patchelf patchelf)
if(NOT patchelf)
  message(FATAL_ERROR "patchelf is needed to bundle ${libraries}. Install patchelf.")
endif()
function(patch file)
  execute_process(COMMAND ${patchelf} ${ARGN} ${file} COMMAND_ERROR_IS_FATAL ANY)
endfunction()

file(MAKE_DIRECTORY ${package}/lib)
foreach(library IN LISTS libraries)
  cmake_path(GET library FILENAME name)
  file(COPY_FILE ${library} ${package}/lib/pumice-${name})
  patch(${package}/lib/pumice-${name} --set-soname pumice-${name})
  list(APPEND copies ${package}/lib/pumice-${name})
  list(APPEND renames --replace-needed ${name} pumice-${name})
endforeach()
foreach(file IN LISTS copies extension ITEMS ${package}/bin/pumice)
  cmake_path(GET file PARENT_PATH folder)
  file(RELATIVE_PATH way ${folder} ${package}/lib)
  patch(${file} ${renames})
  patch(${file} --force-rpath --set-rpath $ORIGIN/${way})
endforeach()
