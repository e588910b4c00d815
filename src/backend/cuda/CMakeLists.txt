# The CUDA back end is a module of its own, so that nothing else needs CUDA's libraries to start.
file(GLOB cuda_kernels CONFIGURE_DEPENDS *.cu)
file(GLOB cuda_host_sources CONFIGURE_DEPENDS *.c)
foreach(name decimal dtype error sizes)
  list(APPEND cuda_host_sources ${PROJECT_SOURCE_DIR}/src/base/${name}.c)
endforeach()
set(cuda_kernels ${cuda_kernels} PARENT_SCOPE) # for the test double
set(cuda_host_sources ${cuda_host_sources} PARENT_SCOPE)

if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  # Each also serves the rest of its generation. Later cards compile the last one's PTX.
  set(CMAKE_CUDA_ARCHITECTURES 75-real 80-real 86-real 90)
  if(CUDAToolkit_VERSION VERSION_GREATER_EQUAL 12.8)
    list(APPEND CMAKE_CUDA_ARCHITECTURES 100-real 120)
  endif()
endif()
set(CMAKE_CUDA_COMPILER ${CUDAToolkit_NVCC_EXECUTABLE} CACHE FILEPATH "The CUDA compiler")
enable_language(CUDA)

add_library(cuda_module MODULE ${cuda_kernels} ${cuda_host_sources})
target_include_directories(cuda_module PRIVATE ${PROJECT_SOURCE_DIR}/include
                                               ${PROJECT_SOURCE_DIR}/src)
target_compile_options(cuda_module PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:--extended-lambda>)
set_source_files_properties(training.cu PROPERTIES COMPILE_OPTIONS --fmad=false)
target_link_libraries(cuda_module PRIVATE CUDA::cublas m)
target_link_options(cuda_module PRIVATE LINKER:--no-undefined LINKER:--exclude-libs=ALL)
set_target_properties(cuda_module PROPERTIES OUTPUT_NAME overspill-cuda CUDA_STANDARD 17
                                             CUDA_VISIBILITY_PRESET hidden
                                             LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
