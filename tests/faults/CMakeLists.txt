# Whole jobs under failing calls and power cuts. CTest takes a sample; with no argument, each
# program takes everything.
add_library(fault_jobs OBJECT jobs.c heap_job.c request_job.c snapshot.c tap.c)
target_link_libraries(fault_jobs PUBLIC unit_support)

add_executable(check_sweep sweep.c)
add_executable(check_power power.c journal.c)
target_link_libraries(check_sweep PRIVATE fault_jobs)
target_link_libraries(check_power PRIVATE fault_jobs)

add_check(faults_sweep check_sweep 80)
add_check(faults_power check_power 40)
set_tests_properties(faults_sweep faults_power PROPERTIES
                     ENVIRONMENT ASAN_OPTIONS=detect_leaks=0) # they count leaks run by run
