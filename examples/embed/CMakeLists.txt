cmake_minimum_required(VERSION 3.24)
project(embed CXX)

# MOEKERN_ROOT and TVM_FFI_ROOT are folders with lib/ and include/ in them: an installation, or
# the package in an unzipped wheel.
add_executable(embed embed.cpp)
target_compile_features(embed PRIVATE cxx_std_17)
find_library(moekern moekern HINTS ${MOEKERN_ROOT}/lib NO_CACHE REQUIRED)
find_library(tvm_ffi tvm_ffi HINTS ${TVM_FFI_ROOT}/lib NO_CACHE REQUIRED)
target_link_libraries(embed PRIVATE ${moekern} ${tvm_ffi})
target_include_directories(embed PRIVATE ${MOEKERN_ROOT}/include ${TVM_FFI_ROOT}/include)
