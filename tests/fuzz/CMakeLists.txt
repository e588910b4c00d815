add_executable(replay replay.c targets.c)
target_link_libraries(replay PRIVATE internals)

add_library(fuzzer_entry OBJECT libfuzzer.c)
target_link_libraries(fuzzer_entry PUBLIC internals)

if(CMAKE_C_FLAGS MATCHES "fuzzer-no-link")
  add_executable(fuzzer targets.c)
  target_link_libraries(fuzzer PRIVATE fuzzer_entry)
  target_link_options(fuzzer PRIVATE -fsanitize=fuzzer)
  # The kernels parse nothing, and would take minutes to compile with the instrumentation.
  file(GLOB kernels ${PROJECT_SOURCE_DIR}/src/backend/cpu/*.c)
  set_source_files_properties(${kernels} TARGET_DIRECTORY objects
                              PROPERTIES COMPILE_OPTIONS "-O0;-fno-sanitize=all")
endif()
