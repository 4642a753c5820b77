# Cross-compiles the CPU kernels and the replay program for qemu-user.
cmake_minimum_required(VERSION 3.26)
set(CMAKE_SYSTEM_NAME Linux)
set(CMAKE_SYSTEM_PROCESSOR aarch64)
set(CMAKE_CXX_COMPILER aarch64-linux-gnu-g++)
project(jax_devops_aarch64 LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(ffi ${CMAKE_CURRENT_SOURCE_DIR}/../../../ffi)

add_library(jax_devops_options INTERFACE)
target_include_directories(jax_devops_options INTERFACE ${ffi})
target_compile_options(jax_devops_options INTERFACE -Wall -Wextra -Werror)
include(${ffi}/ops/Lists.cmake)
add_subdirectory(${ffi}/cpu cpu)

file(GLOB checks CONFIGURE_DEPENDS ${ffi}/core/*.cc ${ffi}/ops/parse/*.cc)
add_executable(replay ../replay.cc ${checks})
target_compile_options(replay PRIVATE -O0)
target_link_options(replay PRIVATE -static)
target_link_libraries(replay PRIVATE jax_devops_cpu)
