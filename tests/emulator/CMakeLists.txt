# The GPU modules, compiled for the host over stand-ins for the vendors' headers. Each lies in a folder of its own
# beside a copy of the library, which loads it like a real one.
if(NOT BUILD_SHARED_LIBS)
  message(FATAL_ERROR "ATTNKIT_EMULATOR needs BUILD_SHARED_LIBS")
endif()
enable_language(CXX)
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(ATTNKIT_AMD_LANES ${PROJECT_SOURCE_DIR}/../shared/amd-lanes CACHE PATH "AMD's tables of matrix registers")
option(ATTNKIT_EMULATE_ALL_GPUS "Run every test on gfx90a and gfx1201 too" OFF)

set(src ${PROJECT_SOURCE_DIR}/src)
file(GLOB_RECURSE cuda_sources CONFIGURE_DEPENDS ${src}/cuda/*.cu)
set_source_files_properties(${ATTNKIT_GPU_SOURCES} ${cuda_sources} ${src}/hip/family.cu PROPERTIES LANGUAGE CXX)
add_compile_options(-fno-strict-aliasing -Wno-psabi -Werror=switch) # the last finds a switch that lacks a new type
include_directories(include . ${src} ${PROJECT_SOURCE_DIR}/include)

add_library(emulator STATIC device_memory.cpp host.cpp machine.cpp matrix.cpp
  hopper/async_proxy.cpp hopper/mbarrier.cpp hopper/tma.cpp hopper/wgmma.cpp)
target_compile_options(emulator PRIVATE -O3)
set_source_files_properties(matrix.cpp PROPERTIES COMPILE_OPTIONS -fno-sanitize=all) # it touches only registers
target_link_libraries(emulator PRIVATE harness)

# ---- The modules ----

# A library of the given GPU sources. -O1 keeps the build short.
function(add_kernels name)
  add_library(${name} STATIC ${ARGN})
  target_compile_options(${name} PRIVATE -O1 -g1)
  target_link_libraries(${name} PRIVATE attnkit_interface_hash)
endfunction()

# Links the source file `entry` and the libraries that follow it into folder/libattnkit_<vendor>.so.
function(add_emulated_module folder vendor entry)
  add_library(${folder}_${vendor} MODULE ${entry})
  target_link_libraries(${folder}_${vendor} PRIVATE ${ARGN} emulator)
  set_target_properties(${folder}_${vendor} PROPERTIES
    OUTPUT_NAME attnkit_${vendor} LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/${folder})
  if(NOT TARGET ${folder}_library)
    add_custom_target(${folder}_library ALL
      ${CMAKE_COMMAND} -E copy_if_different $<TARGET_SONAME_FILE:attnkit> $<TARGET_FILE_DIR:${folder}_${vendor}>)
    add_dependencies(${folder}_library attnkit ${folder}_${vendor})
  endif()
endfunction()

list(FILTER cuda_sources INCLUDE REGEX /sm90/)
add_kernels(emulated_nvidia ${ATTNKIT_GPU_SOURCES} ${cuda_sources})
target_compile_definitions(emulated_nvidia PUBLIC AK_VENDOR_HEADER="cuda/vendor.cuh" AK_HAS_SM90=1)
add_emulated_module(emulated cuda ${src}/cuda/backend.cu emulated_nvidia)

add_kernels(emulated_wave64 ${ATTNKIT_GPU_SOURCES} ${src}/hip/family.cu)
add_kernels(emulated_wave32 ${ATTNKIT_GPU_SOURCES} ${src}/hip/family.cu)
attnkit_compile_for_amd(emulated_wave64 64 "gfx90a;gfx942")
attnkit_compile_for_amd(emulated_wave32 32 gfx1100)
add_emulated_module(emulated hip ${src}/hip/module.cpp emulated_wave64 emulated_wave32)
target_compile_definitions(emulated_hip PRIVATE AK_FAMILIES=ak_wave64::backend_table,ak_wave32::backend_table)

# RDNA 4 has RDNA 3's warp size and so its namespace, but other fragments.
if(ATTNKIT_EMULATE_ALL_GPUS)
  add_kernels(emulated_gfx12 ${ATTNKIT_GPU_SOURCES} ${src}/hip/family.cu)
  attnkit_compile_for_amd(emulated_gfx12 32 gfx1201)
  target_compile_definitions(emulated_gfx12 PRIVATE __GFX12__)
  add_emulated_module(emulated_rdna4 hip ${src}/hip/module.cpp emulated_gfx12)
  target_compile_definitions(emulated_rdna4_hip PRIVATE AK_FAMILIES=ak_wave32::backend_table)
endif()

# ---- The tests ----

function(add_emulated_test name gpu folder vendor)
  add_test_on(${name} emulated-${gpu} emulated
    ATTNKIT_BACKEND=${vendor} EMULATED_GPU=${gpu} OMP_NUM_THREADS=1 LD_LIBRARY_PATH=${PROJECT_BINARY_DIR}/${folder})
  set_tests_properties(${name}.emulated-${gpu} PROPERTIES SKIP_RETURN_CODE 255)
endfunction()

# Runs the program test_<name> on the emulated GPUs. gfx90a differs from gfx942 only in how it multiplies subnormals.
function(add_emulated_tests name)
  add_emulated_test(${name} sm_80 emulated cuda)
  add_emulated_test(${name} sm_90 emulated cuda)
  add_emulated_test(${name} gfx942 emulated hip)
  add_emulated_test(${name} gfx1100 emulated hip)
  if(ATTNKIT_EMULATE_ALL_GPUS OR name STREQUAL "subnormals")
    add_emulated_test(${name} gfx90a emulated hip)
  endif()
  if(ATTNKIT_EMULATE_ALL_GPUS)
    add_emulated_test(${name} gfx1201 emulated_rdna4 hip)
  endif()
endfunction()

# A mutant shows that the emulator catches a kind of bug. This makes a library of the kernels in `source`, compiled over
# a copy of `header` in which `right` has become `wrong`.
function(add_mutated_kernels name source header right wrong)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${src}/${header})
  file(READ ${src}/${header} text)
  string(FIND "${text}" "${right}" position)
  if(position EQUAL -1)
    message(FATAL_ERROR "The mutant ${name} replaces \"${right}\", which src/${header} no longer has")
  endif()
  string(REPLACE "${right}" "${wrong}" text "${text}")
  file(CONFIGURE OUTPUT ${name}/${header} CONTENT "${text}" @ONLY)

  add_kernels(${name} ${src}/${source})
  target_include_directories(${name} BEFORE PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/${name})
endfunction()

# Linked first and whole, the mutated kernels take the place of those in `kernels`. The test, whose command follows,
# passes if a wrong result is reported.
function(add_mutant_test name gpu vendor entry kernels)
  add_emulated_module(${name} ${vendor} ${entry} -Wl,--whole-archive ${name} -Wl,--no-whole-archive ${kernels})
  add_test(NAME mutant.${name} COMMAND ${ARGN})
  set_tests_properties(mutant.${name} PROPERTIES LABELS emulated PASS_REGULAR_EXPRESSION "times the allowed error"
    ENVIRONMENT "ATTNKIT_BACKEND=${vendor};EMULATED_GPU=${gpu};LD_LIBRARY_PATH=${PROJECT_BINARY_DIR}/${name}")
endfunction()

function(add_amd_mutant name header right wrong)
  add_mutated_kernels(${name} gpu/attention/prefill/instances/f16.cu ${header} "${right}" "${wrong}")
  attnkit_compile_for_amd(${name} 64 gfx942)
  add_mutant_test(${name} gfx942 hip ${src}/hip/module.cpp emulated_wave64 test_cases "ragged tiles")
  target_compile_definitions(${name}_hip PRIVATE AK_FAMILIES=ak_wave64::backend_table)
endfunction()

function(add_hopper_mutant name right wrong)
  set(folder cuda/sm90/backward/fused)
  add_mutated_kernels(${name} ${folder}/instances/bf16.cu ${folder}/key_half.cuh "${right}" "${wrong}")
  add_mutant_test(${name} sm_90 cuda ${src}/cuda/backend.cu emulated_nvidia test_small_backward)
endfunction()

add_amd_mutant(swapped_lanes hip/mma.cuh "lane_id() / 16 * kValues" "(lane_id() / 16 ^ 1) * kValues")
add_amd_mutant(no_barrier gpu/attention/prefill/kernel.cuh "__syncthreads()" "")
add_hopper_mutant(no_proxy_fence "fence_proxy_async(); // for dS" "// for dS")
add_hopper_mutant(unfinished_wgmma "wgmma_wait<1>(dQ)" "wgmma_wait<3>(dQ)")
add_hopper_mutant(early_tma "Config::sync(); // in the second warpgroup" "// in the second warpgroup")

# Here the GPU is the mutant: it flushes as gfx90a does, under kernels that do not expect it. No case may pass.
add_test(NAME mutant.flushing COMMAND test_subnormals)
set_tests_properties(mutant.flushing PROPERTIES LABELS emulated PASS_REGULAR_EXPRESSION "PASSED  ] 0 test"
  ENVIRONMENT "ATTNKIT_BACKEND=hip;EMULATED_GPU=gfx942:flushing;LD_LIBRARY_PATH=${PROJECT_BINARY_DIR}/emulated")

add_executable(test_lanes test_lanes.cpp)
add_test(NAME lanes.emulated COMMAND test_lanes ${ATTNKIT_AMD_LANES})
set_tests_properties(lanes.emulated PROPERTIES LABELS emulated SKIP_RETURN_CODE 77)
