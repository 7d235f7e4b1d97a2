# Installs the library with its headers and the files that find_package(moekern) reads.
include(CMakePackageConfigHelpers)

# A wheel finds TVM-FFI's package beside its own. Other builds remember where theirs was.
set(rpath "$ORIGIN" "$ORIGIN/../../tvm_ffi/lib")
if(NOT MOEKERN_PYTHON)
  cmake_path(GET moekern_tvm_ffi_library PARENT_PATH tvm_ffi_libraries)
  set(lasting_tvm_ffi ${tvm_ffi_libraries} ${moekern_tvm_ffi_headers})
  list(APPEND rpath ${tvm_ffi_libraries})
endif()
set_target_properties(moekern PROPERTIES INSTALL_RPATH "${rpath}")

set(folder lib/cmake/moekern)
install(TARGETS moekern EXPORT moekernTargets LIBRARY DESTINATION lib INCLUDES DESTINATION include)
install(DIRECTORY cpp/include/ DESTINATION include)
install(EXPORT moekernTargets NAMESPACE moekern:: DESTINATION ${folder})
configure_package_config_file(cmake/moekernConfig.cmake.in package/moekernConfig.cmake
                              INSTALL_DESTINATION ${folder})
write_basic_package_version_file(package/moekernConfigVersion.cmake COMPATIBILITY SameMinorVersion)
install(DIRECTORY ${PROJECT_BINARY_DIR}/package/ DESTINATION ${folder})
install(FILES cmake/tvm_ffi.cmake DESTINATION ${folder})
