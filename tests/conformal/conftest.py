from types import SimpleNamespace

import numpy as np
import pytest
from scipy.special import ndtri


class Given:
    """A predictor that is no part of bayesuq: its predictions are columns of the data."""

    def predict(self, data):
        if "probs" in data:
            return SimpleNamespace(kind="categorical", probs=data["probs"])
        mean = np.asarray(data.get("mean", np.zeros(np.shape(data["y"]))))
        std = np.asarray(data.get("std", np.ones(mean.shape)))
        whole = np.asarray(data["y"]).dtype.kind == "i"
        return SimpleNamespace(
            kind="count" if whole else "continuous",
            mean=mean,
            std=std,
            quantile=lambda q: (np.round if whole else np.asarray)(mean + std * ndtri(q)),
        )

    def observed(self, data):
        return data["y"]


@pytest.fixture(scope="session")
def given():
    return Given()
