# The linker keeps one copy of an inline function. If the kernels of a wide instruction set define
# one outside their own namespace, a processor without that set may end up running it.

execute_process(COMMAND ${NM} --defined-only --extern-only ${LIBRARY}
  OUTPUT_VARIABLE listing COMMAND_ERROR_IS_FATAL ANY)
string(REPLACE "\n\n" ";" objects "${listing}")

set(checked 0)
foreach(object IN LISTS objects)
  if(NOT object MATCHES " _ZNK?8ropewalk3cpu(8baseline|4avx2|6avx512)")
    continue()
  endif()
  set(namespace 8ropewalk3cpu${CMAKE_MATCH_1})
  math(EXPR checked "${checked} + 1")
  string(REGEX MATCHALL " [TW] _Z[^\n]+" functions "${object}")
  list(FILTER functions EXCLUDE REGEX ${namespace})
  if(functions)
    message(FATAL_ERROR "An object of ${namespace} defines ${functions}")
  endif()
endforeach()
if(checked EQUAL 0)
  message(FATAL_ERROR "${LIBRARY} holds no kernels")
endif()
