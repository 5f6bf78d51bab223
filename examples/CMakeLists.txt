add_executable(example_attention attention.c)
target_link_libraries(example_attention PRIVATE attnkit::attnkit)

add_test(NAME example.attention COMMAND example_attention)
set_tests_properties(example.attention PROPERTIES LABELS cpu PASS_REGULAR_EXPRESSION "^10.00 0.00\n3.30 6.70\n5.00 5.00\n$")
