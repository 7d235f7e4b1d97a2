# Defines moekern::tvm_ffi, for this build and for users of the installed package. TVM-FFI's own
# CMake package needs a Python interpreter, so this looks for the files.
if(TARGET moekern::tvm_ffi)
  return()
endif()
find_library(moekern_tvm_ffi_library tvm_ffi HINTS ${TVM_FFI_ROOT} ${moekern_tvm_ffi_hints}
             PATH_SUFFIXES lib NO_CACHE)
find_path(moekern_tvm_ffi_headers tvm/ffi/c_api.h HINTS ${TVM_FFI_ROOT} ${moekern_tvm_ffi_hints}
          PATH_SUFFIXES include NO_CACHE)
if(NOT moekern_tvm_ffi_library OR NOT moekern_tvm_ffi_headers)
  set(moekern_NOT_FOUND_MESSAGE "moekern needs TVM-FFI: set TVM_FFI_ROOT to the folder with its \
lib/ and include/, such as tvm_ffi/ in an unzipped wheel of apache-tvm-ffi")
  return()
endif()

# A program's RUNPATH serves only the libraries that it names itself, so it must name this one even
# if it calls nothing in it.
add_library(moekern::tvm_ffi SHARED IMPORTED GLOBAL)
set_target_properties(moekern::tvm_ffi PROPERTIES
  IMPORTED_LOCATION ${moekern_tvm_ffi_library}
  INTERFACE_INCLUDE_DIRECTORIES ${moekern_tvm_ffi_headers}
  INTERFACE_LINK_OPTIONS "LINKER:--push-state,--no-as-needed,${moekern_tvm_ffi_library},--pop-state")
