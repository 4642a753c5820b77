# A stand-in for AMD's HIP runtime that interprets the kernels. See docs/emulator.md.
cmake_minimum_required(VERSION 3.26)
project(amd_emulator LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -ftree-vectorize")

find_package(Python REQUIRED COMPONENTS Interpreter)
find_package(Threads REQUIRED)
include(CheckCXXCompilerFlag)
include(../../cmake/PythonPackages.cmake)
python_package_dir(jaxlib jaxlib_dir)

file(GLOB sources CONFIGURE_DEPENDS isa/*.cc machine/*.cc runtime/*.cc)
add_library(amdhip64 SHARED ${sources})
# Compiled one by one, the files would spend half the build on the standard headers.
set_target_properties(amdhip64 PROPERTIES SOVERSION 7 UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 8)
target_include_directories(amdhip64 PRIVATE .)
target_include_directories(amdhip64 SYSTEM PRIVATE ${jaxlib_dir}/include)
target_link_libraries(amdhip64 PRIVATE Threads::Threads)
# Each instruction must round exactly where the GPU's does, so nothing may be contracted.
target_compile_options(amdhip64 PRIVATE
  -Wall -Wextra -Wno-unknown-pragmas -ffp-contract=off -fno-math-errno -fno-trapping-math)

# The emulator runs where it is built, so its lane loops may use all that the host has.
check_cxx_compiler_flag(-march=native has_native)
if(has_native)
  target_compile_options(amdhip64 PRIVATE -march=native)
endif()
