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
