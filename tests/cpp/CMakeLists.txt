# Each *_test.cc is one program and one ctest test.

add_library(test_harness STATIC harness.cc)
target_include_directories(test_harness PUBLIC .)

file(GLOB_RECURSE test_sources CONFIGURE_DEPENDS *_test.cc)
foreach(source IN LISTS test_sources)
  get_filename_component(name ${source} NAME_WE)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE test_harness ropewalk_adapter Threads::Threads)
  add_test(NAME ${name} COMMAND ${name})
endforeach()

# The real registrations and the real ops, as built with CUDA, over back ends that only take notes.
target_sources(dispatch_test PRIVATE fake_back_ends.cc ${ops_sources})
target_compile_definitions(dispatch_test PRIVATE ROPEWALK_WITH_CUDA ROPEWALK_VERSION="test")
target_link_libraries(dispatch_test PRIVATE ropewalk_registrations)

# It compiles code that is written for nvcc.
target_compile_options(scheduler_test PRIVATE -Wno-unknown-pragmas -Wno-parentheses -Wno-sign-compare)

# The CPU kernels again on each instruction set; one that this machine lacks shows as skipped.
foreach(name cpu_attention_test cpu_rope_test cpu_merge_test cpu_layers_test)
  foreach(isa baseline avx2 avx512)
    add_test(NAME ${name}_${isa} COMMAND ${name})
    set_tests_properties(${name}_${isa} PROPERTIES
      ENVIRONMENT "ROPEWALK_CPU_ISA=${isa};ROPEWALK_NUM_THREADS=3"
      SKIP_REGULAR_EXPRESSION "expected one that this machine runs")
  endforeach()
endforeach()
add_test(NAME cpu_kernel_symbols_test
  COMMAND ${CMAKE_COMMAND} -DNM=${CMAKE_NM} -DLIBRARY=$<TARGET_FILE:ropewalk_cpu>
    -P ${CMAKE_CURRENT_SOURCE_DIR}/cpu/kernel_symbols.cmake)
