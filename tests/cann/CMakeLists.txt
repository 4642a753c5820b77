# A stand-in for the CANN libraries, written from the vendor's documents. See docs/ascend.md.
cmake_minimum_required(VERSION 3.26)
project(cann_stand_in LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_UNITY_BUILD ON)
set(CMAKE_CXX_FLAGS_RELEASE -O1)
add_compile_options(-Wall -Wextra -ffp-contract=off -fno-semantic-interposition)
include_directories(.)

set(STAND_IN_SANITIZE "" CACHE STRING "Sanitizers, such as address,undefined")
if(STAND_IN_SANITIZE)
  add_compile_options(-fsanitize=${STAND_IN_SANITIZE} -fno-sanitize-recover=all)
  add_link_options(-fsanitize=${STAND_IN_SANITIZE})
endif()

# The NPU itself, which all of the libraries below share.
file(GLOB device_sources CONFIGURE_DEPENDS device/*.cc)
add_library(stand_in_device SHARED ${device_sources})
# The one loop that a whole network spends its time in.
set_source_files_properties(device/cube.cc PROPERTIES COMPILE_OPTIONS -O3 SKIP_UNITY_BUILD_INCLUSION ON)

foreach(part runtime base math nn cv transformer custom)
  file(GLOB sources CONFIGURE_DEPENDS api/${part}*.cc)
  add_library(${part} OBJECT ${sources})
endforeach()

function(cann_library folder name)
  string(MAKE_C_IDENTIFIER ${folder}_${name} target)
  add_library(${target} SHARED)
  target_link_libraries(${target} PRIVATE ${ARGN} stand_in_device)
  set_target_properties(${target} PROPERTIES OUTPUT_NAME ${name} LIBRARY_OUTPUT_DIRECTORY ${folder})
endfunction()

# An installation with today's names, one from before the split, and a custom operator package.
cann_library(new/lib64 acl_rt runtime)
cann_library(new/lib64 nnopbase base)
foreach(part math nn cv transformer)
  cann_library(new/lib64 opapi_${part} ${part})
endforeach()
cann_library(old/lib64 ascendcl runtime)
cann_library(old/lib64 nnopbase base)
cann_library(old/lib64 opapi math nn cv transformer)
cann_library(customize/op_api/lib cust_opapi custom)
