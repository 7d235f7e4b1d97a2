# Defines the target tvm_ffi. TVM-FFI's own CMake package needs a Python interpreter, so this looks
# for the files: under TVM_FFI_ROOT, or in the apache-tvm-ffi package when building for Python.
if(NOT TVM_FFI_ROOT AND Python_EXECUTABLE)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c "import importlib.util as u; print(u.find_spec('tvm_ffi').submodule_search_locations[0])"
    OUTPUT_VARIABLE TVM_FFI_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
endif()
find_library(tvm_ffi_library tvm_ffi HINTS ${TVM_FFI_ROOT}/lib NO_CACHE REQUIRED)
find_path(tvm_ffi_headers tvm/ffi/c_api.h HINTS ${TVM_FFI_ROOT}/include NO_CACHE REQUIRED)

add_library(tvm_ffi SHARED IMPORTED GLOBAL)
set_target_properties(tvm_ffi PROPERTIES
  IMPORTED_LOCATION ${tvm_ffi_library} INTERFACE_INCLUDE_DIRECTORIES ${tvm_ffi_headers})
