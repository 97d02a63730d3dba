add_executable(log_benchmark EXCLUDE_FROM_ALL log_benchmark.cpp)
target_link_libraries(log_benchmark PRIVATE core)

add_library(memory_floor MODULE EXCLUDE_FROM_ALL memory_floor.cpp)
target_link_libraries(memory_floor PRIVATE options)

foreach(isa IN LISTS isas)
  add_library(peak_${isa} MODULE EXCLUDE_FROM_ALL peak.cpp)
  compile_for(peak_${isa} ${isa})
endforeach()
