file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(native_tests ${sources})
target_link_libraries(native_tests PRIVATE core)
set_target_properties(native_tests PROPERTIES UNITY_BUILD ON)
