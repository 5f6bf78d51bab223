cmake_minimum_required(VERSION 3.22)

file(STRINGS include/attnkit/attnkit.h version_line REGEX "define AK_VERSION ")
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" version "${version_line}")
project(attnkit VERSION ${version} DESCRIPTION "Attention kernels for CPUs and GPUs" LANGUAGES C)

option(ATTNKIT_CUDA "Build the CUDA module where a toolkit is found" ON)
option(ATTNKIT_HIP "Build the HIP module where ROCm is found" ON)
option(ATTNKIT_EMULATOR "Also test the GPU kernels on the host, lane by lane" OFF)
option(ATTNKIT_TESTS "Build the tests where cmocka is found" ${PROJECT_IS_TOP_LEVEL})
option(ATTNKIT_TOOLS "Build the bench and the examples" ${PROJECT_IS_TOP_LEVEL})
option(ATTNKIT_WERROR "Treat warnings as errors" OFF)

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "The kind of build" FORCE)
endif()

set(CMAKE_C_STANDARD 11)
set(CMAKE_C_EXTENSIONS OFF)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
# The library looks for its modules beside itself.
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
set(CMAKE_BUILD_RPATH_USE_ORIGIN ON)

add_compile_definitions(_GNU_SOURCE)
add_compile_options("$<$<COMPILE_LANGUAGE:C>:-Wall;-Wextra;-Wpedantic;-Wshadow;-Wno-unused-parameter>")
if(ATTNKIT_WERROR)
  add_compile_options($<$<COMPILE_LANGUAGE:C>:-Werror> $<$<COMPILE_LANGUAGE:CUDA>:-Werror=all-warnings>)
endif()

include(GNUInstallDirs)
include(cmake/isa.cmake)
include(cmake/cuda.cmake)
include(cmake/hip.cmake)
include(cmake/transports.cmake)

set(ATTNKIT_GPU_SOURCES
  attention.cu backward.cu cache.cu decode.cu forward.cu merge.cu module.cu packing.cu scan.cu stage.cu step.cu tile_map.cu)
list(TRANSFORM ATTNKIT_GPU_SOURCES PREPEND ${PROJECT_SOURCE_DIR}/src/gpu/)

enable_testing()
add_subdirectory(src)
if(ATTNKIT_TOOLS OR ATTNKIT_TESTS)
  add_subdirectory(tests/harness)
endif()
if(ATTNKIT_TOOLS)
  add_subdirectory(bench)
  add_subdirectory(examples)
endif()
if(ATTNKIT_TESTS)
  add_subdirectory(tests)
endif()
