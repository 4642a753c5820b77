"""Whether a whole model's results agree with plain JAX's."""

from typing import Any

import jax
import numpy as np

from jax_devops.cli.contenders import WrongResult

# A result may be this far off, as a share of its root mean square. In training, rounding puts a few
# of millions of inputs on the other side of a relu, and each moves all the gradients before it.
INFERENCE, TRAINING = 1e-4, 2e-2
# The gradient of a bias before a norm is all rounding, so no array counts as smaller than this
# share of the largest beside it.
_FLOOR = 1e-3


def _size(x: np.ndarray) -> float:
    return float(np.sqrt(np.mean(np.square(x, dtype=np.float64))))


def check(name: str, got: Any, want: Any, allowed: float) -> float:
    """The largest relative difference of any array. Raises if it is more than `allowed`."""
    if jax.tree.map(jax.typeof, got) != jax.tree.map(jax.typeof, want):
        raise WrongResult(f"{name} gives other types than jax.jit")
    worst = 0.0
    for ours, plain in zip(got, want, strict=True) if type(want) is tuple else [(got, want)]:
        leaves = jax.tree.leaves_with_path(jax.device_get(plain))
        floor = _FLOOR * max(_size(x) for _, x in leaves if x.dtype.kind == "f")
        for a, (path, b) in zip(jax.tree.leaves(ours), leaves, strict=True):
            difference = _size(np.asarray(a) - b) / max(_size(b), floor)
            if not difference <= allowed:
                where = jax.tree_util.keystr(path)
                raise WrongResult(f"{name}: result{where} is {difference:.1e} from jax.jit's")
            worst = max(worst, difference)
    return worst
