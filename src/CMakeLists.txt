add_library(attnkit
  dispatch/abi.c dispatch/attention.c dispatch/attention_args.c dispatch/cache.c dispatch/context.c
  dispatch/gradient_args.c dispatch/indices.c dispatch/memory.c dispatch/merge.c dispatch/packing.c dispatch/ring.c
  dispatch/sparse_args.c dispatch/splash.c dispatch/ssd.c dispatch/ssd_args.c dispatch/status.c dispatch/structs.c
  dispatch/tensor.c dispatch/workspace.c
  mask/algebra.c mask/compile.c ring/backward.c ring/forward.c ring/relay.c ring/shard.c
  cpu/attention.c cpu/backend.c cpu/backward.c cpu/cache.c cpu/layout.c cpu/levels.c cpu/merge.c cpu/packing.c
  cpu/ssd.c cpu/threads.c cpu/xsmm.c)
attnkit_publish(attnkit attnkit)
if(BUILD_SHARED_LIBS)
  target_sources(attnkit PRIVATE dispatch/module_shared.c)
else()
  target_sources(attnkit PRIVATE dispatch/module_static.c)
endif()
attnkit_add_isa_sources(attnkit "${ATTNKIT_VECTOR_ISAS}"
  cpu/decode.c cpu/gradients.c cpu/isa.c cpu/prefill.c cpu/scan.c cpu/step.c)
attnkit_add_isa_sources(attnkit "${ATTNKIT_MATRIX_ISAS}" cpu/amx/isa.c cpu/amx/prefill.c cpu/scan.c)
target_include_directories(attnkit PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> PRIVATE .)
attnkit_link(pthread m ${CMAKE_DL_LIBS})
if(ATTNKIT_OPENMP)
  find_package(OpenMP COMPONENTS C)
endif()
if(ATTNKIT_OPENMP AND OpenMP_C_FOUND)
  target_link_libraries(attnkit PRIVATE $<BUILD_INTERFACE:OpenMP::OpenMP_C>)
  list(TRANSFORM OpenMP_C_LIBRARIES REPLACE "(.*)/.*" "-L\\1" OUTPUT_VARIABLE folders)
  attnkit_link(${folders} ${OpenMP_C_LIB_NAMES})
  target_link_options(attnkit PRIVATE LINKER:-z,now) # bound lazily, our calls might go to two OpenMP runtimes
else()
  message(STATUS "attnkit: OpenMP left out: CPU calls run on one thread, or on those that the host lends")
endif()
if(ATTNKIT_HAS_XSMM)
  target_compile_definitions(attnkit PRIVATE AK_HAS_XSMM)
  target_include_directories(attnkit SYSTEM PRIVATE ${XSMM_INCLUDE})
  target_link_libraries(attnkit PRIVATE ${ATTNKIT_XSMM} ${XSMM_NO_BLAS})
  target_link_options(attnkit PRIVATE LINKER:--exclude-libs,ALL) # a host may have a libxsmm of its own
endif()
list(JOIN ATTNKIT_ISAS ", " isa_names)
message(STATUS "attnkit: CPU kernels for ${isa_names}")

add_subdirectory(ring)
if(ATTNKIT_HAS_CUDA)
  add_subdirectory(cuda)
endif()
if(ATTNKIT_HAS_HIP)
  add_subdirectory(hip)
endif()
