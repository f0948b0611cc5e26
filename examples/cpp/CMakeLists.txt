cmake_minimum_required(VERSION 3.24)
project(ropewalk_example LANGUAGES CXX)

# Put the folders of ropewalk, tvm_ffi and tvm on CMAKE_PREFIX_PATH. Nothing here runs Python.
find_package(ropewalk CONFIG REQUIRED)
find_path(TVM_FFI_INCLUDE tvm/ffi/function.h REQUIRED)
find_path(DLPACK_INCLUDE dlpack/dlpack.h REQUIRED)
find_library(TVM_FFI_LIBRARY tvm_ffi REQUIRED)
find_library(TVM_RUNTIME_LIBRARY tvm_runtime REQUIRED)

add_executable(generate generate.cc)
target_compile_features(generate PRIVATE cxx_std_20)
target_include_directories(generate SYSTEM PRIVATE ${TVM_FFI_INCLUDE} ${DLPACK_INCLUDE})
# TVM's runtime is reached through the global functions that it registers, never by a symbol.
target_link_options(generate PRIVATE LINKER:--no-as-needed)
target_link_libraries(generate PRIVATE ropewalk::ropewalk ${TVM_RUNTIME_LIBRARY} ${TVM_FFI_LIBRARY})
