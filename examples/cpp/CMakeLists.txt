cmake_minimum_required(VERSION 3.24)
project(decode CXX)

# An installed attnkit if CMAKE_PREFIX_PATH leads to one, or else the one at ATTNKIT_URL.
include(FetchContent)
FetchContent_Declare(attnkit GIT_REPOSITORY "${ATTNKIT_URL}" GIT_TAG HEAD FIND_PACKAGE_ARGS 0.1)
FetchContent_MakeAvailable(attnkit)

add_executable(decode decode.cpp)
target_compile_features(decode PRIVATE cxx_std_17)
target_link_libraries(decode PRIVATE attnkit::attnkit)
