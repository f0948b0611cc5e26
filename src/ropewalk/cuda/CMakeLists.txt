# Hopper's own instructions get a target of their own, since they assemble for nothing else.
set(ROPEWALK_CUDA_ARCHITECTURES "80-real;90" CACHE STRING "Architectures of the portable kernels")
if(ROPEWALK_NATIVE)
  # A GPU that is newer than nvcc runs PTX.
  execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --list-gpu-code OUTPUT_VARIABLE known)
  set(ROPEWALK_CUDA_ARCHITECTURES "")
  foreach(gpu IN LISTS native_gpus)
    if(known MATCHES "sm_${gpu}\n")
      list(APPEND ROPEWALK_CUDA_ARCHITECTURES ${gpu}-real)
    else()
      list(APPEND ROPEWALK_CUDA_ARCHITECTURES 90-virtual)
    endif()
  endforeach()
endif()

# One small file for each launcher, dtype and head size keeps the build parallel.
function(add_instances target namespace header)
  string(REPLACE ";" "," dims "${ARGN}")
  set(${namespace}_dims ${dims} PARENT_SCOPE)
  foreach(dtype Float16 BFloat16)
    foreach(dim ${ARGN})
      set(file ${CMAKE_CURRENT_BINARY_DIR}/${namespace}_${dtype}_${dim}.cu)
      file(CONFIGURE OUTPUT ${file} CONTENT [[
#include "ropewalk/cuda/attention/@header@.cuh"
namespace ropewalk::cuda::@namespace@ {
template void Launch<DType::k@dtype@, @dim@>(const AttentionJob&, Stream);
}
]] @ONLY)
      target_sources(${target} PRIVATE ${file})
    endforeach()
  endforeach()
endfunction()

add_library(ropewalk_cuda_sm90 OBJECT linear/few_rows_sm90.cu linear/many_rows_sm90.cu)
set_target_properties(ropewalk_cuda_sm90 PROPERTIES CUDA_ARCHITECTURES 90a-real)
add_instances(ropewalk_cuda_sm90 sm90 prefill/launch 64 128 192 256 512 576)

file(GLOB_RECURSE portable_sources CONFIGURE_DEPENDS *.cc *.cu)
list(FILTER portable_sources EXCLUDE REGEX "sm90\\.c[cu]$")
add_library(ropewalk_cuda STATIC ${portable_sources} $<TARGET_OBJECTS:ropewalk_cuda_sm90>)
set_target_properties(ropewalk_cuda PROPERTIES CUDA_ARCHITECTURES "${ROPEWALK_CUDA_ARCHITECTURES}")
add_instances(ropewalk_cuda decode decode/kernel 64 128 256 512 576)
add_instances(ropewalk_cuda sm80 prefill/launch 64 128 256)

target_link_libraries(ropewalk_cuda PRIVATE ${CMAKE_DL_LIBS})

set(built_for ${ROPEWALK_CUDA_ARCHITECTURES})
if(ROPEWALK_NATIVE AND NOT 90 IN_LIST native_gpus)
  set_target_properties(ropewalk_cuda_sm90 PROPERTIES
    SOURCES without_sm90.cc COMPILE_DEFINITIONS ROPEWALK_SM90_DIMS=${sm90_dims})
else()
  list(APPEND built_for 90a)
endif()

string(REGEX REPLACE "([0-9]+)(-real|-virtual)?" "sm_\\1" built_for "${built_for}")
string(REPLACE ";" ", " built_for "${built_for}")
set_source_files_properties(runtime/inventory.cc PROPERTIES
  COMPILE_DEFINITIONS "ROPEWALK_CUDA_ARCHITECTURES=\"${built_for}\"")

foreach(target ropewalk_cuda ropewalk_cuda_sm90)
  target_link_libraries(${target} PUBLIC ropewalk_core)
  target_include_directories(${target} SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
  target_compile_options(${target} PRIVATE
    "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;-Xfatbin=-compress-all>")
endforeach()
