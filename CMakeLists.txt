cmake_minimum_required(VERSION 3.24)

file(STRINGS pyproject.toml version_line REGEX "^version = ")
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" version "${version_line}")
project(ropewalk VERSION ${version} LANGUAGES CXX)

if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

option(ROPEWALK_TESTS "Build the C++ tests" ON)
set(ROPEWALK_SANITIZE "" CACHE STRING "Sanitizers for host code: address,undefined or thread")

include(3rdparty/tvm_ffi.cmake)
include(3rdparty/cuda.cmake)
find_package(Threads REQUIRED)

add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers>")
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND CMAKE_CXX_COMPILER_VERSION MATCHES "^12")
  add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wno-restrict>")  # misfires inside std::string
endif()
if(ROPEWALK_SANITIZE)
  set(sanitize -fsanitize=${ROPEWALK_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer -g1)
  add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:${sanitize}>")
  add_link_options(-fsanitize=${ROPEWALK_SANITIZE})
endif()

file(GLOB core_sources CONFIGURE_DEPENDS src/ropewalk/core/*.cc)
add_library(ropewalk_core STATIC ${core_sources})
target_include_directories(ropewalk_core PUBLIC src)

file(GLOB ops_sources CONFIGURE_DEPENDS src/ropewalk/ops/*.cc)
add_library(ropewalk_ops STATIC ${ops_sources})
target_link_libraries(ropewalk_ops PUBLIC ropewalk_core)
target_compile_definitions(ropewalk_ops PRIVATE ROPEWALK_VERSION="${PROJECT_VERSION}")

file(GLOB cache_sources CONFIGURE_DEPENDS src/ropewalk/cache/*.cc)
add_library(ropewalk_cache STATIC ${cache_sources})
target_link_libraries(ropewalk_cache PUBLIC ropewalk_core)

add_subdirectory(src/ropewalk/cpu)
target_link_libraries(ropewalk_ops PUBLIC ropewalk_cpu)
if(ROPEWALK_CUDA)
  add_subdirectory(src/ropewalk/cuda)
  target_link_libraries(ropewalk_ops PRIVATE ropewalk_cuda)
  target_compile_definitions(ropewalk_ops PRIVATE ROPEWALK_WITH_CUDA)
endif()

file(GLOB adapter_sources CONFIGURE_DEPENDS tvm_wrapper/adapter/*.cc)
file(GLOB_RECURSE wrapper_sources CONFIGURE_DEPENDS tvm_wrapper/*.cc)
list(REMOVE_ITEM wrapper_sources ${adapter_sources})
add_library(ropewalk_adapter STATIC ${adapter_sources})
target_include_directories(ropewalk_adapter PUBLIC ${PROJECT_SOURCE_DIR})
target_link_libraries(ropewalk_adapter PUBLIC ropewalk_cache ropewalk_ops tvm_ffi::shared)

add_library(ropewalk_registrations OBJECT ${wrapper_sources})
target_link_libraries(ropewalk_registrations PUBLIC ropewalk_adapter)

add_library(ropewalk SHARED)
target_link_libraries(ropewalk PRIVATE ropewalk_registrations)
# The static CUDA runtime must not meet the one that PyTorch or TVM loads.
target_link_options(ropewalk PRIVATE LINKER:--exclude-libs,ALL LINKER:--as-needed)

include(cmake/install.cmake)

if(ROPEWALK_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()
