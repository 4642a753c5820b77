"""Calls the stand-in directly, as a program without our adapters would."""

import contextlib
import ctypes
import functools
from ctypes import byref, c_int64, c_size_t, c_uint64, c_void_p

import numpy as np

from tests import cann

DTYPES = {"float32": 0, "int8": 2, "int32": 3, "int64": 9, "float64": 11, "bool": 12}
ND, TO_DEVICE, TO_HOST = 2, 1, 2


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

    def tensor(self, array, spare=0):
        """A descriptor of a copy of `array`, and the copy's address."""
        address = self.allocate(array.nbytes + spare)
        self.copy(address, c_void_p(array.ctypes.data), array.nbytes, TO_DEVICE)
        sizes, rank = c_int64 * array.ndim, c_uint64(array.ndim)
        shape, strides = sizes(*array.shape), sizes(*(n // array.itemsize for n in array.strides))
        make = function("aclCreateTensor")
        make.restype = c_void_p
        dtype = DTYPES[array.dtype.name]
        tensor = c_void_p(make(shape, rank, dtype, strides, c_int64(0), ND, shape, rank, address))
        self.callback(call, "aclDestroyTensor", tensor)
        return tensor, address

    def plan(self, name, *arguments):
        """The first phase. Returns the second's arguments."""
        size, executor = c_uint64(), c_void_p()
        call(f"{name}GetWorkspaceSize", *arguments, byref(size), byref(executor))
        return self.allocate(size.value) if size else None, size, executor, self.stream


def run(name, *arguments, spare=128):
    """Runs an operator on NumPy arrays and other values. Returns what the last array becomes."""
    with Session() as session:
        passed = []
        for argument in arguments:
            if isinstance(argument, np.ndarray):
                result = argument.copy()
                argument, address = session.tensor(result, spare)
            passed.append(c_int64(argument) if isinstance(argument, int) else argument)
        call(name, *session.plan(name, *passed))
        session.copy(c_void_p(result.ctypes.data), address, result.nbytes, TO_HOST)
        return result
