"""The primitives of attention: the op, its JVP, and that JVP's transpose, which has a kernel."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from jax_devops.core import derivatives
from jax_devops.core.arrays import sum_axes
from jax_devops.core.derivatives import Tangent
from jax_devops.core.dtypes import compute_dtype, widen
from jax_devops.core.lowering import Launch
from jax_devops.core.op import Op
from jax_devops.core.signature import Labels, Signature, batch_labels, with_label
from jax_devops.ops.attention_plain import OPTIONAL, Form, Plain

# The inputs are q, k, v and those in `form.present`. Both derivatives take the inputs, then the
# op's two results, then tangents or the cotangent. The results only spare the kernel some work: the
# plain definitions ignore them, so higher derivatives need none of theirs.
_DIFFERENTIABLE = ("q", "k", "v", "bias")


def _axes(rank: int, form: Form) -> dict[str, Labels]:
    batch = batch_labels(rank - 2)
    position = rank + form.sequence_axis

    def rows(row: str, feature: str) -> Labels:
        return (*batch[:position], row, *batch[position:], feature)

    scores = (*batch, "Sq", "Sk")
    return {
        "q": rows("Sq", "D"),
        "k": rows("Sk", "D"),
        "v": rows("Sk", "Dv"),
        "out": rows("Sq", "Dv"),
        "lse": (*batch, "Parts", "Sq"),
        "bias": scores,
        "mask": scores,
        "q_offset": batch,
        "kv_length": batch,
    }


def _signature_of(
    q: Any, k: Any, form: Form, more: Sequence[str], results: Sequence[str], dtypes: Sequence[Any]
) -> Signature:
    axes = _axes(q.ndim, form)
    axes["key_bias"] = with_label(axes["bias"], -2, "One")
    sizes = {
        "One": 1,
        "Parts": 2,
        "Sq": q.shape[form.sequence_axis],
        "Sk": k.shape[form.sequence_axis],
    }
    return Signature(
        [axes[name] for name in ("q", "k", "v", *form.present, *more)],
        [axes[name] for name in results],
        dtypes,
        sizes,
    )


def _signature(q: Any, k: Any, *_: Any, form: Form) -> Signature:
    return _signature_of(q, k, form, (), ("out", "lse"), [q.dtype, compute_dtype(q.dtype)])


def _tangent_signature(q: Any, k: Any, *_: Any, form: Form, moving: Sequence[str]) -> Signature:
    return _signature_of(q, k, form, ("out", "lse", *moving), ["out"], [q.dtype])


def _grad_signature(q: Any, k: Any, *rest: Any, form: Form, has_dbias: bool) -> Signature:
    results = ["q", "k", "v"]
    if has_dbias:
        results.append("key_bias" if rest[1].shape[-2] == 1 else "bias")
    return _signature_of(
        q, k, form, ("out", "lse", "out"), results, [compute_dtype(q.dtype)] * len(results)
    )


def _value(*inputs: Array, form: Form) -> list[Array]:
    return Plain(form, *inputs).value()


def _tangent(*operands: Array, form: Form, moving: Sequence[str]) -> Array:
    tangents = dict(zip(moving, operands[form.input_count + 2 :], strict=True))
    return Plain(form, *operands[: form.input_count]).tangent(**tangents)


def _grad(*operands: Array, form: Form, has_dbias: bool) -> list[Array]:
    *gradients, dscores = Plain(form, *operands[: form.input_count]).gradients(operands[-1])
    if has_dbias:
        gradients.append(sum_axes(dscores, [-2] if operands[3].shape[-2] == 1 else []))
    return gradients


def _launch(launch: Launch, *operands: Array, form: Form, **attributes: Any) -> list[Array]:
    flags: dict[str, Any] = {f"has_{name}": name in form.present for name in OPTIONAL}
    return launch(
        *operands,
        scale=form.scale,
        causal=form.causal,
        sequence_axis=form.sequence_axis,
        **flags,
        **attributes,
    )


def _launch_grad(launch: Launch, *operands: Array, form: Form, has_dbias: bool) -> list[Array]:
    *inputs, out, lse, dout = operands
    lse, lost = jnp.unstack(lse, axis=-2)
    if "bias" in form.present:
        # The kernel's probabilities are too large by exp(lost), and it is linear in each row of
        # dout.
        factor = jnp.exp(-lost)
        dout = (widen(dout) * jnp.moveaxis(factor, -1, form.sequence_axis + 1)[..., None]).astype(
            dout.dtype
        )
    delta = jnp.moveaxis(jnp.sum(widen(out) * widen(dout), -1), form.sequence_axis + 1, -1)
    return _launch(
        launch, *inputs, dout, *jnp.broadcast_arrays(lse, delta), form=form, has_dbias=has_dbias
    )


attention_op = Op("attention", _signature, _value, _launch, multiple_results=True)
tangent_op = Op("attention_tangent", _tangent_signature, _tangent, kernel=None)
grad_op = Op("attention_grad", _grad_signature, _grad, _launch_grad, multiple_results=True)
derivatives.plain_jvp(tangent_op)
derivatives.plain_jvp(grad_op)


@derivatives.jvp(attention_op)
def _jvp(
    inputs: Sequence[Array], results: Sequence[Array], tangents: Sequence[Tangent], **params: Any
) -> list[Tangent]:
    # Only a bias can have a tangent after v, and softmax ignores one that is equal for all keys.
    moving = {
        name: t
        for name, t in zip(_DIFFERENTIABLE, tangents, strict=False)
        if t is not None and (name != "bias" or t.shape[-1] != 1)
    }
    if not moving:
        return [None, None]
    return [tangent_op(*inputs, *results, *moving.values(), moving=tuple(moving), **params), None]


@derivatives.transpose(tangent_op)
def _tangent_transpose(
    dout: Array, *operands: Any, moving: Sequence[str], **params: Any
) -> list[Tangent]:
    known = operands[: -len(moving)]
    gradients = grad_op(*known, dout, has_dbias="bias" in moving, **params)
    return [None] * len(known) + [gradients[_DIFFERENTIABLE.index(name)] for name in moving]


@derivatives.transpose(grad_op)
def _grad_transpose(
    cts: Sequence[Array], *operands: Any, has_dbias: bool, **params: Any
) -> list[Tangent]:
    known = operands[:-1]
    return [
        *[None] * len(known),
        tangent_op(*known, *cts, moving=_DIFFERENTIABLE[: len(cts)], **params),
    ]
