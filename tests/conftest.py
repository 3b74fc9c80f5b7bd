import matplotlib
import pytest

from benchmarks import datasets

matplotlib.use("Agg")


@pytest.fixture(scope="session")
def shared_data():
    if not datasets.is_present():
        pytest.skip(datasets.DIRECTIONS)
