# The checks of the ops, on every CPU level: natively where this CPU has it, and otherwise emulated.
file(GLOB checks CONFIGURE_DEPENDS *.c)
list(FILTER checks EXCLUDE REGEX "/(emulated|test)_[^/]*$")
add_library(op_checks OBJECT ${checks})
target_link_libraries(op_checks PUBLIC internals)

add_executable(check_ops $<TARGET_OBJECTS:op_checks>)
target_link_libraries(check_ops PRIVATE internals)
add_check(ops_portable check_ops portable)

if(CMAKE_SYSTEM_PROCESSOR STREQUAL "aarch64")
  add_check(ops_neon check_ops neon)
  return()
endif()
add_check(ops_avx2 check_ops avx2)
add_check(ops_avx512_vnni check_ops avx512-vnni)
add_check(ops_avx512 check_ops avx512)

# Its cpu_level_avx512 keeps the linker from taking the real one.
add_executable(check_ops_emulated $<TARGET_OBJECTS:op_checks> emulated_avx512.c)
target_compile_options(check_ops_emulated PRIVATE -O1 -g1 -Wno-psabi)
target_link_libraries(check_ops_emulated PRIVATE internals)
add_check(ops_avx512_emulated check_ops_emulated avx512)

if(SANITIZED) # the cross build would be the same as the release preset's
  return()
endif()
find_program(AARCH64_CC aarch64-linux-gnu-gcc)
find_program(AARCH64_QEMU qemu-aarch64)
if(AARCH64_CC AND AARCH64_QEMU)
  set(src ${PROJECT_SOURCE_DIR}/src)
  file(GLOB cpu_sources CONFIGURE_DEPENDS ${src}/backend/cpu/*.c)
  file(GLOB_RECURSE headers CONFIGURE_DEPENDS ${src}/backend/*.h ${src}/base/*.h ../*.h)
  set(cross_sources ${checks} ${cpu_sources})
  foreach(name arena decimal dtype error observer pool processor sizes thread)
    list(APPEND cross_sources ${src}/base/${name}.c)
  endforeach()
  add_custom_command(
    OUTPUT check_ops_aarch64
    COMMAND ${AARCH64_CC} -std=c11 -O2 ${c_options} -D_GNU_SOURCE
            -I${PROJECT_SOURCE_DIR}/include -I${src} ${cross_sources} -static -pthread -lm
            -o check_ops_aarch64
    DEPENDS ${cross_sources} ${headers})
  add_custom_target(cross_check_ops ALL DEPENDS check_ops_aarch64)
  add_check(ops_neon_emulated ${AARCH64_QEMU} check_ops_aarch64 neon)
else()
  add_check(ops_neon_emulated sh -c "echo needs aarch64-linux-gnu-gcc and qemu-aarch64 && exit 77")
endif()
