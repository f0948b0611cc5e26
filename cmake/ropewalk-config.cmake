# find_package(ropewalk) defines ropewalk::ropewalk. Linking it registers the `ropewalk.*` global
# functions when the program starts. The program links tvm-ffi itself.

if(NOT TARGET ropewalk::ropewalk)
  get_filename_component(ropewalk_LIBRARY "${CMAKE_CURRENT_LIST_DIR}/../../libropewalk.so" ABSOLUTE)
  get_filename_component(ropewalk_LIBRARY_DIR "${ropewalk_LIBRARY}" DIRECTORY)
  add_library(ropewalk::ropewalk SHARED IMPORTED)
  # No symbol of the library is ever named, so a linker would otherwise drop it as unneeded.
  set_target_properties(ropewalk::ropewalk PROPERTIES
    IMPORTED_LOCATION "${ropewalk_LIBRARY}"
    IMPORTED_SONAME libropewalk.so
    INTERFACE_LINK_OPTIONS "LINKER:--push-state,--no-as-needed,${ropewalk_LIBRARY},--pop-state")
endif()
