import pytest
from pinhold import _native


def pytest_runtest_setup(item):
    if item.get_closest_marker("kernels") and _native.survey() is None:
        pytest.skip("needs a GPU")


@pytest.fixture
def torch_gpus(request):
    """The variables with which torch has a GPU: a real one, or else one that runs nothing."""
    return {} if _native.survey() else request.getfixturevalue("fake_gpus")
