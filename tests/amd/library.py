"""The stand-in for libamdhip64, as ctypes sees it."""

import ctypes
import enum
import functools
import json
from typing import NamedTuple

from tests.amd.assembly import ARCHITECTURES
from tests.native import build


class Mode(enum.IntEnum):
    RUN = 0
    RECORD = 1
    PROFILE = 2
    RECORD_ONLY = 3


class Device(NamedTuple):
    ordinal: int
    stream: int


@functools.cache
def load():
    library = ctypes.CDLL(str(build("amd") / "libamdhip64.so.7"))
    for name in ("hipGetErrorString", "emulator_take_records", "emulator_problems"):
        getattr(library, name).restype = ctypes.c_char_p
    library.emulator_add_device.restype = ctypes.c_void_p
    library.emulator_wrap.restype = ctypes.c_void_p
    library.emulator_wrap.argtypes = [ctypes.c_void_p]
    return library


_devices = {}


def device(architecture):
    """The architecture's device. HIP lists only those that the build has code for."""
    for name in (*ARCHITECTURES, architecture):
        if name not in _devices:
            stream = load().emulator_add_device(name.encode(), name in ARCHITECTURES)
            _devices[name] = Device(len(_devices), stream)
    return _devices[architecture]


def add_code_object(stem):
    """Makes <stem>.co loadable. What runs is its source, <stem>.s."""
    image = stem.with_suffix(".co").read_bytes()
    load().emulator_add_code_object(bytes(stem), image, len(image))


def problems(stem):
    """Says of each line of <stem>.s that the emulator could not run why not."""
    return json.loads(load().emulator_problems(bytes(stem)))
