find_package(Threads REQUIRED)

file(GLOB cpu_sources CONFIGURE_DEPENDS *.cc)
add_library(ropewalk_cpu STATIC ${cpu_sources})
set_target_properties(ropewalk_cpu PROPERTIES POSITION_INDEPENDENT_CODE ON)
target_link_libraries(ropewalk_cpu PUBLIC ropewalk_core Threads::Threads)

file(GLOB kernel_sources CONFIGURE_DEPENDS kernels/*.cc)

# Builds kernels/ into the namespace `isa`; the other arguments are compiler flags. The kernels are
# optimised in every build type, because they rely on inlining: see kernels/simd.h.
function(ropewalk_add_cpu_kernels isa)
  set(target ropewalk_cpu_${isa})
  add_library(${target} OBJECT ${kernel_sources})
  set_target_properties(${target} PROPERTIES POSITION_INDEPENDENT_CODE ON)
  target_link_libraries(${target} PRIVATE ropewalk_core)
  target_compile_definitions(${target} PRIVATE ROPEWALK_ISA=${isa})
  target_compile_options(${target} PRIVATE -O2 -ffp-contract=off -fno-fast-math ${ARGN})
  target_sources(ropewalk_cpu PRIVATE $<TARGET_OBJECTS:${target}>)
endfunction()

ropewalk_add_cpu_kernels(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|amd64|AMD64)$")
  set(avx2_flags -mavx2 -mfma -mf16c)
  ropewalk_add_cpu_kernels(avx2 ${avx2_flags})
  ropewalk_add_cpu_kernels(avx512 ${avx2_flags} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  target_compile_definitions(ropewalk_cpu PRIVATE ROPEWALK_X86_KERNELS)
endif()
