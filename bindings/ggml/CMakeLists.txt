# The llama.cpp plug-in, for the llama.cpp in the folder ATTNKIT_LLAMA_CPP. See docs/llama-cpp.md.
enable_language(CXX)

find_path(llama_build bin/libggml-base.so PATHS ${ATTNKIT_LLAMA_CPP} PATH_SUFFIXES build NO_DEFAULT_PATH NO_CACHE)
if(NOT llama_build)
  message(FATAL_ERROR "attnkit: neither ${ATTNKIT_LLAMA_CPP} nor its build/ has bin/libggml-base.so. Name a llama.cpp "
    "that has been built with shared libraries, or its build folder.")
endif()
file(GLOB cpu_backends ${llama_build}/bin/libggml-cpu*.so) # GGML_CPU_ALL_VARIANTS makes several
if(NOT cpu_backends)
  message(FATAL_ERROR "attnkit: ${llama_build} has no bin/libggml-cpu.so. Finish building llama.cpp first.")
endif()
load_cache(${llama_build} READ_WITH_PREFIX "" ggml_SOURCE_DIR)
file(STRINGS ${ggml_SOURCE_DIR}/include/ggml.h has_kv_rows REGEX ggml_flash_attn_ext_rows)
if(NOT has_kv_rows)
  message(FATAL_ERROR "attnkit: ${ggml_SOURCE_DIR} is too old: it lacks ggml_flash_attn_ext_rows.")
endif()
set(ggml_headers ${ggml_SOURCE_DIR}/include ${ggml_SOURCE_DIR}/src ${ggml_SOURCE_DIR}/src/ggml-cpu)
set(ggml_interface include/ggml.h src/ggml-backend-impl.h src/ggml-cpu/ggml-cpu-impl.h src/ggml-cpu/traits.h)
list(TRANSFORM ggml_interface PREPEND ${ggml_SOURCE_DIR}/)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${cpu_backends} ${ggml_interface})

# ggml's private interface changes within a version, and a tree without git has no commit. So the plug-in knows its
# ggml by the linker's build ID.
foreach(backend IN LISTS cpu_backends)
  foreach(header IN LISTS ggml_interface)
    if(NOT ${backend} IS_NEWER_THAN ${header})
      message(FATAL_ERROR "attnkit: ${header} is newer than ${backend}. Build llama.cpp again first.")
    endif()
  endforeach()
  execute_process(COMMAND ${CMAKE_COMMAND} -E env LC_ALL=C ${CMAKE_READELF} --notes ${backend} OUTPUT_VARIABLE notes)
  if(NOT notes MATCHES "Build ID: ([0-9a-f]+)")
    message(FATAL_ERROR "attnkit: ${backend} has no build ID. Build llama.cpp with LDFLAGS=-Wl,--build-id.")
  endif()
  list(APPEND build_ids \"${CMAKE_MATCH_1}\")
endforeach()
list(JOIN build_ids , build_ids)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(attnkit_ggml MODULE ${sources})
set_source_files_properties(cpu_backend.cpp PROPERTIES COMPILE_DEFINITIONS GGML_CPU_BUILD_IDS=${build_ids})
target_include_directories(attnkit_ggml SYSTEM PRIVATE ${ggml_headers})
target_compile_features(attnkit_ggml PRIVATE cxx_std_17)
target_compile_options(attnkit_ggml PRIVATE -Wall -Wextra -Wshadow -Wno-unused-parameter)
if(ATTNKIT_WERROR)
  target_compile_options(attnkit_ggml PRIVATE -Werror)
endif()

# The plug-in must use the ggml that the program has loaded. A run path to llama.cpp's folder could bring in a second.
target_link_options(attnkit_ggml PRIVATE -L${llama_build}/bin LINKER:-z,nodelete)
target_link_libraries(attnkit_ggml PRIVATE attnkit -lggml -lggml-base ${CMAKE_DL_LIBS})
set_target_properties(attnkit_ggml PROPERTIES CXX_VISIBILITY_PRESET hidden INSTALL_RPATH $ORIGIN)
install(TARGETS attnkit_ggml LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR} COMPONENT libraries)

# For bench/llama_cpp.py.
add_executable(llama-cpp-side EXCLUDE_FROM_ALL ${PROJECT_SOURCE_DIR}/bench/llama_cpp_side.c)
target_include_directories(llama-cpp-side SYSTEM PRIVATE ${ggml_SOURCE_DIR}/include ${ggml_SOURCE_DIR}/../include)
target_compile_options(llama-cpp-side PRIVATE -Wno-deprecated-declarations) # llama_decode
target_link_directories(llama-cpp-side PRIVATE ${llama_build}/bin)
target_link_libraries(llama-cpp-side PRIVATE -lllama -lggml)
