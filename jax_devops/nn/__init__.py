"""Drop-ins with the signatures of JAX's and Flax's functions.

An option that our kernels lack runs the original function, with a warning. Unlike in the originals,
a fully masked row of attention gives 0.
"""

from jax_devops.nn._attention import dot_product_attention, flax_attention
from jax_devops.nn._conv import conv_general_dilated
from jax_devops.nn._dot import dot_general

__all__ = ["conv_general_dilated", "dot_general", "dot_product_attention", "flax_attention"]
