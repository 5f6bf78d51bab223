# Enables CUDA and sets ATTNKIT_HAS_CUDA, or says why not.
set(ATTNKIT_HAS_CUDA OFF)
if(NOT ATTNKIT_CUDA)
  message(STATUS "attnkit: CUDA left out: ATTNKIT_CUDA is OFF")
  return()
endif()

include(CheckLanguage)
check_language(CUDA)
if(NOT CMAKE_CUDA_COMPILER)
  message(STATUS "attnkit: CUDA left out: no working nvcc found (put it on PATH, or set CMAKE_CUDA_COMPILER)")
  unset(CMAKE_CUDA_COMPILER CACHE) # look again next time
  return()
endif()

# sm_80 code also runs on sm_86 and sm_89, and its PTX on GPUs after Hopper.
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --list-gpu-arch OUTPUT_VARIABLE known_architectures)
  set(architectures 75-real 80)
  if(known_architectures MATCHES "compute_90")
    list(APPEND architectures 90a-real)
  endif()
  set(CMAKE_CUDA_ARCHITECTURES ${architectures} CACHE STRING "The GPUs to compile for")
endif()
enable_language(CUDA)
if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12.5)
  message(STATUS "attnkit: CUDA left out: nvcc is ${CMAKE_CUDA_COMPILER_VERSION}, and 12.5 or later is needed")
  return()
endif()

set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
set(ATTNKIT_HAS_CUDA ON)
message(STATUS "attnkit: CUDA module for ${CMAKE_CUDA_ARCHITECTURES}")
