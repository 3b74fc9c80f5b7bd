"""UCI red wine, whose target is a whole number, scored by the probability of that number."""

import warnings
from collections.abc import Iterator

import numpy as np
import pandas as pd

import bayesuq as bq
from benchmarks.datasets import uci_split

NUM_SPLITS = 5


def run() -> Iterator[dict]:
    warnings.simplefilter("ignore", bq.InferenceWarning)
    for split in range(NUM_SPLITS):
        train, test = uci_split("wine-quality-red", split)
        is_repeat = (test["x"][:, None] == train["x"]).all(axis=2).any(axis=1)
        for method in ("mclmc", "deep_ensemble"):
            posterior = bq.fit(bq.MLP(), train, method, seed=split, dtype="float32", progress=False)
            predictive = posterior.predict(test)
            masses = np.log(predictive.cdf(test["y"] + 0.5) - predictive.cdf(test["y"] - 0.5))
            yield {
                "method": method,
                "split": split,
                "share_repeated": is_repeat.mean(),
                "log_density": predictive.log_prob(test["y"]).mean(),
                "log_mass": masses.mean(),
                "log_mass_of_new_rows": masses[~is_repeat].mean(),
            }


def summarise(table: pd.DataFrame) -> Iterator[pd.DataFrame]:
    yield table.drop(columns="split").groupby("method").agg(["mean", "sem"]).T
