add_executable(log_benchmark EXCLUDE_FROM_ALL log_benchmark.cpp)
target_link_libraries(log_benchmark PRIVATE core)

add_library(memory_floor MODULE EXCLUDE_FROM_ALL memory_floor.cpp)
target_link_libraries(memory_floor PRIVATE options)
