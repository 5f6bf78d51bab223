# Included in llama.cpp's build. It saves minutes by not optimising code that no measurement passes through.
cmake_language(DEFER CALL set_property TARGET cpp-httplib llama-common llama-completion-impl llama-bench-impl
  llama-parallel
  APPEND PROPERTY COMPILE_OPTIONS -O0)
cmake_language(DEFER CALL set_property TARGET test-backend-ops APPEND PROPERTY COMPILE_OPTIONS -O1)
