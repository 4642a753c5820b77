"""The stand-in is as strict as the other tests rely on it to be."""

import ctypes
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.ascend import raw

X = np.array([-1, 2], np.float32)


def test_the_host_cannot_read_device_memory(npu):
    # The kernel reports a bad address where a plain read would crash.
    reader, writer = os.pipe()
    with raw.Session() as session, pytest.raises(OSError, match="Bad address"):
        os.write(writer, (ctypes.c_char * 8).from_address(session.allocate(8).value))
    os.close(reader)
    os.close(writer)


def test_work_waits_for_synchronization(npu):
    with raw.Session() as session:
        x, address = session.tensor(X)
        pinned = raw.create("aclrtMallocHost", ctypes.c_size_t(X.nbytes))
        session.callback(raw.call, "aclrtFreeHost", pinned)
        seen = np.ctypeslib.as_array((ctypes.c_float * 2).from_address(pinned.value))
        raw.call("aclnnRelu", *session.plan("aclnnRelu", x, x))
        session.copy(pinned, address, X.nbytes, raw.TO_HOST)
        assert np.isnan(seen).all()
        session.synchronize()
        assert seen.tolist() == [0, 2]


def test_freeing_does_not_wait_for_work(npu):
    with raw.Session() as session:
        with raw.Session() as owner:
            x, _ = owner.tensor(X)
            raw.call("aclnnRelu", *session.plan("aclnnRelu", x, x))
        with pytest.raises(raw.CannError, match="507035"):
            session.synchronize()
    assert npu.take_misuses() == ["device work touches memory that is not allocated"]


def test_an_executor_runs_once(npu):
    with raw.Session() as session:
        x, _ = session.tensor(X)
        planned = session.plan("aclnnRelu", x, x)
        assert npu.live()["executor"] == 1
        raw.call("aclnnRelu", *planned)
        with pytest.raises(raw.CannError):
            raw.call("aclnnRelu", *planned)
        session.synchronize()
    assert npu.take_misuses() == ["not a live executor"]


def test_a_context_belongs_to_a_thread(npu):
    with raw.Session() as session, ThreadPoolExecutor(1) as other:
        with pytest.raises(raw.CannError, match="107002"):
            other.submit(session.allocate, 8).result()
        with pytest.raises(raw.CannError, match="107003"):
            other.submit(session.synchronize).result()
    assert len(npu.take_misuses()) == 1


@pytest.mark.parametrize("npu", ["Ascend910"], indirect=True)
def test_dtypes_follow_the_chip(npu):
    square, keep_dtype = np.eye(2, dtype=np.float32), ctypes.c_int8(0)
    with pytest.raises(raw.CannError, match="no float32"):
        raw.run("aclnnMatmul", square, square, square, keep_dtype)
    npu.install("Ascend910B")
    assert (raw.run("aclnnMatmul", square, 3 * square, square, keep_dtype) == 3 * square).all()
