# Installs the library and the package for find_package(ropewalk). A wheel has the same layout
# under its `ropewalk` folder.

include(CMakePackageConfigHelpers)

# Lets the dynamic linker alone load the wheel's library, beside the tvm_ffi wheel, and find
# cuBLASLt where NVIDIA's wheels for CUDA 13 and 12 put it.
set_target_properties(ropewalk PROPERTIES INSTALL_RPATH
  "$ORIGIN;$ORIGIN/../../tvm_ffi/lib;$ORIGIN/../../nvidia/cu13/lib;$ORIGIN/../../nvidia/cublas/lib")
install(TARGETS ropewalk LIBRARY DESTINATION lib)

# The build tree holds the package too, in the same place relative to the library.
set(package_dir ${PROJECT_BINARY_DIR}/cmake/ropewalk)
configure_file(cmake/ropewalk-config.cmake ${package_dir}/ropewalk-config.cmake COPYONLY)
write_basic_package_version_file(${package_dir}/ropewalk-config-version.cmake
                                 COMPATIBILITY SameMajorVersion)
install(DIRECTORY ${package_dir} DESTINATION lib/cmake)
