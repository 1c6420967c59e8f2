# Readers generated from the FlatBuffers schemas of ExecuTorch's files.
find_program(FLATC flatc)
find_path(FLATBUFFERS_INCLUDE_DIR flatbuffers/flatbuffers.h)
if(NOT FLATC OR NOT FLATBUFFERS_INCLUDE_DIR)
  pumice_missing(FlatBuffers "flatbuffers-compiler and libflatbuffers-dev" flatbuffers)
endif()

set(generated ${PROJECT_BINARY_DIR}/src/schemas)
file(GLOB schemas CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/frontends/schemas/*.fbs)
# At configure time, so that the headers are there for clang-tidy and no object waits for them.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${schemas} ${FLATC})
execute_process(COMMAND ${FLATC} --cpp --scoped-enums -o ${generated}/new ${schemas}
                COMMAND_ERROR_IS_FATAL ANY)
foreach(schema ${schemas})
  get_filename_component(name ${schema} NAME_WE)
  file(COPY_FILE ${generated}/new/${name}_generated.h ${generated}/${name}.h ONLY_IF_DIFFERENT)
endforeach()

# Usually the compiler searches there already, and then CMake adds no flag.
target_include_directories(pumice_core SYSTEM PRIVATE ${FLATBUFFERS_INCLUDE_DIR})
