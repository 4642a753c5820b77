"""Calls the stand-in directly, as a program without our adapters would."""

import contextlib
import ctypes
import functools
from ctypes import byref, c_int64, c_size_t, c_uint64, c_void_p

import numpy as np

from tests import cann

DTYPES = {"float32": 0, "int8": 2, "int32": 3, "int64": 9, "float64": 11, "bool": 12}
NCHW, ND, NCDHW, NCL = 0, 2, 30, 47
TO_DEVICE, TO_HOST = 1, 2


class CannError(Exception):
    """Its arguments are the status and the message."""


@functools.cache
def function(name):
    libraries = [*cann.folder().glob("new/lib64/*.so"), *cann.folder().glob("customize/*/lib/*.so")]
    return next(getattr(each, name) for each in map(ctypes.CDLL, libraries) if hasattr(each, name))


def call(name, *arguments):
    if status := function(name)(*arguments):
        message = function("aclGetRecentErrMsg")
        message.restype = ctypes.c_char_p
        raise CannError(status, message().decode())


def create(name, *arguments):
    """For the functions that return a handle through their first parameter."""
    handle = c_void_p()
    call(name, byref(handle), *arguments)
    return handle


@functools.cache
def context():
    return create("aclrtCreateContext", 0)


class Session(contextlib.ExitStack):
    """A stream. Whatever is made through it is released on exit."""

    def __init__(self):
        super().__init__()
        call("aclrtSetCurrentContext", context())
        self.stream = create("aclrtCreateStream")
        self.callback(call, "aclrtDestroyStream", self.stream)

    def synchronize(self):
        call("aclrtSynchronizeStream", self.stream)

    def allocate(self, size):
        address = create("aclrtMalloc", c_size_t(size), 0)
        self.callback(call, "aclrtFree", address)
        return address

    def copy(self, to, source, size, direction):
        call("aclrtMemcpyAsync", to, c_size_t(size), source, c_size_t(size), direction, self.stream)

    def describe(self, kind, *arguments):
        make = function(f"aclCreate{kind}")
        make.restype = c_void_p
        descriptor = c_void_p(make(*arguments))
        self.callback(call, f"aclDestroy{kind}", descriptor)
        return descriptor

    def tensor(self, array, spare=0, format=ND):
        """A descriptor of a copy of `array`, and the copy's address."""
        address = self.allocate(array.nbytes + spare)
        self.copy(address, c_void_p(array.ctypes.data), array.nbytes, TO_DEVICE)
        sizes, rank = c_int64 * array.ndim, c_uint64(array.ndim)
        shape, strides = sizes(*array.shape), sizes(*(n // array.itemsize for n in array.strides))
        view = (shape, rank, DTYPES[array.dtype.name], strides, c_int64(0), format)
        return self.describe("Tensor", *view, shape, rank, address), address

    def plan(self, name, *arguments):
        """The first phase. Returns the second's arguments."""
        size, executor = c_uint64(), c_void_p()
        call(f"{name}GetWorkspaceSize", *arguments, byref(size), byref(executor))
        return self.allocate(size.value) if size else None, size, executor, self.stream


def run(name, *arguments, spare=2048, format=ND, result=-1):
    """Runs an operator, and returns what its last array becomes, or that with the index `result`.

    A float is a scalar and a tuple an array of integers. `format` is that of all but vectors.
    """
    with Session() as session:
        passed, arrays = [], []
        for argument in arguments:
            if isinstance(argument, np.ndarray):
                array = argument.copy()
                argument, address = session.tensor(array, spare, format if array.ndim > 1 else ND)
                arrays.append((array, address))
            elif isinstance(argument, float):
                argument = session.describe("Scalar", byref(ctypes.c_float(argument)), 0)
            elif isinstance(argument, tuple):
                count = len(argument)
                argument = session.describe(
                    "IntArray", (c_int64 * count)(*argument), c_uint64(count)
                )
            passed.append(c_int64(argument) if isinstance(argument, int) else argument)
        call(name, *session.plan(name, *passed))
        array, address = arrays[result]
        session.copy(c_void_p(array.ctypes.data), address, array.nbytes, TO_HOST)
        return array
