cmake_minimum_required(VERSION 3.24)
project(tests CXX)

set(root ${PROJECT_SOURCE_DIR}/../..)
set(CMAKE_CXX_STANDARD 17)
add_compile_options(-O1)
find_package(moekern REQUIRED)
find_package(Threads REQUIRED)
enable_testing()

foreach(program layer ops)
  add_executable(${program} ${program}.cpp)
  target_include_directories(${program} PRIVATE ${root}/examples/embed)
  target_link_libraries(${program} PRIVATE moekern::moekern Threads::Threads)
endforeach()
target_compile_options(ops PRIVATE -fno-strict-aliasing)  # it writes integers into enums
add_test(NAME layer COMMAND layer)
add_test(NAME ops COMMAND ops ${root}/tests/data/layout-1.safetensors)

add_executable(split split.cpp ${root}/cpp/cpu/schedule.cpp ${root}/cpp/ops/workspace.cpp)
target_include_directories(split PRIVATE ${root}/cpp ${root}/cpp/include)
add_test(NAME split COMMAND split)
