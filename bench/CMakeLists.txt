file(GLOB operators CONFIGURE_DEPENDS ops/*.c)
add_executable(attnkit-bench cpu_machine.c main.c options.c pattern.c plain_machine.c report.c ${operators})
target_include_directories(attnkit-bench PRIVATE .)
attnkit_add_isa_sources(attnkit-bench "${ATTNKIT_ISAS}" cpu_loops.c)
target_link_libraries(attnkit-bench PRIVATE harness attnkit_platform)
file(RELATIVE_PATH libraries ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
set_target_properties(attnkit-bench PROPERTIES LINKER_LANGUAGE C INSTALL_RPATH ${ATTNKIT_ORIGIN}/${libraries})
install(TARGETS attnkit-bench)

if(ATTNKIT_HAS_CUDA)
  target_sources(attnkit-bench PRIVATE cuda_machine.cu)
  target_compile_definitions(attnkit-bench PRIVATE HAS_CUDA)

  add_executable(attnkit-bench-beside beside.c cuda_machine.cu ops/attention.c options.c waiting_kernel.cu)
  target_include_directories(attnkit-bench-beside PRIVATE .)
  target_link_libraries(attnkit-bench-beside PRIVATE harness attnkit_platform)
endif()

if(TARGET attnkit_mpi AND ATTNKIT_OS STREQUAL "linux") # it sets its affinity mask
  add_executable(attnkit-bench-ring options.c ring.c)
  target_link_libraries(attnkit-bench-ring PRIVATE harness attnkit_mpi)
endif()
