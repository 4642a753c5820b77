"""A `conv_general_dilated` equation as one call of conv, conv_transpose or the weight gradient."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jax_devops.backend.choice import BackendName, Choice
from jax_devops.core.arrays import staged, with_rank
from jax_devops.core.checks import Checks, Shape
from jax_devops.core.dtypes import FLOATS, compute_dtype, widen
from jax_devops.nn._fallback import is_sharded, names_algorithm, surely
from jax_devops.ops.conv_geometry import Geometry
from jax_devops.ops.conv_ops import conv_op, conv_transpose_op, weight_grad_op
from jax_devops.ops.epilogue import ACTIVATIONS, Activation, activate
from jax_devops.ops.precision import is_highest
from jax_devops.ops.window import Window

# Where an array has its batch or filters, then its channels, then each spatial axis.
Spec = tuple[int, ...]

# Even a 1 x 1 image gives the gradient of a 3 x 3 filter.
_MOST_OUTPUTS_PER_TAP = 9


class _Axis(NamedTuple):
    """A spatial axis. Input `i` lies at `low + i * spacing`, and the window slides over that."""

    size: Any
    taps: Any
    stride: int
    spacing: int
    dilation: int
    low: Any
    high: Any

    @property
    def span(self) -> Any:
        return (self.taps - 1) * self.dilation + 1

    @property
    def padded(self) -> Any:
        spread = jax.core.max_dim((self.size - 1) * self.spacing + 1, 0)
        return self.low + spread + self.high

    @property
    def outputs(self) -> Any:
        return (self.padded - self.span) // self.stride + 1

    def ending_after(self, outputs: Any) -> Self:
        needed = (outputs - 1) * self.stride + self.span
        return self._replace(high=self.high + needed - self.padded)


def _axes_of(lhs: Any, rhs: Any, params: Mapping[str, Any]) -> tuple[_Axis, ...]:
    lhs_spec, rhs_spec, _ = params["dimension_numbers"]
    steps = [params[name] for name in ("window_strides", "lhs_dilation", "rhs_dilation")]
    return tuple(
        _Axis(lhs.shape[i], rhs.shape[j], stride, spacing, dilation, low, high)
        for i, j, stride, spacing, dilation, (low, high) in zip(
            lhs_spec[2:], rhs_spec[2:], *steps, params["padding"], strict=True
        )
    )


class _Placed(NamedTuple):
    """An array and the roles of its axes, so that it is transposed once at most."""

    array: Array
    spec: Spec

    @property
    def channels_last(self) -> bool:
        return self.spec[1] == self.array.ndim - 1

    def swapped(self) -> Self:
        return self._replace(spec=(self.spec[1], self.spec[0], *self.spec[2:]))

    def flipped(self) -> Self:
        return self._replace(array=lax.rev(self.array, self.spec[2:]))

    def regrouped(self, groups: int) -> Self:
        """Moves the groups from the front of the first axis to the front of the second."""
        if groups == 1:
            return self
        (source, target), shape = self.spec[:2], list(self.array.shape)
        shape[source] //= groups
        split = lax.reshape(self.array, [*shape[:source], groups, *shape[source:]])
        order = [axis for axis in range(split.ndim) if axis != source]
        order.insert(target, source)
        shape[target] *= groups
        return self._replace(array=lax.reshape(split, shape, order))

    def padded(self, config: Sequence[tuple[Any, Any, int]]) -> Self:
        if all(sides == (0, 0, 0) for sides in config):
            return self
        given = dict(zip(self.spec[2:], config, strict=True))
        full = [given.get(axis, (0, 0, 0)) for axis in range(self.array.ndim)]
        return self._replace(array=lax.pad(self.array, np.zeros((), self.array.dtype), full))

    def laid_out(self, spec: Spec) -> Array:
        return lax.transpose(self.array, [self.spec[spec.index(i)] for i in range(len(spec))])


def _specs(rank: int, channels_last: bool) -> tuple[Spec, Spec]:
    """Of our ops' images and weights."""
    if channels_last:
        return (0, rank + 1, *range(1, rank + 1)), (rank + 1, rank, *range(rank))
    return tuple(range(rank + 2)), tuple(range(rank + 2))


def _without_gaps(x: _Placed, axes: Sequence[_Axis]) -> tuple[_Placed, list[_Axis]]:
    """Spreads and crops `x`, which a window cannot, and returns what is left to do."""
    config, left = [], []
    for axis in axes:
        # What follows the last window may as well stay.
        uncropped = axis._replace(high=max(axis.high, 0))
        if axis.spacing == 1 and axis.low >= 0 and uncropped.outputs == axis.outputs:
            config.append((0, 0, 0))
            left.append(uncropped)
        else:
            config.append((axis.low, axis.high, axis.spacing - 1))
            left.append(axis._replace(size=axis.padded, spacing=1, low=0, high=0))
    return x.padded(config), left


class _Call(NamedTuple):
    """What an equation says beside its operands, with one spatial axis or more."""

    axes: tuple[_Axis, ...]
    numbers: tuple[Spec, Spec, Spec]
    feature_groups: int
    batch_groups: int

    @classmethod
    def of(cls, lhs: Any, rhs: Any, params: Mapping[str, Any]) -> Self:
        axes, numbers = _axes_of(lhs, rhs, params), params["dimension_numbers"]
        return cls(
            axes or (_Axis(1, 1, 1, 1, 1, 0, 0),),
            tuple((*spec, *([] if axes else [2])) for spec in numbers),  # type: ignore[arg-type]
            params["feature_group_count"],
            params["batch_group_count"],
        )

    @property
    def groups(self) -> int:
        return self.feature_groups * self.batch_groups

    @property
    def is_weight_gradient(self) -> bool:
        """Whether the batch does not lead, and the filter is no smaller than an image would be."""
        if any(jax.export.is_symbolic_dim(n) for a in self.axes for n in (a.size, a.taps)):
            return False
        taps = math.prod(axis.taps for axis in self.axes)
        outputs = math.prod(axis.outputs for axis in self.axes)
        filled = all(axis.size > 0 for axis in self.axes)
        return filled and self.numbers[0][0] != 0 and outputs <= taps * _MOST_OUTPUTS_PER_TAP

    def is_transposed(self, channels_last: bool, has_residual: bool) -> bool:
        """Whether conv_transpose wastes fewer products than conv, or else needs fewer copies."""
        if not surely(lambda: all(axis.size > 0 for axis in self.axes)):
            return False
        if any(jax.export.is_symbolic_dim(axis.taps) for axis in self.axes):
            return False
        spacing = math.prod(axis.spacing for axis in self.axes)
        stride = math.prod(axis.stride for axis in self.axes)
        if spacing * stride > 1:
            return spacing > stride
        filters, channels, *kernel = _specs(len(self.axes), channels_last)[1]
        return (
            self.numbers[1] == (channels, filters, *kernel)
            and all(max(axis.low, axis.high) < axis.span for axis in self.axes)
            and not has_residual
        )

    def result_shape(self, lhs: Any, rhs: Any) -> Shape:
        lhs_spec, rhs_spec, spec = self.numbers
        sizes = [lhs.shape[lhs_spec[0]] // self.batch_groups, rhs.shape[rhs_spec[0]]]
        sizes += [axis.outputs for axis in self.axes]
        return tuple(sizes[spec.index(axis)] for axis in range(lhs.ndim))


def _geometry(x: _Placed, axes: Sequence[_Axis], groups: int, highest: bool) -> Geometry:
    size, taps, stride, _, dilation, *_ = zip(*axes, strict=True)
    padding = tuple(side for axis in axes for side in (axis.low, axis.high))
    return Geometry(x.channels_last, groups, Window(stride, dilation, padding), size, taps, highest)


def _forward(
    x: _Placed, w: _Placed, terms: list[Any], call: _Call, highest: bool, **params: Any
) -> _Placed:
    x, axes = _without_gaps(x, call.axes)
    images, weights = _specs(len(axes), x.channels_last)
    y = conv_op(
        x.laid_out(images),
        w.laid_out(weights),
        *(term.laid_out(images) if isinstance(term, _Placed) else term for term in terms),
        geometry=_geometry(x, axes, call.groups, highest),
        **params,
    )
    return _Placed(y, images)


def _transposed(
    x: _Placed, w: _Placed, bias: list[Any], call: _Call, highest: bool, **params: Any
) -> _Placed:
    config, axes = [], []
    for axis in call.axes:
        # The result is the image of the convolution that is transposed. Where it reaches beyond
        # that one's windows, zeros beside x give it more.
        step, low, high = axis.spacing, axis.span - 1 - axis.low, axis.span - 1 - axis.high
        before, after = max(-(low // step), 0), max(-high // step, 0)
        config.append((before, after, 0))
        size, pads = axis._replace(stride=1).outputs, (low + before * step, max(high, 0))
        axes.append(_Axis(size, axis.taps, step, 1, axis.dilation, *pads))
    images, weights = _specs(len(axes), x.channels_last)
    # Weights that are swapped have mostly been flipped too, and XLA cancels the two flips.
    mirrored = w.spec == weights
    y = conv_transpose_op(
        x.padded(config).laid_out(images),
        w.array if mirrored else w.flipped().regrouped(call.groups).swapped().laid_out(weights),
        *bias,
        mirrored=mirrored,
        geometry=_geometry(x, axes, call.groups, highest),
        **params,
    )
    if any(axis.stride > 1 for axis in call.axes):
        strides = dict(zip(images[2:], (axis.stride for axis in call.axes), strict=True))
        y = lax.slice(y, [0] * y.ndim, y.shape, [strides.get(i, 1) for i in range(y.ndim)])
    return _Placed(y, images)


def _weight_gradient(
    x: _Placed, w: _Placed, call: _Call, highest: bool, backend: Choice
) -> _Placed:
    """The outputs are a filter's taps. The operand with more gaps is its result's cotangent."""
    x, dy = x.swapped().regrouped(call.feature_groups), w.swapped()
    crossed = math.prod(a.spacing for a in call.axes) > math.prod(a.dilation for a in call.axes)
    if crossed:
        x, dy = dy, x
    axes = []
    for axis in call.axes:
        taps, step = axis.outputs, axis.stride
        if crossed:
            low = (taps - 1) * step - axis.low
            window = _Axis(axis.taps, taps, axis.spacing, axis.dilation, step, low, 0)
        else:
            window = _Axis(axis.size, taps, axis.dilation, axis.spacing, step, axis.low, 0)
        axes.append(window.ending_after(axis.size if crossed else axis.taps))
    x, axes = _without_gaps(x, axes)
    images, weights = _specs(len(axes), x.channels_last)
    geometry = _geometry(x, axes, call.groups, highest)
    operands = x.laid_out(images), dy.laid_out(images)
    dw = _Placed(weight_grad_op(*operands, geometry=geometry, summed=(), backend=backend), weights)
    return dw.regrouped(call.groups).flipped() if crossed else dw.swapped()


@staged
def _convolve(
    lhs: Array,
    rhs: Array,
    bias: Array | None,
    residual: Array | None,
    *,
    call: _Call,
    dtype: Any,
    highest: bool,
    activation: str | None,
    backend: Choice,
) -> Array:
    def place(x: Array, spec: Spec) -> _Placed:
        x = with_rank(x.astype(dtype), lhs.ndim)
        return _Placed(lax.expand_dims(x, range(lhs.ndim, len(spec))), spec)

    spec = call.numbers[2]
    x, w = place(lhs, call.numbers[0]), place(rhs, call.numbers[1])
    biases = [] if bias is None else [bias]
    residuals = [] if residual is None else [place(residual, spec)]
    # What the kernel cannot take follows it.
    later, fused = [term.array for term in residuals], None
    if call.is_weight_gradient:
        y = _weight_gradient(x, w, call, highest, backend)
        later += [lax.expand_dims(term, (spec[0], *spec[2:])) for term in biases]
    else:
        x = x.regrouped(call.batch_groups)
        params: dict[str, Any] = {"has_bias": bias is not None, "backend": backend}
        if call.is_transposed(x.channels_last, residual is not None):
            fused = None if later else activation
            y = _transposed(x, w, biases, call, highest, activation=fused, **params)
        else:
            later, fused = [], activation
            y = _forward(x, w, biases + residuals, call, highest, activation=fused, **params)
    result = y.laid_out(spec)
    if later or fused != activation:
        total = functools.reduce(lambda z, term: z + widen(term), later, widen(result))
        result = activate(total, activation).astype(dtype)
    return lax.squeeze(result, range(lhs.ndim, len(spec)))


def conv_on_kernels(
    lhs: ArrayLike,
    rhs: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    residual: ArrayLike | None = None,
    activation: Activation | None = None,
    backend: BackendName | None = None,
    **params: Any,
) -> Array:
    """`activation(convolution + bias + residual)`, in the convolution's dtype.

    `params` are those of a `conv_general_dilated` equation that `conv_refusal` accepts. `bias` has
    a value for each feature of the result, and `residual` broadcasts to the result.
    """
    check = Checks("conv_general_dilated")
    x, w = check.arrays(FLOATS, lhs=lhs, rhs=rhs)
    call, wanted = _Call.of(x, w, params), params["preferred_element_type"]
    dtype = x.dtype if wanted is None else wanted
    shape = call.result_shape(x, w)
    if bias is not None:
        bias = check.beside("bias", bias, "the result", dtype)
        check.shape("bias", bias, (shape[call.numbers[2][1]],))
    if residual is not None:
        residual = check.beside("residual", residual, "the result", dtype)
        check.broadcasts_to("residual", residual, shape)
    y = _convolve(
        x,
        w,
        bias,
        residual,
        call=call,
        dtype=dtype,
        highest=is_highest(check, params["precision"]),
        activation=check.one_of("activation", activation, ACTIVATIONS),
        backend=check.backend(backend),
    )
    placed = params["out_sharding"]
    return y if placed in (None, jax.typeof(y).sharding) else jax.sharding.reshard(y, placed)


def conv_refusal(lhs: Any, rhs: Any, **params: Any) -> str | None:
    """What our kernels lack to compute the equation with these operand types, or None."""
    if lhs.ndim > 5:
        return f"{lhs.ndim - 2}-D convolution"
    for dtype in (lhs.dtype, rhs.dtype):
        if not FLOATS.accepts(dtype):
            return f"dtype {dtype}"
    wanted = params["preferred_element_type"]
    if wanted is not None and wanted not in (lhs.dtype, compute_dtype(lhs.dtype)):
        return f"preferred_element_type={wanted}"
    if names_algorithm(params["precision"]):
        return f"precision={params['precision']}"
    call = _Call.of(lhs, rhs, params)
    steps = [n for a in call.axes for n in (a.stride, a.spacing, a.dilation, a.low, a.high)]
    if any(map(jax.export.is_symbolic_dim, steps)):
        return "symbolic padding"
    if not surely(lambda: all(a.taps > 0 and a.span <= a.padded for a in call.axes)):
        return "an empty window or result"
    spans = [a.span for a in call.axes if not jax.export.is_symbolic_dim(a.span)]
    if max(map(abs, steps + spans)) >= 2**30:
        return "strides, windows and padding of 2**30 or more"
    return _sharding_refusal(lhs, rhs, call, params["out_sharding"])


def _sharding_refusal(lhs: Any, rhs: Any, call: _Call, out_sharding: Any) -> str | None:
    placed = (lhs.sharding, rhs.sharding, out_sharding)
    specs = [getattr(each, "spec", each) for each in placed if each is not None]
    if any(spec.unreduced or spec.reduced for spec in specs):
        return "reduced or unreduced mesh axes"
    # A weight gradient's images are what its equation calls features.
    if call.is_weight_gradient:
        images = [spec[1] if call.feature_groups == 1 else None for spec in call.numbers[:2]]
    else:
        images = [call.numbers[0][0] if call.batch_groups == 1 else None, None]
    for x, free in zip((lhs, rhs), images, strict=True):
        if is_sharded(x, (axis for axis in range(x.ndim) if axis != free)):
            return "sharding beyond the batch axis"
    return None
