# find_package(commsvc) gives the library commsvc::commsvc and the program commsvc::command.

# The real path, because /lib may be a link to /usr/lib.
get_filename_component(_commsvc_prefix "${CMAKE_CURRENT_LIST_DIR}" REALPATH)
get_filename_component(_commsvc_prefix "${_commsvc_prefix}/../../.." ABSOLUTE)

if(NOT TARGET commsvc::commsvc)
  add_library(commsvc::commsvc SHARED IMPORTED)
  set_target_properties(commsvc::commsvc PROPERTIES
    IMPORTED_LOCATION "${_commsvc_prefix}/lib/libcommsvc.so.1"
    IMPORTED_SONAME libcommsvc.so.1
    INTERFACE_INCLUDE_DIRECTORIES "${_commsvc_prefix}/include")

  add_executable(commsvc::command IMPORTED)
  set_target_properties(commsvc::command PROPERTIES IMPORTED_LOCATION "${_commsvc_prefix}/bin/commsvc")
endif()

unset(_commsvc_prefix)
