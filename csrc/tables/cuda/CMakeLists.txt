# The CUDA kernels are a separate CMake project, because any nvcc failure is fatal to a project that
# enables CUDA. kernels.cmake builds this project, and can continue without CUDA if the build fails.
cmake_minimum_required(VERSION 3.24)
if(NOT CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  # The driver compiles the PTX of 80-virtual for any card that is newer than these.
  set(CMAKE_CUDA_ARCHITECTURES 75-real 80-real 90-real 80-virtual)
endif()
project(kernels LANGUAGES CUDA)

add_library(kernels STATIC lookup.cu stream.cu)
set_target_properties(kernels PROPERTIES POSITION_INDEPENDENT_CODE ON CUDA_VISIBILITY_PRESET hidden)
target_include_directories(kernels PRIVATE ../..)
# CMake before 3.25.2, which Debian 12 has, can't ask nvcc for C++20 by CUDA_STANDARD.
target_compile_options(kernels PRIVATE -std=c++20 --threads=0)

find_library(runtime cudart_static HINTS ${CMAKE_CUDA_IMPLICIT_LINK_DIRECTORIES} REQUIRED)
file(GENERATE OUTPUT libraries.txt CONTENT "$<TARGET_FILE:kernels>;${runtime};dl;rt")
