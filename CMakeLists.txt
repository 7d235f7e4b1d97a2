cmake_minimum_required(VERSION 3.24)
project(moekern VERSION 0.1.0 LANGUAGES CXX)

option(MOEKERN_PYTHON "Build the Python module" OFF)
option(MOEKERN_CUDA "Build the CUDA plug-in if nvcc is found" ON)
option(MOEKERN_CUDA_COMPILE_ONLY "Leave GPU code unoptimised, for a build that will never run it" OFF)
set(MOEKERN_PLUGIN_ONLY "" CACHE STRING "Build only the plug-in, for this major version of CUDA")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)

include(cmake/build_id.cmake)

add_library(moekern_core INTERFACE)
target_include_directories(moekern_core INTERFACE cpp cpp/include)
target_compile_definitions(moekern_core INTERFACE MOEKERN_VERSION="${PROJECT_VERSION}")
# A multiply-add is fused only where the source says so; otherwise the bits of a result would depend
# on which kernel the compiler had inlined its formula into.
target_compile_options(moekern_core INTERFACE
  "$<$<COMPILE_LANGUAGE:CXX>:-ffp-contract=off;-fno-trapping-math;-fno-strict-aliasing;-Wall;-Wextra;-Wno-missing-field-initializers>"
  "$<$<COMPILE_LANGUAGE:CUDA>:-fmad=false>")

if(MOEKERN_PLUGIN_ONLY)
  add_subdirectory(cpp/cuda)
  return()
endif()

if(MOEKERN_PYTHON)
  find_package(Python 3.12 REQUIRED COMPONENTS Interpreter Development.Module Development.SABIModule)
  if(NOT TVM_FFI_ROOT)
    execute_process(
      COMMAND ${Python_EXECUTABLE} -c "import importlib.util as u; print(u.find_spec('tvm_ffi').submodule_search_locations[0])"
      OUTPUT_VARIABLE TVM_FFI_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  endif()
endif()
include(cmake/tvm_ffi.cmake)
if(NOT TARGET moekern::tvm_ffi)
  message(FATAL_ERROR "${moekern_NOT_FOUND_MESSAGE}")
endif()

add_library(moekern SHARED
  bindings/ffi.cpp
  cpp/cpu/isa.cpp
  cpp/cpu/kernels.cpp
  cpp/cpu/schedule.cpp
  cpp/cpu/threads.cpp
  cpp/ops/backends.cpp
  cpp/ops/capabilities.cpp
  cpp/ops/checker.cpp
  cpp/ops/fused_moe.cpp
  cpp/ops/layer.cpp
  cpp/ops/lora.cpp
  cpp/ops/quantize.cpp
  cpp/ops/route.cpp
  cpp/ops/saved.cpp
  cpp/ops/stages.cpp
  cpp/ops/tail.cpp
  cpp/ops/weights.cpp
  cpp/ops/workspace.cpp)
add_library(moekern::moekern ALIAS moekern)
find_package(Threads REQUIRED)
target_compile_features(moekern PUBLIC cxx_std_17)
target_include_directories(moekern PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/cpp/include>)
target_link_libraries(moekern PUBLIC moekern::tvm_ffi PRIVATE moekern_core Threads::Threads ${CMAKE_DL_LIBS})
set_property(SOURCE cpp/ops/backends.cpp PROPERTY COMPILE_DEFINITIONS ${build_id_definition})

# These are linked last, so the standard library's inline functions resolve to their portable copies.
function(add_instruction_set name)
  add_library(moekern_${name} OBJECT cpp/cpu/kernels.cpp)
  string(TOUPPER ${name} macro)
  target_compile_definitions(moekern_${name} PRIVATE MOEKERN_${macro})
  target_compile_options(moekern_${name} PRIVATE ${ARGN})
  target_link_libraries(moekern_${name} PRIVATE moekern_core)
  target_link_libraries(moekern PRIVATE $<TARGET_OBJECTS:moekern_${name}>)
  add_dependencies(moekern moekern_${name})
endfunction()
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_instruction_set(avx2 -mavx2 -mfma -mf16c)
  # GCC 12 takes the placeholders inside its own AVX-512 intrinsics for mistakes.
  add_instruction_set(avx512 -Wno-maybe-uninitialized -Wno-uninitialized -mfma -mf16c -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512bf16)
endif()

include(cmake/package.cmake)

if(MOEKERN_CUDA)
  include(CheckLanguage)
  check_language(CUDA)
  if(CMAKE_CUDA_COMPILER)
    add_subdirectory(cpp/cuda)
  endif()
endif()

if(MOEKERN_PYTHON)
  find_package(nanobind CONFIG REQUIRED)
  nanobind_add_module(_core STABLE_ABI BACKEND_MODULE nanobind_backend bindings/python.cpp)
  # auditwheel cannot read a module that does not name libc.
  target_link_libraries(_core PRIVATE moekern moekern_core -Wl,--push-state,--no-as-needed,-lc,--pop-state)
  set_target_properties(_core PROPERTIES INSTALL_RPATH "$ORIGIN/lib")
  nanobind_add_stub(_core_stub MODULE _core OUTPUT _core.pyi DEPENDS _core
                    PYTHON_PATH $<TARGET_FILE_DIR:_core>)
  install(TARGETS _core LIBRARY DESTINATION .)
  install(FILES ${PROJECT_BINARY_DIR}/_core.pyi DESTINATION .)
endif()
