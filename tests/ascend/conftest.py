import pytest

from tests import cann


@pytest.fixture
def npu(request):
    """The stand-in's controls. It is a 910B, unless the test is parametrized with another chip."""
    with cann.activate(getattr(request, "param", "Ascend910B")) as machine:
        yield machine
