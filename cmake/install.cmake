# Installs the library and the package for find_package(ropewalk). A wheel has the same layout
# under its `ropewalk` folder.

include(CMakePackageConfigHelpers)

# Lets the dynamic linker alone load the wheel's library, beside the tvm_ffi wheel.
set_target_properties(ropewalk PROPERTIES INSTALL_RPATH "$ORIGIN;$ORIGIN/../../tvm_ffi/lib")
install(TARGETS ropewalk LIBRARY DESTINATION lib)

write_basic_package_version_file(ropewalk-config-version.cmake COMPATIBILITY SameMajorVersion)
install(FILES cmake/ropewalk-config.cmake ${PROJECT_BINARY_DIR}/ropewalk-config-version.cmake
        DESTINATION lib/cmake/ropewalk)
