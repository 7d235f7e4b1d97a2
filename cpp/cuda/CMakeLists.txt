# The CUDA plug-in. It links cudart statically and the driver not at all, so it installs anywhere.
set(CMAKE_CUDA_ARCHITECTURES 80-real 90-real 80-virtual)
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
enable_language(CUDA)
string(REGEX MATCH "^[0-9]+" cuda_major ${CMAKE_CUDA_COMPILER_VERSION})
if(MOEKERN_PLUGIN_ONLY AND (NOT cuda_major EQUAL MOEKERN_PLUGIN_ONLY OR CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12.8))
  message(FATAL_ERROR "The plug-in needs nvcc ${MOEKERN_PLUGIN_ONLY}, from 12.8 on, got ${CMAKE_CUDA_COMPILER_VERSION}")
elseif(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12.8)
  message(WARNING "Building without CUDA: nvcc ${CMAKE_CUDA_COMPILER_VERSION} is older than 12.8")
  return()
endif()
add_compile_options("$<$<COMPILE_LANGUAGE:CUDA>:-Xfatbin=-compress-all>")

add_library(moekern_hopper OBJECT tiled.cu streaming.cu wide_fp8.cu)
set_target_properties(moekern_hopper PROPERTIES CUDA_ARCHITECTURES 90a-real)
target_compile_definitions(moekern_hopper PRIVATE MOEKERN_HOPPER)
# ptxas only remarks on it when it serialises every wgmma, which halves the speed.
set_property(TARGET moekern_hopper PROPERTY CUDA_COMPILER_LAUNCHER
  ${CMAKE_COMMAND} -P ${PROJECT_SOURCE_DIR}/cmake/forbid_serial_wgmma.cmake -- ${CMAKE_CUDA_COMPILER_LAUNCHER})

add_library(moekern_ampere OBJECT tiled.cu streaming.cu)
set_target_properties(moekern_ampere PROPERTIES CUDA_ARCHITECTURES "80-real;80-virtual")

add_library(moekern_cuda MODULE
  adapted.cu bgmv.cu combine.cu device.cpp encode.cu float32_gemm.cu jobs.cu plugin.cpp route.cu rows.cu sort.cu streaming_plan.cpp tail.cu tiled_plan.cpp
  tuning.cpp)
target_include_directories(moekern_cuda SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
target_link_libraries(moekern_hopper PRIVATE moekern_core)
target_link_libraries(moekern_ampere PRIVATE moekern_core)
target_link_libraries(moekern_cuda PRIVATE moekern_core moekern_hopper moekern_ampere)
set_property(SOURCE plugin.cpp PROPERTY COMPILE_DEFINITIONS ${build_id_definition})
# Hopper's kernels stay optimised, since the check of their wgmma depends on it.
if(MOEKERN_CUDA_COMPILE_ONLY)
  foreach(target moekern_ampere moekern_cuda)
    target_compile_options(${target} PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:--Ofast-compile=max>)
  endforeach()
endif()
set_target_properties(moekern_cuda PROPERTIES OUTPUT_NAME moekern_cuda${cuda_major} CUDA_RUNTIME_LIBRARY Static)
install(TARGETS moekern_cuda LIBRARY DESTINATION lib)
