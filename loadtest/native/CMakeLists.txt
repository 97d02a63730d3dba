add_executable(log_benchmark EXCLUDE_FROM_ALL log_benchmark.cpp)
target_link_libraries(log_benchmark PRIVATE core)

add_library(memory_floor MODULE EXCLUDE_FROM_ALL memory_floor.cpp)
target_link_libraries(memory_floor PRIVATE options)

add_library(lock_times MODULE EXCLUDE_FROM_ALL lock_times.cpp)
target_link_libraries(lock_times PRIVATE options ${CMAKE_DL_LIBS})

foreach(isa IN LISTS isas)
  add_library(peak_${isa} MODULE EXCLUDE_FROM_ALL peak.cpp)
  compile_for(peak_${isa} ${isa})
endforeach()
