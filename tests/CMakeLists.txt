add_compile_definitions(_GNU_SOURCE)
pkg_check_modules(CMOCKA REQUIRED IMPORTED_TARGET cmocka)
string(REGEX MATCH "-fsanitize" SANITIZED "${CMAKE_C_FLAGS}")

# add_check(NAME COMMAND...): the time limit ends a hang, and is far above a busy machine's needs.
function(add_check name)
  add_test(NAME ${name} COMMAND ${ARGN})
  set_tests_properties(${name} PROPERTIES TIMEOUT 900 SKIP_RETURN_CODE 77)
endfunction()

# Tests reach the internal functions that the shared library hides.
add_library(internals STATIC)
target_link_libraries(internals PUBLIC objects)

file(GLOB support CONFIGURE_DEPENDS support/*.c)
list(FILTER support EXCLUDE REGEX "_clock.c$")
add_library(unit_support STATIC ${support})
target_include_directories(unit_support PUBLIC support)
target_link_libraries(unit_support PUBLIC internals PkgConfig::CMOCKA)

# Each test_NAME.c is a cmocka program.
file(GLOB_RECURSE programs CONFIGURE_DEPENDS test_*.c)
foreach(source ${programs})
  get_filename_component(name ${source} NAME_WE)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE unit_support)
  add_check(${name} ${name})
endforeach()
# Freed blocks in the threads' caches count as used, and would look like a slow leak.
set_tests_properties(test_switch PROPERTIES ENVIRONMENT GLIBC_TUNABLES=glibc.malloc.tcache_count=0)

add_check(calls_in_one_direction ${PROJECT_SOURCE_DIR}/scripts/check-calls.sh
          $<TARGET_OBJECTS:objects>)

# The code that shares memory between threads, and its tests, again under ThreadSanitizer. These
# objects keep the linker from taking their plain namesakes.
if(NOT SANITIZED)
  file(GLOB threaded CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/store/*.c
       ${PROJECT_SOURCE_DIR}/src/offload/*.c)
  list(FILTER threaded EXCLUDE REGEX "/gpu_[^/]*$")
  foreach(name base/pool io/io io/reader io/ring io/writer)
    list(APPEND threaded ${PROJECT_SOURCE_DIR}/src/${name}.c)
  endforeach()
  add_library(threaded OBJECT ${threaded})
  target_compile_options(threaded PUBLIC -O1 -g1 -fsanitize=thread)
  target_link_options(threaded PUBLIC -fsanitize=thread)
  target_link_libraries(threaded PUBLIC unit_support)
  foreach(name heap io pool store)
    get_target_property(source test_${name} SOURCES)
    add_executable(races_${name} ${source})
    target_link_libraries(races_${name} PRIVATE threaded)
    add_check(races_${name} races_${name})
    # As ThreadSanitizer says on aarch64 with 16 KiB pages.
    set_tests_properties(races_${name} PROPERTIES SKIP_REGULAR_EXPRESSION "unsupported VMA range")
  endforeach()
endif()

# support/drivers/NAME.c exposes one internal module to the Python tests.
file(GLOB drivers CONFIGURE_DEPENDS support/drivers/*.c)
foreach(source ${drivers})
  get_filename_component(name ${source} NAME_WE)
  add_executable(drive_${name} ${source})
  target_link_libraries(drive_${name} PRIVATE internals)
endforeach()

# NAME_overspill is the command with one more source, which wraps the functions that follow. It lies
# beside the command, where the modules are looked for.
function(add_wrapped_command name source)
  set(target ${name}_overspill)
  list(TRANSFORM ARGN PREPEND LINKER:--wrap= OUTPUT_VARIABLE wrapped)
  add_executable(${target} ${source} $<TARGET_OBJECTS:command>)
  target_link_libraries(${target} PRIVATE objects PkgConfig::COMMAND_LIBRARIES)
  target_link_options(${target} PRIVATE ${wrapped})
  set_target_properties(${target} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
endfunction()
add_wrapped_command(paced support/paced_clock.c
                    scheduler_open model_extend model_differentiate time)
add_wrapped_command(forecast support/forecast_clock.c
                    cpu_backend_open machine_measure monotonic_seconds)

add_executable(embed ${PROJECT_SOURCE_DIR}/examples/embed.c)
target_link_libraries(embed PRIVATE library)
add_executable(requests_example ${PROJECT_SOURCE_DIR}/examples/requests.c)
target_link_libraries(requests_example PRIVATE library)

add_subdirectory(backend/cpu)
add_subdirectory(backend/cuda)
add_subdirectory(faults)
add_subdirectory(fuzz)
