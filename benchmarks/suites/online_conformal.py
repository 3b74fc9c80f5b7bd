"""Coverage and interval score over 1,000 drifting steps, against MAPIE's adaptive conformal.

The forecast is always N(0, 1), as the 100 rows before the stream were. MAPIE refreshes its scores
at every step, and is given the best of its learning rates for each stream in hindsight.
"""

import warnings
from collections.abc import Iterator
from types import SimpleNamespace

import numpy as np
import pandas as pd

LEVEL, STEPS, BEFORE = 0.9, 1000, 100
RATES = (0.005, 0.02, 0.05)
TIME = np.arange(STEPS)
STREAMS = {
    "no drift": lambda noise: noise,
    "level jumps by 5": lambda noise: noise + 5 * (TIME >= 500),
    "noise triples": lambda noise: noise * np.where(TIME >= 500, 3, 1),
    "both": lambda noise: noise * np.where(TIME >= 666, 3, 1) + 5 * (TIME >= 333),
}


def run() -> Iterator[dict]:
    noise = np.random.default_rng(0).standard_normal(BEFORE + STEPS)
    for name, stream in STREAMS.items():
        before, y = noise[:BEFORE], stream(noise[BEFORE:])
        yield {"stream": name, "contestant": "bayesuq", **scored(ours(before, y), y)}
        results = [scored(theirs(before, y, rate), y) for rate in RATES]
        best = min(results, key=lambda result: result["interval_score"])
        yield {"stream": name, "contestant": "MAPIE", **best}


def summarise(table: pd.DataFrame) -> Iterator[pd.DataFrame]:
    means = table.pivot_table(["coverage", "interval_score"], "stream", "contestant", sort=False)
    yield means.set_axis([f"{name}: {column}" for column, name in means.columns], axis=1)


def scored(ends: np.ndarray, y: np.ndarray) -> dict:
    outside = np.maximum(ends[:, 0] - y, y - ends[:, 1]).clip(0)
    score = ends[:, 1] - ends[:, 0] + 2 / (1 - LEVEL) * outside
    return {"coverage": np.mean(outside == 0), "interval_score": score.mean()}


def ours(before: np.ndarray, y: np.ndarray) -> np.ndarray:
    from bayesuq import OnlineConformal

    forecast = SimpleNamespace(kind="continuous", mean=np.zeros(1), std=np.ones(1))
    tracker, ends = OnlineConformal(LEVEL), []
    for value in np.r_[before, y]:
        region = tracker.region(forecast)
        ends.append([region.lower[0], region.upper[0]])
        tracker.update(forecast, [value])
    return np.array(ends[len(before) :])


def theirs(before: np.ndarray, y: np.ndarray, rate: float) -> np.ndarray:
    from mapie.regression import TimeSeriesRegressor
    from sklearn.dummy import DummyRegressor

    x, ends = np.zeros((1, 1)), []
    zero = DummyRegressor(strategy="constant", constant=0.0).fit(x, [0.0])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        peer = TimeSeriesRegressor(zero, method="aci", cv="prefit")
        peer.fit(np.zeros((len(before), 1)), before)
        for value in y[:, None]:
            found = peer.predict(x, confidence_level=LEVEL, allow_infinite_bounds=True)[1][0, :, 0]
            # An infinite end would lose outright, so it is moved in to the most extreme score.
            ends.append(
                np.clip(found, peer.conformity_scores_.min(), peer.conformity_scores_.max())
            )
            peer.adapt_conformal_inference(x, value, gamma=rate, confidence_level=LEVEL)
            peer.update(x, value)
    return np.array(ends)
