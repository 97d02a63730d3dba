cmake_minimum_required(VERSION 3.24)
project(embserve LANGUAGES CXX)

set(EMBSERVE_CUDA "AUTO" CACHE STRING "Build the CUDA extension: ON, OFF, or AUTO if nvcc can")
set(EMBSERVE_SANITIZE "" CACHE STRING "A value for -fsanitize=, such as thread or address,undefined")
option(EMBSERVE_FUZZ "Instrument the build for the fuzzers, which needs Clang" OFF)
# Much of a file's compile time is the standard library, so files compile several at once.
set(CMAKE_UNITY_BUILD_BATCH_SIZE 11 CACHE STRING "Files to compile as one, or 0 for all")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
find_package(Threads REQUIRED)

if(EMBSERVE_SANITIZE)
  set(CMAKE_CXX_FLAGS_RELEASE "-O0 -g1 -fsanitize=${EMBSERVE_SANITIZE} -fno-sanitize-recover=all")
elseif(EMBSERVE_FUZZ)
  # Atheris's runtime lacks the checks of C++ types.
  string(JOIN " " CMAKE_CXX_FLAGS_DEBUG -O1 -g1 -fno-omit-frame-pointer -D_GLIBCXX_ASSERTIONS
    -fsanitize=address,undefined,fuzzer-no-link -fno-sanitize=vptr,function
    -fno-sanitize-recover=all)
  set(CMAKE_BUILD_TYPE Debug)
endif()

add_library(options INTERFACE)
target_include_directories(options INTERFACE csrc)
target_link_libraries(options INTERFACE Threads::Threads)
target_compile_options(options INTERFACE
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra>"
  # GCC 12 raises these inside its own std::string and intrinsics.
  "$<$<COMPILE_LANG_AND_ID:CXX,GNU>:-Wno-restrict;-Wno-maybe-uninitialized;-Wno-uninitialized>")

# Everything that needs neither Python nor CUDA.
file(GLOB core_sources CONFIGURE_DEPENDS
  csrc/base/*.cpp csrc/telemetry/*.cpp csrc/tables/*.cpp csrc/dense/*.cpp csrc/schema/*.cpp
  csrc/catalog/*.cpp csrc/retrieval/*.cpp csrc/request/*.cpp csrc/batch/*.cpp csrc/wire/*.cpp
  csrc/experiments/*.cpp csrc/cluster/*.cpp csrc/runtime/*.cpp csrc/recommend/*.cpp
  csrc/parquet/*.cpp csrc/link/*.cpp csrc/serving/*.cpp)
list(FILTER core_sources EXCLUDE REGEX "/kernel[^/]*$")
add_library(core STATIC ${core_sources} csrc/tables/cpu/lookup.cpp)
target_link_libraries(core PUBLIC options)
set_target_properties(core PROPERTIES UNITY_BUILD ON)

set(isas portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  list(APPEND isas avx2 avx512)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  list(APPEND isas neon)
endif()
set(flags_avx2 -mavx2 -mfma -mf16c -mtune=skylake)
set(flags_avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c -mtune=skylake-avx512)
set(bf16_flags_avx512 -mavx512bf16)
set(dot_flags_avx512 -mavx512vnni)
set(dot_flags_neon -march=armv8.2-a+dotprod)
# Without fused multiply-adds, an int8 layer rounds alike in every tile and on every processor.
set_source_files_properties(csrc/dense/kernel_int8.cpp PROPERTIES COMPILE_OPTIONS -ffp-contract=off)

function(compile_for target isa)
  string(TOUPPER ${isa} upper)
  target_link_libraries(${target} PRIVATE options)
  target_compile_definitions(${target} PRIVATE EMBSERVE_ISA=${isa} EMBSERVE_ISA_${upper})
  target_compile_options(${target} PRIVATE ${flags_${isa}} ${ARGN})
endfunction()

# The kernels, once for each instruction set. Only these files get its flags.
foreach(isa IN LISTS isas)
  add_library(kernels_${isa} OBJECT csrc/tables/cpu/kernel.cpp csrc/dense/kernel.cpp
    csrc/dense/kernel_int8.cpp csrc/catalog/kernel.cpp csrc/retrieval/kernel.cpp)
  compile_for(kernels_${isa} ${isa})
  add_library(bf16_${isa} OBJECT csrc/dense/kernel_bf16.cpp)
  compile_for(bf16_${isa} ${isa} ${bf16_flags_${isa}})
  target_sources(core PRIVATE $<TARGET_OBJECTS:kernels_${isa}> $<TARGET_OBJECTS:bf16_${isa}>)
  if(dot_flags_${isa})
    add_library(int8_dot_${isa} OBJECT csrc/dense/kernel_int8.cpp)
    compile_for(int8_dot_${isa} ${isa} ${dot_flags_${isa}} -DEMBSERVE_INT8_DOT)
    target_sources(core PRIVATE $<TARGET_OBJECTS:int8_dot_${isa}>)
  endif()
endforeach()
if(avx512 IN_LIST isas)
  add_library(vnni OBJECT csrc/retrieval/kernel_vnni.cpp)
  compile_for(vnni avx512 ${dot_flags_avx512})
  target_sources(core PRIVATE $<TARGET_OBJECTS:vnni>)
endif()

if(EMBSERVE_FUZZ)
  # The loader's fuzzer also needs the extension, which the rest of this file builds.
  add_subdirectory(tests/fuzz)
elseif(NOT SKBUILD)
  # Without pip there is no extension to build: only the native tests and benchmarks.
  enable_testing()
  add_subdirectory(tests/native)
  add_subdirectory(loadtest/native)
  return()
endif()

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

file(GLOB binding_sources CONFIGURE_DEPENDS csrc/bindings/*.cpp)
list(FILTER binding_sources EXCLUDE REGEX "cuda\\.cpp$")
nanobind_add_module(_native NB_SUPPRESS_WARNINGS NOSTRIP ${binding_sources})
target_link_libraries(_native PRIVATE core)
set_target_properties(_native PROPERTIES UNITY_BUILD ON)
if(TARGET nanobind-static)
  set_target_properties(nanobind-static PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
endif()
install(TARGETS _native LIBRARY DESTINATION embserve)
install(DIRECTORY models/demo/1 models/demo/catalog DESTINATION embserve/demo_repository/demo)

if(EMBSERVE_CUDA)
  include(csrc/tables/cuda/kernels.cmake)
  build_cuda_kernels()
else()
  set(why_no_cuda "EMBSERVE_CUDA was ${EMBSERVE_CUDA}")
endif()
string(TOUPPER "${EMBSERVE_CUDA}" cuda_mode)
if(cuda_libraries)
  nanobind_add_module(_cuda NB_SUPPRESS_WARNINGS csrc/bindings/cuda.cpp)
  target_link_libraries(_cuda PRIVATE options ${cuda_libraries})
  install(TARGETS _cuda LIBRARY DESTINATION embserve)
elseif(EMBSERVE_CUDA AND NOT cuda_mode STREQUAL "AUTO")
  message(FATAL_ERROR "EMBSERVE_CUDA is ${EMBSERVE_CUDA}, but ${why_no_cuda}")
else()
  # pip hides this message, so the package keeps the reason for `embserve info`.
  message(NOTICE "Building for the CPU only, because ${why_no_cuda}")
  file(WRITE "${CMAKE_BINARY_DIR}/why_no_cuda.txt" "${why_no_cuda}")
  install(FILES "${CMAKE_BINARY_DIR}/why_no_cuda.txt" DESTINATION embserve)
endif()
