file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cc)
add_library(jax_devops_ascend STATIC ${sources})
target_link_libraries(jax_devops_ascend PUBLIC jax_devops_options PRIVATE ${CMAKE_DL_LIBS})
# This code only describes work to CANN, so build time and size matter more than its speed.
set_target_properties(jax_devops_ascend PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
target_compile_options(jax_devops_ascend PRIVATE -Os)
