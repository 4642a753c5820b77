add_library(jax_devops_gpu INTERFACE)
