import pytest

from embserve.tables import cuda

pytest.register_assert_rewrite("tests.helpers")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and (reason := cuda.why_unusable()):
        pytest.skip(f"needs a GPU: {reason}")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param
