cmake_minimum_required(VERSION 3.24)
project(decode CXX)

set(ATTNKIT_URL ${PROJECT_SOURCE_DIR}/../.. CACHE STRING "A git repository to build, if no attnkit is installed")
include(FetchContent)
FetchContent_Declare(attnkit GIT_REPOSITORY "${ATTNKIT_URL}" GIT_TAG HEAD FIND_PACKAGE_ARGS 0.1)
FetchContent_MakeAvailable(attnkit)

add_executable(decode decode.cpp)
target_compile_features(decode PRIVATE cxx_std_17)
target_link_libraries(decode PRIVATE attnkit::attnkit)
