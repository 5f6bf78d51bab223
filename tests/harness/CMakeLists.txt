# Random calls and the float64 reference, for the tests and the bench.
add_library(harness STATIC arena.c gradients.c numbers.c reference.c scenario.c sparse.c ssd_reference.c ssd_scenario.c)
target_include_directories(harness PUBLIC ..)
target_link_libraries(harness PUBLIC attnkit OpenMP::OpenMP_C m)
# The reference takes most of a test's time, and it is the library that sanitizers are there to check.
target_compile_options(harness PRIVATE -O3 -fno-sanitize=all)
