# `make fuzz-decoder` and `make fuzz-loader` build these targets, and building one runs its fuzzer.
# Both fuzzers run under AddressSanitizer and UBSan, and keep their corpus and findings in the
# build folder. They need Clang 19 with its runtimes, because Clang 16 crashes on the bf16 kernel.
set(FUZZ_SECONDS 600 CACHE STRING "How long to fuzz")
set(FUZZ_INPUT "" CACHE STRING "A finding to run once, instead of fuzzing")
set(FUZZ_FLAGS "" CACHE STRING "More flags for libFuzzer")
separate_arguments(flags UNIX_COMMAND "${FUZZ_FLAGS}")
set(out ${PROJECT_BINARY_DIR})

# Adds the target fuzz-NAME, which runs COMMAND with libFuzzer's flags and folders appended.
function(add_fuzzer name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "SEEDS" "COMMAND")
  file(MAKE_DIRECTORY ${out}/${name}-corpus)
  set(inputs -max_total_time=${FUZZ_SECONDS} ${out}/${name}-corpus ${arg_SEEDS})
  if(FUZZ_INPUT)
    set(inputs ${FUZZ_INPUT})
  endif()
  # Sanitizers fail at start where the kernel randomizes addresses more than they allow for.
  add_custom_target(fuzz-${name}
    COMMAND setarch ${CMAKE_SYSTEM_PROCESSOR} -R env UBSAN_OPTIONS=print_stacktrace=1 ${arg_COMMAND}
      -timeout=20 -artifact_prefix=${out}/${name}- -print_final_stats=1 ${flags} ${inputs}
    WORKING_DIRECTORY ${PROJECT_SOURCE_DIR} USES_TERMINAL VERBATIM)
endfunction()

add_executable(decoder decoder.cpp)
target_link_libraries(decoder PRIVATE core)
target_compile_options(decoder PRIVATE -Wno-missing-field-initializers)
target_link_options(decoder PRIVATE -fsanitize=fuzzer)
add_fuzzer(decoder SEEDS tests/fuzz/decoder_seeds
  COMMAND $<TARGET_FILE:decoder> -dict=tests/fuzz/decoder.dict -max_len=2048 -malloc_limit_mb=64)

# Python isn't linked to libstdc++, whose `throw` the sanitizer must find as it starts.
execute_process(COMMAND ${CMAKE_CXX_COMPILER} -print-file-name=libstdc++.so.6
  OUTPUT_VARIABLE libstdcxx OUTPUT_STRIP_TRAILING_WHITESPACE)
execute_process(COMMAND ${Python_EXECUTABLE} -c "import atheris; print(atheris.path(), end='')"
  OUTPUT_VARIABLE atheris ERROR_QUIET)
add_fuzzer(loader
  COMMAND "LD_PRELOAD=${atheris}/asan_with_fuzzer.so ${libstdcxx}"
    ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1:malloc_context_size=2
    ${Python_EXECUTABLE} -m tests.fuzz.loader $<TARGET_FILE:_native> ${out}/versions
    -max_len=32 -len_control=0 -use_cmp=0 -reduce_inputs=0 -malloc_limit_mb=2100 -rss_limit_mb=8192)
add_custom_target(loader-seeds
  COMMAND ${Python_EXECUTABLE} -m tests.fuzz.versions ${out}/versions
  WORKING_DIRECTORY ${PROJECT_SOURCE_DIR} VERBATIM)
add_dependencies(fuzz-loader loader-seeds)
