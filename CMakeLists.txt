cmake_minimum_required(VERSION 3.21)
project(overspill VERSION 0.1.0 LANGUAGES C)

option(OVERSPILL_TESTS "Build the unit tests and benchmarks" OFF)
option(OVERSPILL_CUDA "Build the CUDA module if the toolkit is found" ON)
option(OVERSPILL_MPI "Build the MPI module if MPI is found" ON)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_C_STANDARD 11)
set(CMAKE_C_EXTENSIONS OFF)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_C_FLAGS_RELEASE "-O2 -g") # assertions stay on
add_compile_definitions($<$<COMPILE_LANGUAGE:C>:_XOPEN_SOURCE=700>
                        OVERSPILL_VERSION="${PROJECT_VERSION}")
# A contraction that the compiler chooses could differ between two copies of one formula.
set(c_options -ffp-contract=off -fno-math-errno -Wall -Wextra -Wshadow -Wvla -Wstrict-prototypes
              -Wmissing-prototypes -Werror=implicit-function-declaration)
add_compile_options("$<$<COMPILE_LANGUAGE:C>:${c_options}>")

include(GNUInstallDirs)
find_package(Threads REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(LIBRARIES REQUIRED IMPORTED_TARGET
                  json-c libpcre2-8 libutf8proc libcurl libxxhash nettle zlib libzstd)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/*.c)
list(FILTER sources EXCLUDE REGEX "/src/(backend/cuda|comm/mpi)/[^/]*$")
add_library(objects OBJECT ${sources})
target_include_directories(objects PUBLIC include src)
target_link_libraries(objects PUBLIC PkgConfig::LIBRARIES Threads::Threads m ${CMAKE_DL_LIBS})

# An installed command finds the modules beside the library: ../lib, or such as ../lib64.
file(RELATIVE_PATH libraries ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
set_source_files_properties(src/base/module.c PROPERTIES
                            COMPILE_DEFINITIONS LIBRARIES_FROM_COMMAND="${libraries}")

add_library(library SHARED)
target_link_libraries(library PRIVATE objects)
target_include_directories(library PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
set_target_properties(library PROPERTIES OUTPUT_NAME overspill VERSION ${PROJECT_VERSION}
                                         SOVERSION 0)

# The command carries the library inside it, but sees only the public header.
pkg_check_modules(COMMAND_LIBRARIES REQUIRED IMPORTED_TARGET json-c libedit libmicrohttpd>=0.9.73)
file(GLOB_RECURSE command_sources CONFIGURE_DEPENDS cli/*.c)
add_library(command OBJECT ${command_sources})
target_include_directories(command PRIVATE include cli)
target_link_libraries(command PRIVATE PkgConfig::COMMAND_LIBRARIES)
add_executable(overspill $<TARGET_OBJECTS:command> $<TARGET_OBJECTS:objects>)
target_link_libraries(overspill PRIVATE $<LINK_ONLY:objects> PkgConfig::COMMAND_LIBRARIES)

set(modules) # those that this machine can build
if(OVERSPILL_CUDA)
  find_package(CUDAToolkit 12 QUIET)
endif()
if(CUDAToolkit_FOUND AND TARGET CUDA::cublas)
  add_subdirectory(src/backend/cuda)
  list(APPEND modules cuda_module)
endif()
if(OVERSPILL_MPI)
  find_package(MPI 3 QUIET COMPONENTS C)
endif()
if(MPI_C_FOUND)
  add_subdirectory(src/comm/mpi)
  list(APPEND modules mpi_module)
endif()
add_custom_target(modules DEPENDS ${modules})

# Only these see what Linux and glibc add to POSIX, so such a call elsewhere does not compile.
file(GLOB linux_sources CONFIGURE_DEPENDS src/base/*.c src/io/*.c cli/linux.c)
set_property(SOURCE ${linux_sources} TARGET_DIRECTORY objects ${modules}
             APPEND PROPERTY COMPILE_DEFINITIONS _GNU_SOURCE)

add_subdirectory(packaging)
add_subdirectory(python)

if(OVERSPILL_TESTS)
  enable_testing()
  add_subdirectory(tests)
  add_subdirectory(bench)
endif()
