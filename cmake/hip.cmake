# Enables HIP and sets ATTNKIT_HAS_HIP, or says why not.
set(ATTNKIT_HAS_HIP OFF)

# Sets `target` up to compile src/gpu/ over AMD's tile, for `gpus` whose waves have so many lanes.
function(attnkit_compile_for_amd target lanes gpus)
  list(TRANSFORM gpus REPLACE ":.*" "")
  list(JOIN gpus "," gpus)
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
  target_compile_definitions(${target} PRIVATE
    AK_VENDOR_HEADER="hip/vendor.cuh" AK_LANES=${lanes} AK_TARGETS="${gpus}" ak=ak_wave${lanes})
endfunction()

if(NOT ATTNKIT_HIP)
  message(STATUS "attnkit: HIP left out: ATTNKIT_HIP is OFF")
  return()
endif()

if(NOT CMAKE_HIP_COMPILER AND NOT DEFINED ENV{HIPCXX})
  find_program(ATTNKIT_ROCM_CLANG clang++ PATHS ENV ROCM_PATH /opt/rocm PATH_SUFFIXES llvm/bin NO_DEFAULT_PATH)
  if(NOT ATTNKIT_ROCM_CLANG)
    message(STATUS "attnkit: HIP left out: no ROCm in /opt/rocm (set ROCM_PATH or CMAKE_HIP_COMPILER)")
    return()
  endif()
  set(CMAKE_HIP_COMPILER ${ATTNKIT_ROCM_CLANG} CACHE FILEPATH "The HIP compiler" FORCE)
endif()
set(CMAKE_HIP_ARCHITECTURES gfx90a gfx942 gfx1100 CACHE STRING "The AMD GPUs to compile for")
enable_language(HIP)

foreach(gpu IN LISTS CMAKE_HIP_ARCHITECTURES)
  if(gpu MATCHES "^gfx9(0a|4.|5.)")
    list(APPEND ATTNKIT_HIP_WAVE64 ${gpu})
  elseif(gpu MATCHES "^gfx11")
    list(APPEND ATTNKIT_HIP_WAVE32 ${gpu})
  else()
    message(FATAL_ERROR "CMAKE_HIP_ARCHITECTURES has ${gpu}; attnkit has tiles for CDNA from gfx90a, and for gfx11")
  endif()
endforeach()

set(CMAKE_HIP_STANDARD 17)
set(CMAKE_HIP_VISIBILITY_PRESET hidden)
set(ATTNKIT_HAS_HIP ON)
message(STATUS "attnkit: HIP module for ${CMAKE_HIP_ARCHITECTURES}")
