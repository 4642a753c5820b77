"""What a benchmarked model is, and random values for its weights."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
import optax

T = TypeVar("T")
Shape = Sequence[int]


class Size(NamedTuple):
    tiny: bool = False  # For tests.
    depth: int = 1  # Multiplies the number of layers.

    def pick(self, real: T, tiny: T) -> T:
        return tiny if self.tiny else real


def outputs_last(name: str, shape: Shape) -> int:
    """The fan-in of a Flax kernel. Those that make heads have two axes of outputs."""
    heads = any(f"/{part}/" in name for part in ("query", "key", "value"))
    return shape[0] if heads else math.prod(shape[:-1])


def outputs_first(name: str, shape: Shape) -> int:
    return math.prod(shape[1:])


@dataclasses.dataclass(frozen=True)
class Model:
    """`fn(params, *args)` is pure. A leaf that is only a shape stands for random values."""

    fn: Callable[..., Any]
    params: Any
    args: tuple[Any, ...]
    fan_in: Callable[[str, Shape], int] = outputs_last
    training: bool = False

    def arguments(self, seed: int = 0) -> tuple[Any, ...]:
        """`(params, *args)` as arrays. A library's own initializers take far longer to compile,
        and their zeros and ones would hide a lost bias or scale."""
        rng = np.random.default_rng(seed)

        def uniform(like: Any, centre: float, spread: float) -> Any:
            if not isinstance(like, jax.ShapeDtypeStruct):
                return like
            values = rng.random(like.shape, np.float32)
            values *= spread * math.sqrt(12)
            values += centre - spread * math.sqrt(3)
            return values.astype(like.dtype, copy=False)

        def weight(path: Any, like: Any) -> Any:
            name = jax.tree_util.keystr(path, simple=True, separator="/")
            if "bias" in name or "mean" in name:
                return uniform(like, 0, 0.1)
            if like.ndim == 1 or "norm" in name:
                return uniform(like, 1, 0.1)
            if "embed" in name:
                return uniform(like, 0, like.shape[-1] ** -0.5)
            return uniform(like, 0, self.fan_in(name, like.shape) ** -0.5)

        params = jax.tree.map_with_path(weight, self.params)
        return jax.device_put((params, *jax.tree.map(lambda x: uniform(x, 0, 1), self.args)))


def floats(*shape: int, dtype: Any = np.float32) -> Any:
    return jax.ShapeDtypeStruct(shape, dtype)


def integers(limit: int, *shape: int) -> np.ndarray:
    return np.random.default_rng(0).integers(limit, size=shape, dtype=np.int32)


def optimizer_state(optimizer: optax.GradientTransformation, params: Any) -> Any:
    """With no momentum, so that the next state shows the gradients. Adam's second moments are not
    zero, or its first step would magnify the rounding of a vanishing gradient."""

    def fill(path: Any, like: Any) -> np.ndarray:
        value = 1e-4 if ".nu" in jax.tree_util.keystr(path) else 0
        return np.broadcast_to(np.asarray(value, like.dtype), like.shape)

    return jax.tree.map_with_path(fill, jax.eval_shape(optimizer.init, params))
