cmake_minimum_required(VERSION 3.24)
project(embed CXX)

find_package(moekern 0.1 REQUIRED)

foreach(program embed saved)
  add_executable(${program} ${program}.cpp)
  target_link_libraries(${program} PRIVATE moekern::moekern)
endforeach()

add_executable(module module.cpp)
target_compile_features(module PRIVATE cxx_std_17)
target_compile_definitions(module PRIVATE MOEKERN_LIBRARY="$<TARGET_FILE:moekern::moekern>")
target_link_libraries(module PRIVATE moekern::tvm_ffi)

# The toolkit serves the program's own memory and stream; moekern does not need it.
find_package(CUDAToolkit QUIET)
if(CUDAToolkit_FOUND)
  add_executable(gpu gpu.cpp)
  target_link_libraries(gpu PRIVATE moekern::moekern CUDA::cudart_static)
endif()
