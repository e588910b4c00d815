# MPI is in a module of its own, so that a run without a launcher never loads it.
add_library(mpi_module MODULE transport.c ${PROJECT_SOURCE_DIR}/src/base/error.c
                                          ${PROJECT_SOURCE_DIR}/src/base/exit.c)
target_include_directories(mpi_module PRIVATE ${PROJECT_SOURCE_DIR}/include
                                              ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(mpi_module PRIVATE MPI::MPI_C)
set_target_properties(mpi_module PROPERTIES OUTPUT_NAME overspill-mpi
                                            LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
