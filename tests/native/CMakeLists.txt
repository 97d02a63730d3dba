file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(native_tests ${sources} ../fuzz/decoder.cpp)
target_link_libraries(native_tests PRIVATE core)
target_compile_definitions(native_tests PRIVATE
  DECODER_SEEDS="${PROJECT_SOURCE_DIR}/tests/fuzz/decoder_seeds")
set_target_properties(native_tests PROPERTIES UNITY_BUILD ON)
# The fuzz target's designated initializers leave out the fields that keep their defaults.
set_source_files_properties(../fuzz/decoder.cpp PROPERTIES
  COMPILE_OPTIONS -Wno-missing-field-initializers)

# Each CTest test below builds what it runs. Its label names the make target that runs it.

add_test(NAME build COMMAND ${CMAKE_COMMAND} --build ${PROJECT_BINARY_DIR} --target native_tests)
set_tests_properties(build PROPERTIES FIXTURES_SETUP built)

# Adds a test whose command, the remaining arguments, runs this build's native_tests.
function(test_this_build name label)
  add_test(NAME ${name} COMMAND ${ARGN})
  set_tests_properties(${name} PROPERTIES LABELS ${label} FIXTURES_REQUIRED built TIMEOUT 600)
endfunction()

# Adds a test that builds native_tests again with OPTIONS, and runs COMMAND in that build's folder.
function(test_another_build name label)
  cmake_parse_arguments(PARSE_ARGV 2 arg "" "" "OPTIONS;COMMAND")
  add_test(NAME ${name} COMMAND ${CMAKE_CTEST_COMMAND}
    --build-and-test ${PROJECT_SOURCE_DIR} ${PROJECT_BINARY_DIR}/${name}
    --build-generator ${CMAKE_GENERATOR} --build-makeprogram ${CMAKE_MAKE_PROGRAM}
    --build-noclean --build-target native_tests --test-timeout 600
    --build-options -DCMAKE_UNITY_BUILD_BATCH_SIZE=0 ${arg_OPTIONS}
    --test-command ${arg_COMMAND})
  set_tests_properties(${name} PROPERTIES LABELS ${label})
endfunction()

# Adds a test that skips, or that fails if EMBSERVE_REQUIRE_TOOLS is set.
# The reason is part of the name, because CTest hides a skipped test's output.
function(test_lacks_tool name label tool)
  set(name "${name} (needs ${tool})")
  add_test(NAME ${name} COMMAND sh -c [[test -z "$EMBSERVE_REQUIRE_TOOLS" && exit 77]])
  set_tests_properties(${name} PROPERTIES LABELS ${label} SKIP_RETURN_CODE 77)
endfunction()

test_this_build(optimized native native_tests)
test_this_build(selecting_no_test_fails native native_tests no_such_test)
test_this_build(expecting_other_isas_fails native native_tests --isas=none log_)
set_tests_properties(selecting_no_test_fails expecting_other_isas_fails PROPERTIES WILL_FAIL ON)

# A sanitized or cross-compiled build starts no further builds.
if(EMBSERVE_SANITIZE OR CMAKE_CROSSCOMPILING)
  return()
endif()

# Sanitizers fail at start where the kernel randomizes addresses more than they allow for.
set(fixed_addresses setarch ${CMAKE_SYSTEM_PROCESSOR} -R)
execute_process(COMMAND ${fixed_addresses} true RESULT_VARIABLE failed ERROR_QUIET)
if(failed)
  set(fixed_addresses "")
endif()

# The remaining arguments are the prefixes of the tests to run. Without any, every test runs.
function(test_sanitized name sanitizers)
  set(probe ${CMAKE_CURRENT_BINARY_DIR}/${name}_probe)
  file(WRITE ${probe}.cpp "int main() {}\n")
  execute_process(COMMAND ${CMAKE_CXX_COMPILER} -fsanitize=${sanitizers} ${probe}.cpp -o ${probe}
    RESULT_VARIABLE failed ERROR_QUIET)
  if(NOT failed)
    execute_process(COMMAND ${fixed_addresses} ${probe} RESULT_VARIABLE failed ERROR_QUIET)
  endif()
  if(failed)
    test_lacks_tool(${name} sanitizers "a compiler and a kernel for -fsanitize=${sanitizers}")
  else()
    test_another_build(${name} sanitizers
      OPTIONS -DCMAKE_CXX_COMPILER=${CMAKE_CXX_COMPILER} -DEMBSERVE_SANITIZE=${sanitizers}
      COMMAND ${fixed_addresses} tests/native/native_tests ${ARGN})
  endif()
endfunction()

test_sanitized(address_and_undefined address,undefined)
test_sanitized(thread thread threads_)

if(NOT CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
  set(name "emulators (need an x86-64 host)")
  add_test(NAME ${name} COMMAND false)
  set_tests_properties(${name} PROPERTIES LABELS emulators SKIP_RETURN_CODE 1)
  return()
endif()

find_program(qemu_arm qemu-aarch64 NO_CACHE)
find_program(arm_compiler aarch64-linux-gnu-g++ NO_CACHE)
if(qemu_arm AND arm_compiler)
  test_another_build(arm emulators
    OPTIONS -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64
      -DCMAKE_CXX_COMPILER=${arm_compiler} -DCMAKE_CXX_FLAGS_RELEASE=-O0
      -DCMAKE_EXE_LINKER_FLAGS=-static
    COMMAND ${qemu_arm} tests/native/native_tests --isas=portable,neon kernel_ fuzzed_ log_)
  # The emulator's default processor has the dot product of bytes, and this one lacks it.
  add_test(NAME cortex-a53 COMMAND ${qemu_arm} -cpu cortex-a53
    ${PROJECT_BINARY_DIR}/arm/tests/native/native_tests kernel_int8_)
  set_tests_properties(arm PROPERTIES FIXTURES_SETUP built_for_arm)
  set_tests_properties(cortex-a53 PROPERTIES LABELS emulators FIXTURES_REQUIRED built_for_arm)
else()
  test_lacks_tool(arm emulators "qemu-aarch64 and aarch64-linux-gnu-g++")
endif()

find_program(qemu_x86 qemu-x86_64 NO_CACHE)
function(test_older_x86 cpu isas)
  if(qemu_x86)
    test_this_build(${cpu} emulators
      ${qemu_x86} -cpu ${cpu} $<TARGET_FILE:native_tests> --isas=${isas} kernel_ fuzzed_)
  else()
    test_lacks_tool(${cpu} emulators qemu-x86_64)
  endif()
endfunction()

test_older_x86(qemu64 portable)
test_older_x86(Haswell portable,avx2)
