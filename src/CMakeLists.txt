file(GLOB_RECURSE templates CONFIGURE_DEPENDS kernels/*.glsl)
pumice_embed(${CMAKE_CURRENT_BINARY_DIR}/embedded_glsl.h ${templates})
pumice_embed(${CMAKE_CURRENT_BINARY_DIR}/embedded_plan_page.h ${CMAKE_CURRENT_SOURCE_DIR}/reports/plan_page.html)
include(../cmake/targets.cmake)

# The library, the command and the tests share one set of objects.
add_library(pumice_core STATIC)
pumice_add_folders(pumice_core
  ops frontends compiler kernels runtime reports ir backends/vulkan backends/cpu device base)
pumice_add_system(pumice_core)
target_sources(pumice_core PRIVATE api/model.cpp)
target_include_directories(pumice_core PUBLIC . ../include)
target_include_directories(pumice_core SYSTEM PUBLIC ${VULKAN_INCLUDE_DIR} ${CMAKE_CURRENT_BINARY_DIR})
target_compile_definitions(pumice_core PUBLIC
  $<$<BOOL:${WIN32}>:PUMICE_BUILDING> PUMICE_VERSION="${PROJECT_VERSION}" PUMICE_COOPERATIVE_MATRIX=${PUMICE_COOPERATIVE_MATRIX}
  PUMICE_BFLOAT16_MATRICES=${PUMICE_BFLOAT16_MATRICES})
target_link_libraries(pumice_core
  PUBLIC fmt::fmt nlohmann_json::nlohmann_json
  PRIVATE libzip::zip glslang::glslang glslang::SPIRV glslang::glslang-default-resource-limits
          Threads::Threads ${CMAKE_DL_LIBS} $<$<BOOL:${WIN32}>:synchronization>)

# The CPU's inner loops, once for each instruction set; the best is chosen at run time.
function(pumice_add_simd_loops name)
  add_library(simd_${name} OBJECT backends/cpu/simd.cpp backends/cpu/simd_weights.cpp)
  target_include_directories(simd_${name} PRIVATE .)
  target_compile_definitions(simd_${name} PRIVATE 
    PUMICE_SIMD_NAME=k${name}Loops PUMICE_WEIGHT_LOOPS=k${name}WeightLoops Eigen=Eigen${name})
  target_compile_options(simd_${name} PRIVATE ${PUMICE_LOOP_FLAGS} ${ARGN})
  target_link_libraries(simd_${name} PRIVATE Eigen3::Eigen)
  target_sources(pumice_core PRIVATE $<TARGET_OBJECTS:simd_${name}>)
endfunction()

pumice_add_simd_loops(Baseline)
# The compiler is asked, since it may build for another processor than the system's.
include(CheckCXXSymbolExists)
check_cxx_symbol_exists(__x86_64__ "" PUMICE_IS_X86_64)
if(PUMICE_IS_X86_64 OR CMAKE_CXX_COMPILER_ARCHITECTURE_ID STREQUAL x64)
  pumice_add_simd_loops(Avx2 ${PUMICE_AVX2_FLAGS})
  pumice_add_simd_loops(Avx512 ${PUMICE_AVX512_FLAGS})
endif()

add_library(decompositions OBJECT backends/cpu/decompositions.cpp)
target_include_directories(decompositions PRIVATE . ../include)
# They run seldom, and take several times as long to compile with Eigen's vector code.
target_compile_definitions(decompositions PRIVATE Eigen=EigenScalar EIGEN_DONT_VECTORIZE)
target_link_libraries(decompositions PRIVATE Eigen3::Eigen fmt::fmt)
target_sources(pumice_core PRIVATE $<TARGET_OBJECTS:decompositions>)

add_library(pumice_c_api OBJECT)
pumice_add_folders(pumice_c_api api/c)
target_link_libraries(pumice_c_api PUBLIC pumice_core)

# What outside projects link: it exports only what the public headers declare.
add_library(pumice SHARED $<TARGET_OBJECTS:pumice_c_api>)
add_library(pumice::pumice ALIAS pumice)
target_link_libraries(pumice PRIVATE pumice_core)
if(NOT WIN32 AND NOT APPLE)
  target_link_options(pumice PRIVATE LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/api/exports.map)
  set_property(TARGET pumice PROPERTY LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/api/exports.map)
elseif(MSVC)
  target_compile_options(pumice INTERFACE $<$<COMPILE_LANG_AND_ID:CXX,MSVC>:/wd4251>)
endif()
target_include_directories(pumice INTERFACE
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:include>)
target_compile_features(pumice INTERFACE cxx_std_20)
set_target_properties(pumice PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
