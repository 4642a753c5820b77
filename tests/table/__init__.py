"""What the tests know of each op beyond its record. Every module here is found by itself."""

import importlib
import pkgutil

from jax_devops.core.registry import REGISTRY
from tests.table.records import OpTests

_found = {
    value.name: value
    for module in pkgutil.iter_modules(__path__, f"{__name__}.")
    for value in vars(importlib.import_module(module.name)).values()
    if isinstance(value, OpTests)
}
OPS = {name: _found[name] for name in REGISTRY if name in _found}
