# The Python package's compiled part, which it loads from beside the library. It links neither Python nor the library.
file(GLOB sources CONFIGURE_DEPENDS extension/*.c)
add_library(attnkit_python MODULE ${sources})
target_include_directories(attnkit_python PRIVATE ${PROJECT_SOURCE_DIR}/include)
target_link_options(attnkit_python PRIVATE LINKER:-z,undefs) # Python's symbols come from the interpreter
add_dependencies(attnkit attnkit_python)
install(TARGETS attnkit_python LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR} COMPONENT libraries)
