# The least that a program needs to find ropewalk's global functions.
cmake_minimum_required(VERSION 3.24)
project(consumer CXX)

find_package(ropewalk 0.1 REQUIRED)

add_executable(consumer main.cc)
target_include_directories(consumer PRIVATE ${TVM_FFI_DIR}/include)
target_link_libraries(consumer PRIVATE ropewalk::ropewalk ${TVM_FFI_DIR}/lib/libtvm_ffi.so)
