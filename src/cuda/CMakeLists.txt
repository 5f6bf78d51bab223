add_library(attnkit_cuda MODULE backend.cu ../gpu/attention.cu ../gpu/tile_map.cu)
target_include_directories(attnkit_cuda PRIVATE ${PROJECT_SOURCE_DIR}/include ..)
target_compile_definitions(attnkit_cuda PRIVATE AK_TILE_HEADER="cuda/tile.cuh")
target_compile_options(attnkit_cuda PRIVATE --threads=0)
target_link_options(attnkit_cuda PRIVATE LINKER:--exclude-libs,ALL) # the static runtime stays private
add_dependencies(attnkit attnkit_cuda)
install(TARGETS attnkit_cuda LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR})
