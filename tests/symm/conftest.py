import pytest
from pinhold import _native


@pytest.fixture
def torch_gpus(request):
    """The variables with which torch has a GPU: a real one, or else one that runs nothing."""
    return {} if _native.survey() else request.getfixturevalue("fake_gpus")
