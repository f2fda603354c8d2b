import pytest
from support.graphs import with_graphs  # noqa: F401
from support.memory import card  # noqa: F401

from kernelgraft.kernels.runtime.device import reference_only


@pytest.fixture
def ops_in_pytorch(request):
    """The interpreter is slow, so only a test with "kernels" in its name runs them."""
    if "kernels" in request.node.name:
        yield
    else:
        with reference_only():
            yield
