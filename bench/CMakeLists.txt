add_compile_definitions(_GNU_SOURCE)
file(GLOB programs CONFIGURE_DEPENDS support/*.c)
foreach(source ${programs})
  get_filename_component(name ${source} NAME_WE)
  add_executable(bench_${name} ${source})
  target_link_libraries(bench_${name} PRIVATE internals)
endforeach()
add_wrapped_command(timed replay/simulated_cores.c
                    io_wait pool_open pool_run scheduler_step trainer_step)
