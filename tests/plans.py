"""Finds the FFI calls that a function makes, and runs it under each of their plans."""

import itertools
from collections import Counter
from unittest import mock

import jax

from jax_devops.backend import plans
from jax_devops.backend.choice import BACKENDS, use_plan

_serial = itertools.count()


def kernel_calls(backend, function, *arguments):
    """The distinct KernelCalls that `function` makes on that back end."""
    target, seen = BACKENDS[backend], {}
    refusal = target.refusal

    def note(call):
        seen[repr(call)] = call
        return refusal(call)

    # What was lowered before would not ask again, but a plan of a new name makes a new program.
    with use_plan(f"unknown {next(_serial)}"):
        traced = jax.jit(function).trace(*arguments)
        with mock.patch.object(target, "refusal", note):
            traced.lower(lowering_platforms=(target.platform,))
    return [
        call._replace(attributes={key: x for key, x in call.attributes.items() if key != "plan"})
        for call in seen.values()
    ]


def under_each_plan(backend, calls, jitted, *arguments):
    """Yields the name of each plan that `calls` offer, and what `jitted` gives when it is forced.

    Fails unless every call that offers a plan also runs it.
    """
    offers = Counter(
        (call.op, plan.name) for call in calls for plan in BACKENDS[backend].plans(call)
    )
    for name in sorted({name for _, name in offers}):
        with use_plan(name), plans.trace() as ran:
            results = jax.device_get(jitted(*arguments))
        missing = Counter({key: n for key, n in offers.items() if key[1] == name}) - Counter(ran)
        assert not missing, ran
        yield name, results
