# The instruction sets that CPU kernels are compiled for. The library chooses among them at run time.
set(ATTNKIT_ISAS portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  list(APPEND ATTNKIT_ISAS avx2 avx512)
endif()
set(ATTNKIT_FLAGS_avx2 -mavx2 -mfma -mf16c)
set(ATTNKIT_FLAGS_avx512 ${ATTNKIT_FLAGS_avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mprefer-vector-width=512)

# Compiles the given sources once for each ISA, over src/cpu/vec.h, into `target`.
function(attnkit_add_isa_sources target)
  foreach(isa IN LISTS ATTNKIT_ISAS)
    add_library(${target}_${isa} OBJECT ${ARGN})
    target_include_directories(${target}_${isa} PRIVATE ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
    target_compile_definitions(${target}_${isa} PRIVATE AK_ISA=${isa} AK_ISA_NAME="${isa}" AK_ISA_HEADER="cpu/vec/${isa}.h")
    # Without traps the compiler may turn comparisons of floats into vector selects.
    target_compile_options(${target}_${isa} PRIVATE ${ATTNKIT_FLAGS_${isa}} -fno-trapping-math -fno-math-errno)
    target_sources(${target} PRIVATE $<TARGET_OBJECTS:${target}_${isa}>)
  endforeach()
endfunction()
