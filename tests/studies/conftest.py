import pytest

from tests.studies.example import Example


@pytest.fixture
def example(tmp_path):
    return Example(tmp_path)


@pytest.fixture
def no_figures(monkeypatch):
    """Drawing is most of what a tiny study costs."""
    monkeypatch.setattr("bayesuq._studies.outputs.draw_figures", lambda summary: [])
