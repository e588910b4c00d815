# Every op of a GPU back end against the CPU's: on the double here, on a card in `make gpu-check`.
file(GLOB checks CONFIGURE_DEPENDS *.c)
add_executable(check_gpu_ops ${checks})
target_link_libraries(check_gpu_ops PRIVATE internals)
set_target_properties(check_gpu_ops PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})

add_custom_target(doubles) # those that this machine can build
if(NOT TARGET cuda_module)
  add_check(ops_cuda_double sh -c "echo needs the CUDA toolkit && exit 77")
  return()
endif()

# The back end's own sources, compiled for the host against a double of CUDA.
enable_language(CXX)
set(double_folder ${PROJECT_SOURCE_DIR}/tests/support/cuda_double)
file(GLOB double CONFIGURE_DEPENDS ${double_folder}/*.cpp)
add_library(cuda_double MODULE ${double} ${cuda_kernels} ${cuda_host_sources})
set_source_files_properties(${cuda_kernels} PROPERTIES LANGUAGE CXX COMPILE_OPTIONS
                            "-O2;-fsanitize=alignment;-fsanitize-undefined-trap-on-error")
target_include_directories(cuda_double PRIVATE ${double_folder} ${PROJECT_SOURCE_DIR}/include
                                               ${PROJECT_SOURCE_DIR}/src)
target_include_directories(cuda_double SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
set(cxx_options -UNDEBUG -ffp-contract=off -fno-strict-aliasing -Wall -Wno-unknown-pragmas)
target_compile_options(cuda_double PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:${cxx_options}>")
set_target_properties(cuda_double PROPERTIES CXX_STANDARD 17 CXX_VISIBILITY_PRESET hidden)
target_link_options(cuda_double PRIVATE LINKER:-Bsymbolic)
add_dependencies(doubles cuda_double)

add_check(ops_cuda_double check_gpu_ops)
set_tests_properties(ops_cuda_double PROPERTIES ENVIRONMENT
                     "OVERSPILL_CUDA_MODULE=$<TARGET_FILE:cuda_double>;CUDA_DOUBLE_CARDS=2")
