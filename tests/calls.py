"""One small call of each op with a leading batch axis, for tests of whole-program behaviour."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

import jax_devops as jd

B = "batch"


@dataclasses.dataclass(frozen=True)
class Call:
    name: str
    function: Callable
    shapes: tuple  # Those that start with B have the batch axis; the others are shared weights.

    def operands(self, batch):
        rng = np.random.default_rng(0)
        shapes = [[batch if n == B else n for n in shape] for shape in self.shapes]
        return [rng.standard_normal(shape, np.float32) for shape in shapes]

    def batched(self):
        return [shape[0] == B for shape in self.shapes]

    def with_gradients(self, *operands):
        """The result, then the gradient of each operand. No cotangent is a constant."""
        out, pull_back = jax.vjp(self.function, *operands)
        return out, *pull_back(jnp.sin(out + 0.5))

    def expected(self, *operands):
        with jd.use_backend("xla"):
            return jax.jit(self.with_gradients)(*operands)

    def __repr__(self):
        return self.name


def _border(op):
    return lambda features, boxes: op(features, 2 + 1.5 * boxes, 2)


# The export artifacts hold these calls: add to the list, but change none.
CALLS = [
    Call("relu", jd.relu, ((B, 5),)),
    Call("leaky_relu", functools.partial(jd.leaky_relu, alpha=0.2), ((B, 5),)),
    Call("celu", functools.partial(jd.celu, alpha=0.7), ((B, 5),)),
    Call("round", functools.partial(jd.round, decimals=1), ((B, 5),)),
    Call("cast", lambda x: jd.cast(x, jnp.float16).astype(jnp.float32), ((B, 5),)),
    Call("softmax", jd.softmax, ((B, 3, 5),)),
    Call("cross", jd.cross, ((B, 2, 3), (2, 3))),
    Call("concat", lambda a, b: jd.concat([a, b], 1), ((B, 2, 3), (B, 1, 3))),
    Call(
        "batch_norm",
        lambda x, scale, bias, mean, spread: jd.batch_norm(x, scale, bias, mean, 1 + spread**2),
        ((B, 3, 2, 2), (3,), (3,), (3,), (3,)),
    ),
    Call(
        "gemm",
        functools.partial(jd.gemm, alpha=0.5, beta=2.0, activation="relu"),
        ((B, 3, 6), (6, 5), (5,)),
    ),
    Call(
        "conv",
        lambda x, w, bias, residual: jd.conv(
            x, w, bias, stride=2, padding=1, groups=2, residual=residual, activation="relu"
        ),
        ((B, 4, 5, 6), (6, 2, 3, 3), (6,), (B, 6, 3, 3)),
    ),
    Call(
        "attention",
        lambda q, k, v, bias: jd.attention(
            q,
            k,
            v,
            bias=bias,
            mask=np.arange(6) != 1,
            causal=True,
            grouped=True,
            q_offset=2,
            kv_length=5,
        ),
        ((B, 4, 3, 16), (B, 2, 6, 16), (B, 2, 6, 16), (3, 6)),
    ),
    Call("im2col", lambda x: jd.im2col(x, (2, 3), stride=(1, 2), padding=1), ((B, 2, 4, 5),)),
    Call("col2im", lambda columns: jd.col2im(columns, (3, 4), 2), ((B, 8, 6),)),
    Call("border_sample", _border(jd.border_sample), ((B, 4, 5, 8), (B, 3, 4))),
    Call("border_align", _border(jd.border_align), ((B, 8, 4, 5), (B, 3, 4))),
]


def assert_all_close(found, expected):
    """For float32 results of sums of a few dozen terms of size 1."""
    for index, pair in enumerate(
        zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True)
    ):
        np.testing.assert_allclose(
            *pair, rtol=2e-5, atol=2e-5, strict=True, err_msg=f"result {index}"
        )
