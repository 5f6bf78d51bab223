# Each test_NAME.c in ops/ or contract/ becomes the program test_NAME, and a ctest test NAME.TARGET for each target that it runs on.
# A new file needs no edit here. One line at its top names its targets:
#
#   // Runs on: every ISA and GPU.        each CPU instruction set, each GPU back end, and CUDA capped to older architectures
#   // Runs on: every ISA.                each CPU instruction set
#   // Runs on: one CPU and the GPUs.     the best instruction set, and each GPU back end
#   // Runs on: the CPU only.             the best instruction set
#   // Runs on: the targets that CMakeLists.txt names.
find_library(CMOCKA_LIBRARY cmocka)
find_path(CMOCKA_INCLUDE cmocka.h)
if(NOT CMOCKA_LIBRARY OR NOT CMOCKA_INCLUDE)
  message(STATUS "attnkit: tests left out: cmocka not found (on Debian and Ubuntu it is libcmocka-dev, and in Homebrew cmocka)")
  return()
endif()

add_library(fixture STATIC harness/fixture.c harness/ramp.c)
target_link_libraries(fixture PUBLIC harness ${CMOCKA_LIBRARY} pthread)
target_include_directories(fixture SYSTEM PUBLIC ${CMOCKA_INCLUDE})
target_include_directories(fixture INTERFACE ${PROJECT_SOURCE_DIR}/src) # for white-box checks

# ctest starts the costliest tests first, so that none is left to run alone at the end. The others cost 0.
set(seconds_cases 16)
set(seconds_decode 6)
set(seconds_hostile 5)
set(seconds_long_sparse 7)
set(seconds_random 7)
set(seconds_known_answers 3)
set(seconds_training 3)

# Runs a program in the given environment. It is skipped where the back end or instruction set is missing.
function(add_test_on name target label)
  add_test(NAME ${name}.${target} COMMAND test_${name})
  set_tests_properties(${name}.${target} PROPERTIES ENVIRONMENT "${ARGN}" LABELS ${label} SKIP_RETURN_CODE 77)
  if(DEFINED seconds_${name})
    set_tests_properties(${name}.${target} PROPERTIES COST ${seconds_${name}})
  endif()
endfunction()

if(ATTNKIT_EMULATOR)
  add_subdirectory(emulator)
endif()

function(add_isa_tests name)
  foreach(isa IN LISTS ATTNKIT_ISAS)
    add_test_on(${name} ${isa} cpu ATTNKIT_BACKEND=cpu ATTNKIT_CPU_ISA=${isa})
  endforeach()
endfunction()

function(add_gpu_tests name)
  add_test_on(${name} cuda gpu ATTNKIT_BACKEND=cuda)
  add_test_on(${name} hip gpu ATTNKIT_BACKEND=hip)
  if(ATTNKIT_EMULATOR)
    add_emulated_tests(${name})
  endif()
endfunction()

function(add_test_file source)
  string(REGEX REPLACE ".*/test_(.*)\\.c$" "\\1" name ${source})
  add_executable(test_${name} ${source})
  target_link_libraries(test_${name} PRIVATE fixture)
  target_compile_options(test_${name} PRIVATE $<$<CONFIG:Release>:-O1>) # its time is spent in the library and the harness

  file(STRINGS ${source} runs_on REGEX "^// Runs on: " LIMIT_COUNT 1)
  if(runs_on STREQUAL "// Runs on: every ISA.")
    add_isa_tests(${name})
  elseif(runs_on STREQUAL "// Runs on: every ISA and GPU.")
    add_isa_tests(${name})
    add_gpu_tests(${name})
    foreach(arch 75 80 86) # 64, 163 and 99 KB of smem
      add_test_on(${name} sm${arch} gpu ATTNKIT_BACKEND=cuda ATTNKIT_CUDA_ARCH=${arch})
    endforeach()
  elseif(runs_on STREQUAL "// Runs on: one CPU and the GPUs.")
    add_test_on(${name} cpu cpu ATTNKIT_BACKEND=cpu)
    add_gpu_tests(${name})
  elseif(runs_on STREQUAL "// Runs on: the CPU only.")
    add_test_on(${name} cpu cpu ATTNKIT_BACKEND=cpu)
  elseif(NOT runs_on STREQUAL "// Runs on: the targets that CMakeLists.txt names.")
    message(FATAL_ERROR "${source} needs one of the \"// Runs on:\" lines listed in ${CMAKE_CURRENT_LIST_FILE}")
  endif()
endfunction()

# ---- The programs, less those that need something which this build lacks ----

file(GLOB sources CONFIGURE_DEPENDS ops/test_*.c contract/test_*.c)
find_path(DLPACK_INCLUDE dlpack/dlpack.h)
if(NOT DLPACK_INCLUDE)
  list(FILTER sources EXCLUDE REGEX /test_dlpack\\.c$)
endif()
if(NOT BUILD_SHARED_LIBS) # these replace or load parts of the library, which must be a shared object of its own
  list(FILTER sources EXCLUDE REGEX "/test_(allocation|modules|pool)\\.c$")
endif()
if(NOT ATTNKIT_OS STREQUAL "linux") # test_allocation replaces malloc, as only ELF allows
  list(FILTER sources EXCLUDE REGEX "/test_(allocation|cgroup|linux_hosting)\\.c$")
endif()
if(NOT ATTNKIT_EMULATOR)
  list(FILTER sources EXCLUDE REGEX /test_gpu_hosting\\.c$)
endif()
if(NOT TARGET attnkit_mpi)
  list(FILTER sources EXCLUDE REGEX /test_ring\\.c$)
endif()
if(NOT TARGET attnkit_nccl)
  list(FILTER sources EXCLUDE REGEX /test_nccl\\.c$)
endif()
foreach(source IN LISTS sources)
  add_test_file(${source})
endforeach()

# ---- Programs with special needs ----

target_sources(test_abi PRIVATE contract/released_abi.c)

add_subdirectory(contract/hostile)
target_link_libraries(test_hostile PRIVATE hostile)

target_compile_definitions(test_hosting PRIVATE AMX_IS_EMULATED=$<BOOL:${ATTNKIT_EMULATOR}>)
if(ATTNKIT_THREADS STREQUAL "openmp")
  foreach(name hosting linux_hosting)
    add_test_on(${name} one-thread cpu ATTNKIT_BACKEND=cpu OMP_THREAD_LIMIT=1)
  endforeach()
endif()

set(platform ${PROJECT_SOURCE_DIR}/src/platform)
if(TARGET test_cgroup)
  target_sources(test_cgroup PRIVATE ${platform}/linux/cgroup.c ${platform}/posix/thread.c)
endif()
if(TARGET test_pool)
  target_sources(test_pool PRIVATE ${platform}/threads/pool.c
    ${platform}/${ATTNKIT_OS_FAMILY}/libc.c ${platform}/${ATTNKIT_OS_FAMILY}/thread.c)
  if(WIN32)
    target_sources(test_pool PRIVATE ${platform}/windows/processor_groups.c)
  endif()
endif()

if(TARGET test_gpu_hosting)
  add_emulated_tests(gpu_hosting)
endif()

if(ATTNKIT_EMULATOR)
  add_emulated_test(query sm_90:h100 emulated cuda) # the choice of kernels and the workspace follow the SMs
endif()

if(BUILD_SHARED_LIBS)
  add_subdirectory(contract/loading)
endif()

add_test_on(products cpu cpu ATTNKIT_BACKEND=cpu ATTNKIT_CPU_ISA=portable)
if(ATTNKIT_HAS_XSMM)
  target_compile_definitions(test_products PRIVATE HAS_XSMM)
  add_test_on(products without-kernels cpu ATTNKIT_BACKEND=cpu ATTNKIT_CPU_ISA=portable LIBXSMM_TARGET=generic)
  foreach(name kernels random known_answers ssd training)
    add_test_on(${name} libxsmm cpu ATTNKIT_BACKEND=cpu ATTNKIT_CPU_PRODUCTS=libxsmm)
  endforeach()
endif()

if(TARGET test_allocation)
  target_compile_options(test_allocation PRIVATE -fno-sanitize=all) # a sanitizer allocates before it is ready
endif()

if(TARGET test_dlpack)
  target_include_directories(test_dlpack SYSTEM PRIVATE ${DLPACK_INCLUDE})
endif()

if(TARGET test_ring)
  target_link_libraries(test_ring PRIVATE attnkit_mpi)
  function(add_ring_test target ranks label)
    add_test(NAME ring.${target}-${ranks} COMMAND ${MPIEXEC_EXECUTABLE} ${MPIEXEC_NUMPROC_FLAG} ${ranks} $<TARGET_FILE:test_ring> ${ranks})
    set_tests_properties(ring.${target}-${ranks} PROPERTIES
      ENVIRONMENT "${ATTNKIT_MPI_ENVIRONMENT};${ARGN}" LABELS ${label} SKIP_RETURN_CODE 77 TIMEOUT 600)
  endfunction()
  foreach(ranks 1 2 3 4 8)
    add_ring_test(cpu ${ranks} cpu ATTNKIT_BACKEND=cpu)
  endforeach()
  add_ring_test(cuda 3 gpu ATTNKIT_BACKEND=cuda)
  add_ring_test(hip 3 gpu ATTNKIT_BACKEND=hip)
  if(ATTNKIT_EMULATOR)
    add_ring_test(emulated 2 emulated ATTNKIT_BACKEND=hip EMULATED_GPU=gfx942 LD_LIBRARY_PATH=${PROJECT_BINARY_DIR}/emulated)
  endif()
endif()

if(TARGET test_nccl)
  target_link_libraries(test_nccl PRIVATE attnkit_nccl)
  add_test_on(nccl cuda gpu ATTNKIT_BACKEND=cuda)
endif()
